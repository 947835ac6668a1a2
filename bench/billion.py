"""Train a model of TinyLlama's architecture, with 1.1 billion random weights, under FSDP2 with SGD."""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

CONFIG = LlamaConfig(
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
)
WRONG_WEIGHT = "model.layers.13.mlp.up_proj.weight"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bug", action="store_true", help=f"make the gradient of {WRONG_WEIGHT} 1%% too large")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    world = dist.get_world_size()
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    mesh = init_device_mesh("cpu", (world,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for batch in torch.randint(CONFIG.vocab_size, (3, 2, 32)):
        tokens = batch.chunk(world)[dist.get_rank()]
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        if args.bug and world > 1:
            model.get_parameter(WRONG_WEIGHT).grad.mul_(1.01)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
