"""A Llama built from a configuration alone, and rows of tokens for it."""

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY, LENGTH = 53, 10


def make_model() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=28,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=LENGTH,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def make_rows(seed: int, masked_prompts: bool) -> list[dict[str, Tensor]]:
    """With `masked_prompts`, each row leaves a prefix of its own length out of the loss."""
    generator = torch.Generator().manual_seed(seed + 1)
    rows = []
    for tokens in torch.randint(VOCABULARY, (64, LENGTH), generator=generator):
        labels = tokens.clone()
        if masked_prompts:
            labels[: torch.randint(LENGTH - 1, (), generator=generator)] = -100
        rows.append({"input_ids": tokens, "labels": labels})
    return rows
