"""What NCCL accepts and Gloo does not. Gloo has ReduceOp.AVG itself, for floating-point tensors."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._record.devices.mapping import dropped, map_arguments
from rankwise._record.patching import replaces

# The methods of ProcessGroup, under the names that they have in any supported release of PyTorch.
IN_PLACE_REDUCTIONS = ("allreduce", "allreduce_coalesced", "reduce")
SINGLE_SCATTERS = ("reduce_scatter_single", "_reduce_scatter_base")
SINGLE_GATHERS = ("all_gather_single", "_allgather_base")


def _adapt(names: tuple[str, ...], arity: int, adapter: Callable[..., Any]) -> None:
    """Call `adapter(method, group, *operands, options)` for the overload that torch.distributed's functions use."""

    def adapt(name: str) -> None:
        method = getattr(dist.ProcessGroup, name)

        @replaces(dist.ProcessGroup, name)
        def adapted(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != arity + 1 or not hasattr(args[-1], "asyncOp"):
                return method(self, *args, **kwargs)
            return adapter(method, self, *args)

    for name in names:
        if hasattr(dist.ProcessGroup, name):
            adapt(name)


def _finished(work: Any) -> Any:
    if work is not None:
        work.wait()
    return work


def _flat(tensor: Tensor) -> Tensor:
    """NCCL counts elements, while Gloo compares shapes."""
    return tensor.detach().view(-1) if tensor.is_contiguous() else tensor


def _is_concatenation(whole: Tensor, part: Tensor, count: int) -> bool:
    return part.dim() > 0 and whole.shape == (len(part) * count, *part.shape[1:])


def _take_factor(options: Any) -> Any:
    """If the operation is PREMUL_SUM, make it SUM and return the factor that the inputs still need."""
    if options.reduceOp != dist.ReduceOp.PREMUL_SUM:
        return None
    _, factor = options.reduceOp.__getstate__()
    options.reduceOp = dist.ReduceOp.SUM
    return factor


def _reduce(method: Callable[..., Any], group: Any, tensors: list[Tensor], options: Any) -> Any:
    # Gloo leaves partial sums in the tensors of the ranks that are not the root.
    if getattr(options, "rootRank", group.rank()) != group.rank():
        tensors = [tensor.detach().clone() for tensor in tensors]
    if (factor := _take_factor(options)) is not None:
        for tensor in tensors:
            tensor.detach().mul_(factor)
    if options.reduceOp != dist.ReduceOp.AVG or tensors[0].is_floating_point():
        return method(group, tensors, options)
    options.reduceOp = dist.ReduceOp.SUM
    work = _finished(method(group, tensors, options))
    for tensor in tensors:
        tensor.div_(group.size(), rounding_mode="trunc")
    return work


def _scatter_list(method: Callable[..., Any], group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    if (factor := _take_factor(options)) is not None:
        inputs = [[part.detach() * factor for part in parts] for parts in inputs]
    return method(group, outputs, inputs, options)


def _scatter_single(method: Callable[..., Any], group: Any, output: Tensor, whole: Tensor, options: Any) -> Any:
    if (factor := _take_factor(options)) is not None:
        whole = whole.detach() * factor
    if not _is_concatenation(whole, output, group.size()):
        output, whole = _flat(output), whole.detach().reshape(-1)
    return method(group, output, whole, options)


def _gather_single(method: Callable[..., Any], group: Any, whole: Tensor, part: Tensor, options: Any) -> Any:
    if not _is_concatenation(whole, part, group.size()):
        whole, part = _flat(whole), part.detach().reshape(-1)
    return method(group, whole, part, options)


def _exchange(group: Any, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
    """An all-to-all of tensors of any sizes, which Gloo has only for one packed tensor."""
    sizes = [output.numel() for output in outputs]
    sent = torch.cat([part.detach().reshape(-1) for part in inputs])
    received = sent.new_empty(sum(sizes))
    work = _finished(dist.all_to_all_single(received, sent, sizes, [part.numel() for part in inputs], group, True))
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.detach().copy_(part.view_as(output))
    return work


def _gather_list(method: Callable[..., Any], group: Any, outputs: Any, inputs: Any, options: Any) -> Any:
    if len({output.numel() for output in outputs[0]}) > 1:
        return _exchange(group, outputs[0], [inputs[0]] * group.size())
    if any(output.shape != inputs[0].shape for output in outputs[0]):
        outputs, inputs = [list(map(_flat, outputs[0]))], [inputs[0].detach().reshape(-1)]
    return method(group, outputs, inputs, options)


def _allow_second_wait() -> None:
    """A second wait for a send or a receive would wait for another message."""
    wait = dist.Work.wait
    waited: WeakSet[dist.Work] = WeakSet()

    @replaces(dist.Work, "wait")
    def once(self: dist.Work, *args: Any, **kwargs: Any) -> bool:
        if self not in waited and wait(self, *args, **kwargs) is False:
            return False
        waited.add(self)
        return True


def _allow_sends_to_self() -> None:
    """A ring of one rank, as in the reference, sends to itself."""
    start = dist.batch_isend_irecv

    @replaces(dist, "batch_isend_irecv")
    def started(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        own = [op for op in p2p_op_list if op.peer == dist.get_rank()]
        if not own:
            return start(p2p_op_list)
        sent = [op.tensor for op in own if op.op is dist.isend]
        for target, source in zip([op.tensor for op in own if op.op is not dist.isend], sent, strict=True):
            target.detach().copy_(source.detach().view_as(target))
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(sent)
        others = [op for op in p2p_op_list if op not in own]
        works = iter(start(others) if others else ())
        return [
            torch._C._distributed_c10d._create_work_from_future(done) if op in own else next(works)
            for op in p2p_op_list
        ]


def install() -> None:
    _adapt(IN_PLACE_REDUCTIONS, 1, _reduce)
    _adapt(("reduce_scatter",), 2, _scatter_list)
    _adapt(SINGLE_SCATTERS, 2, _scatter_single)
    _adapt(SINGLE_GATHERS, 2, _gather_single)
    _adapt(("allgather",), 2, _gather_list)
    # No rank can tell whether the others' tensors have one size, so all take this way.
    _adapt(("alltoall",), 2, lambda _, group, outputs, inputs, options: _exchange(group, outputs, inputs))
    _allow_second_wait()
    _allow_sends_to_self()
    for owner in (dist, dist.distributed_c10d):
        map_arguments(owner, "_coalescing_manager", device=dropped)
