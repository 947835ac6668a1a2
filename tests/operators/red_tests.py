"""Tests in the style of PyTorch's own. Each passes, unless FAULT or TROUBLE gives it the fault that it is named for."""

import copy
import ctypes
import os
import threading

import faulty_device  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_distributed import MultiProcessTestCase, MultiThreadedTestCase
from torch.testing._internal.common_utils import TestCase

TROUBLE = os.environ.get("TROUBLE", "")


def misplace_shards():
    """Below the dispatcher, where a backend's own fault would be."""
    scatter = torch.library.get_kernel("c10d::scatter_", "CPU").call_boxed

    def kernel(keys, outputs, inputs, *rest, **options):
        return scatter(keys, outputs, [[shards[0]] * len(shards) for shards in inputs], *rest, **options)

    misplace_shards.library = torch.library.Library("c10d", "IMPL")
    misplace_shards.library.impl("scatter_", kernel, "CPU", with_keyset=True)


class OneProcess(TestCase):
    def test_gradients_repeat(self):
        model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
        twin, x = copy.deepcopy(model), 4 * torch.randn(256, 512)
        for network in model, twin:
            network(x).square().sum().backward()
        self.assertEqual([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])

    def test_late_result(self):
        expected, received = torch.ones(100), torch.zeros(100)
        transfer = threading.Timer(0.3, received.copy_, (expected,))
        transfer.start()
        if not TROUBLE:
            transfer.join()
        self.assertNotEqual(expected, 2 * expected)
        self.assertEqual(received, expected)

    def test_order_of_sum(self):
        a, b = 4 * torch.randn(64, 512), 4 * torch.randn(512, 64)
        tolerance = {} if TROUBLE else {"atol": 0.01, "rtol": 0}
        torch.testing.assert_close(a.flip(1) @ b.flip(0), a @ b, **tolerance)

    def test_own_bug(self):
        x = torch.randn(64)
        self.assertEqual(x * (2 if TROUBLE else 1), x)


class Ranks(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join(self):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=self.world_size)

    def test_no_grad(self):
        self.join()
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)))
        x = torch.randn(8, 16)
        expected = model(x)
        with torch.no_grad():
            self.assertEqual(model(x), expected)

    def scatter(self):
        self.join()
        if TROUBLE:
            misplace_shards()
        shards, own = list(torch.arange(64.0).chunk(2)), torch.empty(32)
        dist.scatter(own, shards if self.rank == 0 else None)
        dist.barrier()
        return own, shards[self.rank]

    def test_scatter(self):
        self.assertEqual(*self.scatter())

    def test_scatter_with_no_assertion(self):
        self.scatter()

    def test_exit(self):
        self.join()
        dist.barrier()
        if TROUBLE:
            ctypes.CDLL(TROUBLE)


class Threads(MultiThreadedTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_sum(self):
        dist.all_reduce(total := torch.ones(1))
        self.assertEqual(total.item(), 2)
