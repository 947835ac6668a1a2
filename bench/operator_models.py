"""Train a pretrained model on random data, as a program for `rankwise ops`. Prints the seconds that the steps took."""

import argparse
import time
from typing import Any

import torch
import transformers
from torch import Tensor, nn

NAMES = {
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "resnet-18": ("AutoModelForImageClassification", "microsoft/resnet-18"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
}


def batch_for(name: str) -> dict[str, Tensor]:
    if name == "distilgpt2":
        return dict.fromkeys(("input_ids", "labels"), torch.randint(50_000, (4, 128)))
    if name == "whisper":
        return {"input_features": torch.randn(1, 80, 3000) / 2, "labels": torch.randint(50_000, (1, 32))}
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=NAMES)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    args = parser.parse_args()
    torch.manual_seed(0)
    kind, name = NAMES[args.model]
    model: Any = getattr(transformers, kind).from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    start = time.perf_counter()
    for _ in range(args.steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bfloat16):
            loss = model(**batch_for(args.model)).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"seconds {time.perf_counter() - start:.2f}")


if __name__ == "__main__":
    main()
