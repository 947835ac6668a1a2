"""The command line, process group and data that the programs in this folder share."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

STEPS, BATCH, FEATURES, TARGETS = 4, 16, 10, 3


def make_parser(doc: str | None, bugs: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bug", choices=bugs)
    return parser


@dataclass(frozen=True)
class Job:
    """One rank's view of a run. `bug` is None on one rank, so the reference is always correct."""

    args: argparse.Namespace
    rank: int
    world: int
    bug: str | None

    def share(self, batch: Tensor) -> Tensor:
        return batch.chunk(self.world)[self.rank]

    def local_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        for x, y in global_batches(self.args.seed):
            yield self.share(x), self.share(y)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.world

    def print_mean(self, loss: Tensor) -> None:
        total = loss.detach().float().clone()
        dist.all_reduce(total)
        if self.rank == 0:
            print(f"loss {total.item() / self.world:.6f}", flush=True)


@contextmanager
def start(parser: argparse.ArgumentParser) -> Iterator[Job]:
    """Parse the command line, join the process group and seed every rank alike (unless the seed is None)."""
    args = parser.parse_args()
    dist.init_process_group("gloo")
    world = dist.get_world_size()
    if args.seed is not None:
        torch.manual_seed(args.seed)
    yield Job(args, dist.get_rank(), world, args.bug if world > 1 else None)
    dist.barrier()
    dist.destroy_process_group()


def samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """A regression problem that does not depend on the global generator."""
    generator = torch.Generator().manual_seed(1000 + seed)
    x = torch.randn(count, FEATURES, generator=generator)
    return x, torch.sin(x @ torch.randn(FEATURES, TARGETS, generator=generator) / 2)


def global_batches(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, y = samples(STEPS * BATCH, seed)
    return zip(x.split(BATCH), y.split(BATCH), strict=True)


def token_batches(seed: int, vocabulary: int, length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Global batches of tokens and their successors, both [batch, length]."""
    generator = torch.Generator().manual_seed(2000 + seed)
    for _ in range(STEPS):
        tokens = torch.randint(vocabulary, (BATCH, length + 1), generator=generator)
        yield tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
