"""TRL's SFTTrainer, DPOTrainer or GRPOTrainer, in float32.

--bug rank_ref (dpo): the reference model is built after seeding by rank, so each rank has another one.
"""

import argparse
import copy
import os
import random
import tempfile

import trl
from datasets import Dataset
from tiny_llama import WORDS, llama, word_tokenizer
from transformers import set_seed

parser = argparse.ArgumentParser()
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--bug", choices=["rank_ref"])
args = parser.parse_args()
set_seed(0)

special_tokens = dict(pad_token_id=0, eos_token_id=1, bos_token_id=None)


def dataset(*columns):
    return Dataset.from_list(
        [{c: " " + " ".join(random.choices(WORDS, k=random.randint(2, 7))) for c in columns} for _ in range(64)]
    )


def even_words(completions, **kwargs):
    return [float(sum(word[-1] in "02468" for word in text.split())) for text in completions]


model = llama(**special_tokens)
settings = dict(
    output_dir=tempfile.mkdtemp(),
    use_cpu=True,
    ddp_backend="gloo",
    bf16=False,
    report_to="none",
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    max_steps=6,
)
common = dict(model=model, processing_class=word_tokenizer())
if args.method == "sft":
    trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), train_dataset=dataset("prompt", "completion"), **common)
elif args.method == "dpo":
    pairs, reference = dataset("prompt", "chosen", "rejected"), copy.deepcopy(model)
    if args.bug:
        set_seed(int(os.environ["RANK"]))
        reference = llama(**special_tokens)
    trainer = trl.DPOTrainer(ref_model=reference, args=trl.DPOConfig(**settings), train_dataset=pairs, **common)
else:
    trainer = trl.GRPOTrainer(
        args=trl.GRPOConfig(num_generations=4, max_completion_length=6, **settings),
        reward_funcs=even_words,
        train_dataset=dataset("prompt"),
        **common,
    )
trainer.train()
