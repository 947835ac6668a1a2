"""Fine-tune Hugging Face's distilgpt2 on the Python language reference with FSDP2. The first run downloads the model.

    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py
    rankwise check -n 2 examples/finetune_distilgpt2.py
    rankwise check -n 2 examples/finetune_distilgpt2.py --bug

With --bug the tied embedding's gradient is averaged twice. AdamW rescales it, so the loss gives nothing away.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
CONTEXT = 128
GLOBAL_BATCH = 4


def load_passages() -> Tensor:
    """The text as rows of CONTEXT tokens."""
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
    return torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)


def local_batch(passages: Tensor, step: int) -> Tensor:
    """This rank's rows of a global batch that is the same at every world size."""
    rows = torch.randperm(len(passages), generator=torch.Generator().manual_seed(step))[:GLOBAL_BATCH]
    return passages[rows.chunk(dist.get_world_size())[dist.get_rank()]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--bug", action="store_true", help="average the tied embedding's gradient a second time")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    world_size = dist.get_world_size()
    if GLOBAL_BATCH % world_size:
        parser.error(f"the world size must divide the global batch of {GLOBAL_BATCH}; got {world_size}")
    passages = load_passages()

    torch.manual_seed(dist.get_rank())
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    mesh = init_device_mesh("cpu", (world_size,))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step in range(args.steps):
        tokens = local_batch(passages, step)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if args.bug:
            # Left over from code that summed the tied weight's gradient by hand. FSDP has averaged it already.
            model.transformer.wte.weight.grad.div_(world_size)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
