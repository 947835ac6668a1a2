"""Tensor-parallel inference: from_pretrained(tp_plan="auto") and greedy generate().

--bug late_patch: a steering hook edits channels 0 to 3 of an MLP's sharded activation, so it hits every shard.
--bug rank_sampling: each rank samples with its own seed, so the ranks go on from different tokens.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from tiny_llama import llama
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["late_patch", "rank_sampling"])
parser.add_argument("--sample", action="store_true")
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)
folder = tempfile.mkdtemp()
llama(num_key_value_heads=2, eos_token_id=None).save_pretrained(folder)
shared = [folder]
dist.broadcast_object_list(shared)
model = AutoModelForCausalLM.from_pretrained(shared[0], tp_plan="auto")
prompt = torch.randint(64, (2, 5))

if args.bug == "late_patch":
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda _, __, out: out.index_fill(-1, torch.arange(4), 0))
torch.manual_seed(int(os.environ["RANK"]) if args.bug == "rank_sampling" else 0)
print(model.generate(prompt, max_new_tokens=12, do_sample=args.sample or args.bug == "rank_sampling"))
dist.destroy_process_group()
