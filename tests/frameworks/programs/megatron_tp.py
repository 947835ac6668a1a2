"""megatron-core's tensor-parallel embedding, linear layers and cross entropy on CPU.

The loop and optimizer are plain PyTorch.

--bug local_clip: torch's clip_grad_norm_ sees only this rank's shards.
"""

import argparse

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["local_clip"])
args = parser.parse_args()
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
torch.manual_seed(0)
config = ModelParallelConfig(tensor_model_parallel_size=dist.get_world_size(), use_cpu_initialization=True)
common = dict(config=config, init_method=nn.init.xavier_normal_)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = tensor_parallel.VocabParallelEmbedding(64, 32, **common)
        self.norm = nn.LayerNorm(32)
        self.up = tensor_parallel.ColumnParallelLinear(32, 64, **common)
        self.down = tensor_parallel.RowParallelLinear(
            64, 32, bias=True, input_is_parallel=True, skip_bias_add=False, **common
        )
        self.head = tensor_parallel.ColumnParallelLinear(32, 64, bias=False, **common)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        x = x + self.down(nn.functional.gelu(self.up(self.norm(x))[0]))[0]
        return tensor_parallel.vocab_parallel_cross_entropy(self.head(x)[0], labels)


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for tokens in torch.randint(64, (8, 13, 4)):
    model(tokens[:-1], tokens[1:]).mean().backward()
    if args.bug:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
