"""The CMake targets keep the folders of src/ in order, shown on a project of four small folders."""

import pytest
from cmake_project import configure, fail, succeed, write_files
from manual import ROOT

ORDERED = "rankwise_folder(low)\nrankwise_folder(low/inner rankwise_low)\nrankwise_folder(high rankwise_low_inner)"


def write_project(folders: str) -> None:
    cmake = f"""
        cmake_minimum_required(VERSION 3.25)
        project(sample CXX)
        include([==[{ROOT}/cmake/Folder.cmake]==])
        add_library(rankwise_torch INTERFACE)
        {folders}
        rankwise_check_order()
        add_executable(command src/cli/main.cpp)
        target_link_libraries(command PRIVATE rankwise_high)
        rankwise_check_standalone(command)"""
    write_files(
        {
            "CMakeLists.txt": cmake,
            "src/low/a.hpp": "#pragma once\nconstexpr int kA = 0;\n",
            "src/low/a.cpp": '#include "low/a.hpp"\n#include "a.hpp"\n',
            "src/low/inner/b.hpp": "",
            "src/low/inner/b.cpp": "",
            "src/high/c.hpp": "",
            "src/high/c.cpp": '#include "low/a.hpp"\n',
            "src/cli/main.cpp": '#include "high/c.hpp"\n#include "low/a.hpp"\nint main() { return kA; }\n',
        }
    )


def test_a_folder_sees_the_headers_that_it_links_and_no_others() -> None:
    write_project(ORDERED)
    configure(".")
    succeed("cmake", "--build", "out")
    write_files({"src/low/a.hpp": "#error edited\n"})
    assert "src/low/a.hpp:1:2: error: #error edited" in fail("cmake", "--build", "out")
    for header in "high/c.hpp", "low/inner/b.hpp":
        write_files({"src/low/a.cpp": f'#include "{header}"\n'})
        assert f"{header}: No such file" in fail("cmake", "--build", "out", "--target", "rankwise_low")


@pytest.mark.parametrize(
    ("linked", "message"),
    [
        ("rankwise_high", "in a cycle: rankwise_low, rankwise_low_inner, rankwise_high."),
        ("rankwise_later", "rankwise_low links rankwise_later, which is in no earlier folder"),
        ("rankwise_torch", "command must link neither LibTorch nor Python, but links rankwise_torch"),
        ("/lib/libpython3.so", "command must link neither LibTorch nor Python, but links /lib/libpython3.so"),
    ],
)
def test_a_link_out_of_order_fails_to_configure(linked: str, message: str) -> None:
    write_project(f"{ORDERED}\ntarget_link_libraries(rankwise_low PRIVATE {linked})")
    assert message in fail("cmake", "-S", ".", "-B", "out", "-G", "Ninja")
