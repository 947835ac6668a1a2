"""Trains a shrunken model of transformers, with random weights, under DDP or fully_shard on 1, 2, 3 or 4 ranks."""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import (
    BertForSequenceClassification,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

ROWS, LENGTH, VOCABULARY = 12, 12, 97
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": (LlamaForCausalLM, ENCODER | {"num_key_value_heads": 2, "use_cache": False}),
    "gpt2": (GPT2LMHeadModel, {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": LENGTH, "use_cache": False}),
    "bert": (BertForSequenceClassification, ENCODER | {"num_labels": 5, "max_position_embeddings": LENGTH}),
    "vit": (ViTForImageClassification, ENCODER | {"num_labels": 5, "image_size": 16, "patch_size": 4}),
    "t5": (
        T5ForConditionalGeneration,
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    ),
}


def global_batch(name: str, step: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(100 + step)
    tokens = torch.randint(1, VOCABULARY, (ROWS, LENGTH), generator=generator)
    classes = torch.randint(5, (ROWS,), generator=generator)
    if name == "vit":
        return {"pixel_values": torch.randn(ROWS, 3, 16, 16, generator=generator), "labels": classes}
    if name == "bert":
        mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (ROWS, 1), generator=generator)
        return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": classes}
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("wrapper", choices=["ddp", "fsdp"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank, world, mixed = dist.get_rank(), dist.get_world_size(), args.dtype == "bfloat16"
    torch.manual_seed(0)
    kind, options = MODELS[args.model]
    model = kind(kind.config_class(vocab_size=VOCABULARY, **options))
    if args.wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else MixedPrecisionPolicy()
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)), mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(3):
        batch = {name: values.chunk(world)[rank] for name, values in global_batch(args.model, step).items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed and args.wrapper == "ddp"):
            loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
