"""What the `ranks` marker gives a test. These tests themselves run on ranks."""

import os
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

touched = []


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("start", [0, 10])
def test_each_count_and_parameter_gets_a_group_and_a_fresh_process(start, rank, world_size, group, device, request):
    assert request.node.name.endswith(f"[{start}-ranks{world_size}]")
    assert (rank, world_size, device) == (group.rank(), group.size(), torch.device("cpu"))
    assert gathered(start + rank) == list(range(start, start + world_size))
    assert len(set(gathered(os.getpid()))) == world_size
    assert not touched
    touched.append(rank)


@pytest.mark.ranks(4, mesh={"dp": -1, "tp": 2})
def test_the_mesh_has_the_markers_shape_and_names(mesh, rank):
    assert mesh.mesh.tolist() == [[0, 1], [2, 3]]
    assert mesh.get_local_rank("tp") == rank % 2


@pytest.mark.ranks(2, init=False)
def test_a_test_can_make_the_group_from_the_environment(rank, monkeypatch):
    assert not dist.is_initialized()
    dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["LOCAL_WORLD_SIZE"]))
    assert gathered(rank) == [0, 1]


@pytest.mark.ranks(2)
class TestFixtures:
    @pytest.fixture
    def device(self):
        return "mine"

    def test_a_users_fixture_wins_and_capsys_works(self, device, capsys):
        print(device, dist.get_rank())
        assert capsys.readouterr().out == f"mine {dist.get_rank()}\n"

    def test_ranks_share_temporary_folders_and_no_random_numbers(self, tmp_path, tmp_path_factory):
        folders = (tmp_path, tmp_path_factory.mktemp("more"), tmp_path_factory.mktemp("more"))
        assert gathered(folders) == [folders] * 2 and len(set(folders)) == 3
        first, second = gathered((torch.rand(4).tolist(), random.random()))
        assert first[0] != second[0] and first[1] != second[1]


def test_the_fixtures_refuse_an_unmarked_test(request):
    with pytest.raises(pytest.fail.Exception, match=r"'world_size' exists only on the ranks.*mark\.ranks"):
        request.getfixturevalue("world_size")


def test_a_suite_without_the_marker_loads_neither_torch_nor_the_launcher(tmp_path):
    source = "import sys\ndef test(): assert {'torch', 'rankwise._launcher'} & {*sys.modules} == set()\n"
    source += "def test_loaded(): assert 'rankwise._pytest.marker' in sys.modules\n"
    (tmp_path / "test_plain.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-Werror", tmp_path / "test_plain.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
