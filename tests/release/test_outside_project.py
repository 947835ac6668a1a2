"""`cmake --install`, and a project that is made of the manual's C++ and CMake examples."""

import re
import subprocess
from pathlib import Path

import pytest
from cmake_project import configure, succeed, write_files
from driver import run_with_tools
from manual import ROOT, blocks, pages_with


@pytest.fixture
def prefix():
    """An installation that was then moved to a folder with a space in its name."""
    succeed("cmake", "--install", ROOT / "build", "--prefix", "first")
    return Path("first").rename("a prefix").absolute()


def build(prefix, cmake, **sources):
    write_files({"CMakeLists.txt": cmake} | {f"{name}.cpp": text for name, text in sources.items()})
    configure(".", f"-DCMAKE_PREFIX_PATH={prefix}")
    succeed("cmake", "--build", "out")


def assert_trains_alike(prefix, program, ranks):
    def losses(*command):
        done = subprocess.run(command, env={}, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]

    alone = losses(program)
    assert len(alone) == 50 and alone[-1] < 0.75 * alone[0]
    assert sorted(losses(prefix / "bin/rankwise", "run", "-n", str(ranks), program)) == sorted(alone * ranks)
    libraries = succeed("ldd", program, prefix / "bin/rankwise")
    assert "libtorch_cpu" in libraries and not re.search(r"^\s*lib\w*python", libraries, re.M)


def test_it_trains_on_two_ranks_with_no_python(prefix):
    build(prefix, blocks("installing", "cmake")[0], train=blocks("training", "cpp")[0])
    assert_trains_alike(prefix, "out/train", 2)
    assert "IDENTICAL" in succeed(prefix / "bin/rankwise", "check", "--exact", "-n", 3, "out/train")


def test_the_installed_command_has_its_own_python_package(prefix):
    log = ROOT / "tests/failure/logs/samples/slurm_oom_kill.log"
    assert "rank 6" in run_with_tools(prefix / "bin/rankwise", "triage", log).stdout
    Path("where.py").write_text("import sys; print(*sys.path, sep='\\n')")
    assert str(prefix / "lib/rankwise/python") in succeed(prefix / "bin/rankwise", "run", "-n", 1, "where.py")


@pytest.mark.slow
def test_the_pipeline_example_trains_on_four_ranks(prefix):
    build(prefix, blocks("installing", "cmake")[0], train=blocks("pipelines", "cpp")[0])
    assert_trains_alike(prefix, "out/train", 4)


@pytest.mark.slow
def test_the_fragments_compile_and_pass(prefix):
    fragments = {page: blocks(page, "cpp")[-1] for page in ("backend", "comparing", "training")}
    includes = "".join(re.findall(r"^#include.*\n", "".join(fragments.values()), re.M))
    code = {page: re.sub(r"^#include.*\n", "", text, flags=re.M) for page, text in fragments.items()}
    source = f"""{includes}{blocks("testing", "cpp")[0]}
        #include "{ROOT}/examples/gpt2/model.hpp"
        #include <rankwise/rpc.hpp>
        RANKWISE_TEST(Manual, Backend, 2) {{
          {code["backend"]}
          EXPECT_EQ(tensors[0].sum().item<int>(), 8);
          constexpr rankwise::Function<int(int)> kTwice{{"twice"}};
          const auto functions = rankwise::Functions().add(kTwice, [](int n) {{ return 2 * n; }});
          rankwise::Worker worker(world, std::to_string(rank()), functions);
          EXPECT_EQ(worker.call("0", kTwice, 21), 42);
        }}
        TEST(Manual, Comparing) {{
          const at::Tensor actual = at::ones({{3}}), expected = actual + 1e-7;
          {code["comparing"]}
        }}
        RANKWISE_TEST(Manual, Plans, 2) {{
          using rankwise::Style;
          const rankwise::Mesh mesh(rankwise::join(), {{{{"tp", 2}}}}, {{.blocks = 2}});
          const auto attention_module = std::make_shared<gpt2::Attention>(gpt2::Config{{.width = 24}});
          const auto mlp_module = std::make_shared<gpt2::Mlp>(gpt2::Config{{.width = 24}});
          {code["training"]}
          EXPECT_EQ(mlp(attention(at::ones({{1, 3, 24}}))).size(2), 24);
          EXPECT_EQ(linear(at::ones({{3, 16}})).size(1), 10);
        }}"""
    cmake = blocks("installing", "cmake")[0].partition("add_executable")[0] + "enable_testing()\n"
    cmake += "add_executable(ring_tests ring.cpp)\n" + blocks("testing", "cmake")[0]
    cmake += blocks("comparing", "cmake")[0].replace("my_tests", "ring_tests")
    build(prefix, cmake, ring=source)
    assert succeed("ctest", "--test-dir", "out").count(" Passed ") == 6


def test_no_example_is_left_out():
    """The example in remote-calls is examples/remote.cpp, which tests/runtime/rpc runs."""
    counts = {"backend": 1, "comparing": 1, "pipelines": 1, "remote-calls": 1, "testing": 1, "training": 2, "triage": 1}
    assert pages_with("cpp") == counts
    assert pages_with("cmake") == {"comparing": 1, "installing": 1, "testing": 1}
