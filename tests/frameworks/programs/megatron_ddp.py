"""megatron-core's DDP, which keeps gradients in `main_grad`, over a gated tensor-parallel MLP, with no optimizer.

With --own-weights the values depend on the layout, so only its declaration can align them.
--bug unfinished: the gradients are never reduced over the data-parallel ranks.
"""

import argparse

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--own-weights", action="store_true", help="each tensor-parallel rank draws its own part")
parser.add_argument("--bug", choices=["unfinished"])
args = parser.parse_args()
# megatron-core puts its gradient buffer on the current CUDA device.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.current_stream = lambda: None
dist.init_process_group("gloo")
tp = min(args.tp, dist.get_world_size())
parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp)
torch.manual_seed(0)
config = TransformerConfig(
    num_layers=1, hidden_size=16, num_attention_heads=2, tensor_model_parallel_size=tp, use_cpu_initialization=True
)
common = dict(config=config, init_method=nn.init.xavier_normal_)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = tensor_parallel.ColumnParallelLinear(16, 48, stride=2, **common)
        self.down = tensor_parallel.RowParallelLinear(
            24, 4, bias=True, input_is_parallel=True, skip_bias_add=False, **common
        )

    def forward(self, x):
        gate, value = self.up(x)[0].chunk(2, dim=-1)
        return self.down(nn.functional.silu(gate) * value)[0]


batches = torch.randn(8, 12, 16)
model = Model()
if args.own_weights:
    torch.manual_seed(1 + parallel_state.get_tensor_model_parallel_rank())
    nn.init.normal_(model.up.weight, std=0.2)
    nn.init.normal_(model.down.weight, std=0.2)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
for batch in batches:
    model.zero_grad_buffer()
    own = batch.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    model(own).square().mean().backward()
    if not args.bug:
        model.finish_grad_sync()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.main_grad
dist.destroy_process_group()
