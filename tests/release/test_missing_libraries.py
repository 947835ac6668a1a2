"""A library that the system lacks is unpacked from its package, and installed with the program that links it."""

import shutil
from pathlib import Path

import pytest
from cmake_project import configure, fail, succeed, write_files
from manual import ROOT

PROJECT = {
    "main.cpp": "int outer(); int main() { return outer() != 7; }",
    "CMakeLists.txt": f"""
        cmake_minimum_required(VERSION 3.25)
        project(sample CXX)
        include([==[{ROOT}/cmake/Unpack.cmake]==])
        if(PATH)
          set(ENV{{PATH}} "${{PATH}}")
        endif()
        rankwise_unpack_libraries(libouter-dev)
        find_library(linked outer REQUIRED)
        add_executable(main main.cpp)
        target_link_libraries(main "${{linked}}")
        set_property(TARGET main PROPERTY INSTALL_RPATH "$ORIGIN/../lib")
        install(TARGETS main)
        rankwise_take_unpacked(linked bundled)
        rankwise_install_unpacked("${{bundled}}" DESTINATION lib)""",
}


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg-deb")
def test_the_installation_has_the_libraries_that_it_loads_and_no_others() -> None:
    control = "Package: libouter-dev\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    write_files(PROJECT | {"package/DEBIAN/control": control})
    for folder in "package/lib", "package/usr/lib", "kept/libouter-dev":
        Path(folder).mkdir(parents=True)
    Path("package/DEBIAN").chmod(0o755)
    for name, code, *needed in [
        ("unused", ""),
        ("inner", "int inner() { return 7; }"),
        ("outer", "int inner(); int outer() { return inner(); }", "package/lib/libinner.so.1.0"),
    ]:
        write_files({"library.cpp": code})
        file = f"lib{name}.so.1.0"
        succeed(
            "c++",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,lib{name}.so.1",
            "-o",
            f"package/lib/{file}",
            "library.cpp",
            *needed,
        )
        Path(f"package/lib/lib{name}.so.1").symlink_to(file)
    # Debian 12 lays out zlib like this.
    Path("package/usr/lib/libouter.so").symlink_to("/lib/libouter.so.1.0")
    succeed("dpkg-deb", "--build", "package", "kept/libouter-dev")

    configure(".", "-DRANKWISE_DOWNLOADS=kept")
    succeed("cmake", "--build", "out")
    succeed("out/main")
    succeed("cmake", "--install", "out", "--prefix", "first")
    shutil.rmtree("out")
    prefix = Path("first").rename("second")
    succeed(prefix / "bin/main")
    assert {file.name: file.is_symlink() for file in (prefix / "lib").iterdir()} == {
        "libinner.so.1": False,
        "libouter.so.1": False,
    }


def test_with_no_package_client_the_error_names_what_is_missing() -> None:
    write_files(PROJECT)
    Path("tools").mkdir()
    for name in "bash", "id", "mktemp", "realpath", "rm":
        Path("tools", name).symlink_to(shutil.which(name))
    message = fail("cmake", "-S", ".", "-B", "out", f"-DPATH={Path('tools').absolute()}")
    assert "None of apt-get, micromamba, mamba and conda is on PATH" in message
    assert "could not be unpacked: libouter-dev" in message and "RANKWISE_DOWNLOADS" in message
