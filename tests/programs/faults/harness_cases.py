"""A MultiProcessTestCase suite with planted faults, which knows nothing of Rankwise."""

import ctypes
import os
import resource
import signal
import time

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase

common_distributed.TIMEOUT_OVERRIDE["test_hang"] = 3


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


class Cases(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        if self._testMethodName == "test_expected_signal":
            self.special_return_code_checks = {self.test_expected_signal.__wrapped__: -signal.SIGKILL}
        self._spawn_processes()
        # So that the time which the ranks take to start does not count towards the short timeout.
        while self._testMethodName == "test_hang" and not os.path.exists(self.file_name + ".ready"):
            time.sleep(0.05)

    def join(self):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=self.world_size)
        dist.all_reduce(torch.ones(2))

    def test_healthy(self):
        self.assertNotIn("RANK", os.environ)
        self.join()

    def test_crash_after_the_last_collective(self):
        self.join()
        if self.rank == 1:
            time.sleep(0.2)
            crash()

    def test_exception(self):
        self.join()
        self.assertEqual(torch.tensor([1.0, self.rank]), torch.tensor([1.0, 0]))
        dist.barrier()

    def test_hang(self):
        self.join()
        open(self.file_name + ".ready", "w").close()
        if self.rank == 0:
            time.sleep(600)
        dist.barrier()

    def test_skip(self):
        self.skipTest("not here")

    def test_expected_signal(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Continuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_continuous(self):
        dist.barrier()
