"""A MultiProcessTestCase, as PyTorch's own distributed tests are written. It needs `expecttest`."""

import argparse
import json
import math
import os
import sys
import unittest

import scaffold
from spawned import BUGS, train
from torch.testing._internal.common_distributed import MultiProcessTestCase

# The ranks are fresh interpreters that build the test case again, so options reach them through the environment.
OPTIONS = "MULTIPROCESS_CASE_OPTIONS"


def options() -> argparse.Namespace:
    return argparse.Namespace(**json.loads(os.environ[OPTIONS]))


class DataParallelTest(MultiProcessTestCase):
    @property
    def world_size(self) -> int:
        return options().world

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def test_training_keeps_the_loss_finite(self) -> None:
        self.assertTrue(math.isfinite(train(self.rank, options(), self.file_name)))


if __name__ == "__main__":
    parser = scaffold.make_parser(__doc__, BUGS)
    parser.add_argument("--world", type=int, default=2)
    os.environ[OPTIONS] = json.dumps(vars(parser.parse_args()))
    unittest.main(argv=sys.argv[:1])
