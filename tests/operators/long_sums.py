"""Common layers with sums as long as a real model's, forward and backward. OpInfo's samples are too small for that."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
tokens = (torch.rand(64, 32) ** 4 * 100).long()
for dtype in torch.float32, torch.bfloat16, torch.float16:
    images, rows = torch.randn(8, 16, 32, 32).relu() + 0.1, torch.randn(2048, 96) + 0.3
    on_images = [
        nn.BatchNorm2d(16),
        nn.GroupNorm(4, 16),
        nn.InstanceNorm2d(16, affine=True),
        nn.Conv2d(16, 8, 3),
        nn.Conv2d(16, 16, 5, groups=16),
        nn.Conv2d(16, 4, 3, dilation=2),
        nn.ConvTranspose2d(16, 4, 4, 2),
        nn.AvgPool2d(7, 1),
        nn.MaxPool2d(7, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(3),
        nn.Upsample(scale_factor=3, mode="bilinear"),
        nn.Upsample(scale_factor=4),
        nn.PReLU(16),
    ]
    on_rows = [
        nn.LayerNorm(96),
        nn.RMSNorm(96),
        nn.Linear(96, 8),
        nn.Linear(96, 1),
        nn.Softmax(0),
        nn.LogSoftmax(0),
        nn.TransformerEncoderLayer(96, 2, 32, dropout=0),
        lambda x: x.cumsum(0),
        lambda x: x.sum(0) + x.mean(0) + x.var(0) + x.norm(dim=0) + x.logsumexp(0),
        lambda x: x[:, 0] @ x + x[:, 0] @ x[:, 1],
        lambda x: x[tokens] + x.gather(0, tokens[:, :1].expand(64, 96))[:, None],
        lambda x: F.cross_entropy(x, tokens.flatten() % 96) + F.mse_loss(x, x.flip(0)) + F.smooth_l1_loss(x, -x),
        lambda x: F.binary_cross_entropy_with_logits(x, (x > 1).to(x.dtype)),
        lambda x: F.embedding(tokens, x) + F.embedding_bag(tokens, x)[:, None],
    ]
    for batch in images, images.to(memory_format=torch.channels_last), rows:
        for layer in on_rows if batch is rows else on_images:
            layer = layer.to(dtype) if isinstance(layer, nn.Module) else layer
            result = layer(batch.to(dtype, copy=True).requires_grad_())
            result.backward((torch.randn_like(result) + 0.1) / 64)
