"""One call of each kind that a judge of operators must cope with."""

import os

import faulty_device  # noqa: F401
import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(24, 40)
ties = torch.randint(3, (24, 40)).float()
places = torch.randint(5, (24, 40))

torch.tanh(x, out=torch.empty(0))
x.clone()[3].sigmoid_()
x.clone()[:, ::2].mul_(2)
x.clone().cos()
x[:, :4].argmax(1)
ties.argmax(1)
ties.topk(5)
ties.topk(5, sorted=False)
places.cumsum(1)
x.bfloat16()
x.scatter_add(1, places, x)
x.scatter(1, places, x)
x.mean(1)
x.sin()
for _ in range(30):
    x.exp()
(100 * x).softmax(1)
x.masked_fill(x > 1, -torch.inf).log_softmax(1)
F.batch_norm(x, torch.zeros(40), torch.ones(40), training=True)
x.flip(0)
heads = x.view(1, 3, 40, 8)
torch.baddbmm(torch.full((3, 40, 40), torch.nan), heads[0], heads[0].mT, beta=0)
F.scaled_dot_product_attention(heads, heads, heads, attn_mask=torch.full((40, 40), -torch.inf).triu(1))
torch.empty(100).add(1)
torch.full((4,), 1e30).norm()
(torch.full((4,), 0.1) > 0.1).any()
torch.cdist(points := 10 + torch.randn(51, 16), points)
F.layer_norm(x[:, :1], (1,))
F.gelu(-5 - x.abs())
torch.tensor([torch.inf, -torch.inf]).nan_to_num()
torch.tensor([256.0], dtype=torch.bfloat16).eq(257)
torch.arange(1000).lt(torch.tensor([300.0], dtype=torch.bfloat16))
torch.full((10**6,), 0.1).norm()
torch.full((10**6,), 0.1).sum()
with torch.inference_mode():
    F.rms_norm(F.linear(x, x) / 1e4, (24,))
torch.from_file("mapped", shared=True, size=10)
assert os.path.getsize("mapped") == 40
norm = torch.nn.LayerNorm(32, dtype=torch.bfloat16)
norm(torch.randn(512, 32, dtype=torch.bfloat16)).backward(torch.rand(512, 32, dtype=torch.bfloat16) / 100 - 0.004)
F.cross_entropy(torch.tensor([[9.0, 0, 0]], requires_grad=True), torch.tensor([0])).backward()
torch._grouped_mm(x.bfloat16(), torch.ones(2, 40, 16).bfloat16(), torch.tensor([8, 24], dtype=torch.int32))
x.to_sparse().sum()
torch.complex(x, x).conj() @ torch.complex(x, x).T
for options in {"foreach": True}, {"fused": True}:
    weights = [torch.randn(8, 8, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.AdamW(weights, 0.01, **options)
    for weight in weights:
        weight.grad = torch.randn(8, 8)
    optimizer.step()
