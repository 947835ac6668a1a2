"""Calls whose inputs are already NaN, infinite or huge, as they are after a program has diverged."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)


def with_some(value, *shape):
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, value).requires_grad_()


for value in torch.nan, torch.inf, 1e10, 1e30:
    query, key, values = (with_some(value, 2, 4, 12, 8) for _ in range(3))
    F.scaled_dot_product_attention(query, key, values, is_causal=True).sum().backward()
gradient = torch.ones(3, 4, 6, 6)
gradient[0, 0, 0, 0] = torch.inf  # At the corner, where it meets the padding.
torch.nn.Conv2d(4, 4, 3, padding=1)(torch.randn(3, 4, 6, 6)).backward(gradient)
for activation in F.elu, F.hardswish, F.relu6:
    activation(with_some(torch.nan, 24, 33)).sum().backward()
weight = torch.randn(8, 33, requires_grad=True)
weight.grad = with_some(1e30, 8, 33).detach()
torch.optim.AdamW([weight], fused=True).step()
