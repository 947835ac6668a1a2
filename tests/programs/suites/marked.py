"""Multi-rank tests that end in every way, for tests/testing/multirank/test_outcomes.py to run and judge."""

import atexit
import ctypes
import logging
import os
import time
import types
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # Starts OpenMP's threads during collection.

selected = []
torch.utils.rename_privateuse1_backend("abacus")
torch.abacus = types.SimpleNamespace(device_count=lambda: 1, set_device=selected.append)
dist.Backend.default_device_backend_map["abacus"] = "gloo"


def meet():
    dist.all_reduce(torch.ones(1))


@pytest.mark.ranks(4)
def test_assertion(rank):
    assert [1, rank == 2] == [1, False]
    meet()


@pytest.mark.ranks(3)
def test_equal_failures(rank):
    raise ValueError(f"bad record {rank}")


def test_failure_beside_a_sleeper(rank):
    assert rank == 0
    time.sleep(1000)


def test_crash(rank):
    meet()
    if rank == 1:
        print("last words")
        ctypes.string_at(0)


def test_crash_in_teardown(rank, request):
    request.addfinalizer(lambda: rank == 1 and os.abort())


def test_crash_at_exit(rank):
    atexit.register(lambda: rank == 0 and os.abort())


def test_silent_exit(rank):
    if rank == 1:
        os._exit(0)


@pytest.mark.ranks(2, timeout=2)
def test_hang(rank):
    if rank == 1:
        time.sleep(1000)
    meet()


@pytest.mark.ranks(2, timeout=5)
def test_slow_but_not_stuck(rank):
    while True:
        time.sleep(0.02 * rank)
        meet()


@pytest.mark.ranks(3)
def test_missed_collective(rank):
    if rank != 1:
        meet()


@pytest.mark.ranks(3, watch=True)
def test_wrong_collective(rank):
    dist.all_reduce(torch.ones(4), op=dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)


@pytest.fixture
def broken_on_rank_1(rank):
    assert rank != 1


def test_setup_error(broken_on_rank_1):
    meet()


def test_teardown_error(rank, request):
    request.addfinalizer(lambda: 1 / rank)


def test_subtest(rank, subtests):
    for number in range(3):
        with subtests.test(number=number):
            assert (rank, number) != (1, 1)


def test_skip_on_one_rank(rank, request):
    request.addfinalizer(meet if rank == 1 else lambda: None)
    if rank == 1:
        pytest.skip("not on this rank")
    dist.recv(torch.ones(1), 1)


@pytest.fixture
def skipping():
    pytest.skip("from a fixture")


def test_skip_from_a_fixture(skipping):
    raise AssertionError


@pytest.mark.skip(reason="by its mark")
def test_skip_mark():
    raise AssertionError


def test_skip_beside_a_failure(rank):
    if rank == 0:
        pytest.skip("no matter")
    raise KeyError("real")


@pytest.mark.xfail(raises=KeyError, strict=True, reason="known")
def test_xfail(rank):
    if rank == 1:
        raise KeyError
    meet()


@pytest.mark.xfail(raises=RuntimeError)
def test_xfail_of_the_victims_kind(rank):
    assert rank == 0
    meet()


@pytest.mark.xfail(strict=True, reason="known")
def test_strict_xpass():
    meet()


@pytest.mark.xfail(reason="known")
def test_xfail_crash(rank):
    if rank == 1:
        os.abort()
    meet()


def test_output(rank, record_property):
    print(f"out {rank}")
    os.write(2, f"err {rank}\n".encode())
    logging.warning("logged %d", rank)
    warnings.warn("said by both", FutureWarning, stacklevel=1)
    record_property("shared", 5)
    record_property("own", rank)


@pytest.mark.filterwarnings("error")
def test_warning_as_error(rank):
    if rank == 1:
        warnings.warn("fatal", UserWarning, stacklevel=1)


def test_threads_after_collection_used_them():
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).sum() == 1 << 20


@pytest.mark.ranks(1, 2, devices=["cpu", "mtia", "abacus"])
def test_devices(device, request):
    assert f"[{device.type}-" in request.node.name
    assert dist.get_backend() == "gloo"
    assert selected == ([0] if device.type == "abacus" else [])


@pytest.mark.ranks(2, devices="slate")
def test_unknown_device():
    raise AssertionError


@pytest.mark.ranks(0)
def test_bad_count():
    raise AssertionError


@pytest.mark.ranks(4, mesh=(3, -1))
def test_bad_mesh():
    raise AssertionError


@pytest.mark.ranks(1, 2)
class Case(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def test_unittest(self):
        self.assertEqual(self.rank, 0)
