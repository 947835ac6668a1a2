"""What an optimizer's parameter groups say: which tensors it holds, and whether its step will change them."""

from torch import Tensor
from torch.optim import Optimizer

from rankwise._record.adapters import amp


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def changes_nothing(optimizer: Optimizer, has_gradients: bool) -> bool:
    """True on overflow, and for the dummy step with which `get_state_dict` creates an optimizer's state."""
    is_dummy = not has_gradients and all(group.get("lr", 1) == 0 for group in optimizer.param_groups)
    return is_dummy or amp.has_overflowed(optimizer)
