"""Weights inside a tensor subclass, as training in 8 bits has them."""

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=inner.dtype)

    def __init__(self, inner, shape):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].shape)
        result = op(*tree_map_only(cls, lambda tensor: tensor.inner.view(tensor.shape), args), **(kwargs or {}))
        return args[0] if op._schema.name.endswith("_") and isinstance(args[0], cls) else result


parser = scaffold.make_parser(__doc__, ["unreduced"])
parser.add_argument("--packed", action="store_true", help="the inner tensor has another shape")
parser.add_argument("--frozen", action="store_true")
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.Tanh(), nn.Linear(24, scaffold.TARGETS))
    values = model[0].weight.detach()
    wrapped = Wrapped(values.flatten() if job.args.packed else values, values.shape)
    model[0].weight = nn.Parameter(wrapped, requires_grad=not job.args.frozen)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.1, foreach=False)
    for step, (x, y) in enumerate(job.local_batches()):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        job.average_gradients(trained[1:] if job.bug and step == 2 else trained)
        optimizer.step()
