"""Each kind of call over a backend that corrupts the last element which rank 1 receives."""

import torch
import torch.distributed as dist
from correct_calls import WORLD, values


class Corrupting(torch._C._distributed_c10d.Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def send(self, *arguments):
        self.gloo.send(*arguments).wait()


def _corrupt(method):
    def run(self, outputs, *arguments):
        getattr(self.gloo, method)(outputs, *arguments).wait()
        while isinstance(outputs, list):
            outputs = outputs[-1] if outputs else None
        if dist.get_rank() == 1 and outputs is not None:
            outputs.view(-1)[-1] += 1

    setattr(Corrupting, method, run)


def _case(method, call):
    def run(rank):
        _corrupt(method)
        dist.Backend.register_backend("corrupting", Corrupting, devices=["cpu"])
        call(dist.new_group(backend="corrupting"), values(rank, 4), values(rank, WORLD, 4))

    return run


def _exchange(group, one, _):
    if dist.get_rank() == 1:
        group.recv([one], 0, 0)
    elif dist.get_rank() == 0:
        group.send([one], 1, 0)


def _on_root(tensor):
    return list(tensor) if dist.get_rank() == 1 else None


reduce = _case("reduce", lambda group, one, _: dist.reduce(one, 1, group=group))
gather = _case("gather", lambda group, one, each: dist.gather(one, _on_root(each), 1, group))
all_gather = _case("allgather", lambda group, one, each: dist.all_gather(list(each), one, group))
all_gather_flat = _case("all_gather_single", lambda group, one, each: dist.all_gather_single(each.view(-1), one, group))
reduce_scatter = _case(
    "reduce_scatter_single", lambda group, one, each: dist.reduce_scatter_single(one, each.view(-1), group=group)
)
all_to_all = _case("all_to_all_single", lambda group, _, each: dist.all_to_all_single(each.clone(), each, group=group))
all_reduce_coalesced = _case("allreduce_coalesced", lambda group, *tensors: group.allreduce_coalesced(tensors))
recv = _case("recv", _exchange)
