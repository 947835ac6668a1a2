"""stock_suite.py BACKEND OUTCOMES.json [CASE...]: runs PyTorch's installed distributed_test on three ranks.

The suite skips by the backend's name, so it is always loaded as for Gloo, and only then told the name to use. Its ranks
are forked, which saves importing torch 900 times.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path


class LikeGloo(str):
    """A backend's name that also passes for "gloo" where a case branches on the name."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def main():
    backend, outcomes_file, *wanted = sys.argv[1:]
    os.environ |= {
        "BACKEND": "gloo",
        "WORLD_SIZE": "3",
        "OMP_NUM_THREADS": "1",
        "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT": "60",
    }
    import torch._dynamo  # noqa: F401 (Every optimizer imports it.)
    from torch.testing._internal.distributed import distributed_test as stock

    stock.BACKEND = LikeGloo(backend)
    for features in stock.DistTestCases.backend_feature.values():
        if "gloo" in features:
            features.add(backend)
    stock.PROFILING_SUPPORTED_BACKENDS.append(backend)
    stock.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)

    class Suite(stock.TestDistBackend, stock.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    Suite.setUpClass()
    outcomes = {}
    for name in wanted or unittest.defaultTestLoader.getTestCaseNames(Suite):
        result = unittest.TestResult()
        Suite(name).run(result)
        problems = [text for _, text in result.errors + result.failures]
        outcomes[name] = problems[0] if problems else "skipped" if result.skipped else "passed"
        Path(outcomes_file).write_text(json.dumps(outcomes, indent=1))


if __name__ == "__main__":
    main()
