"""LoRA on a frozen base with PEFT and DDP; LoRA's B starts at zero.

--bug late_unfreeze: the final norm is unfrozen after DDP wrapped the model, so its gradient is never reduced.
"""

import argparse

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from tiny_llama import llama
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import get_linear_schedule_with_warmup

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["late_unfreeze"])
args = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)

tokens = torch.randint(64, (128, 12))
loader = DataLoader(tokens, batch_size=4, sampler=DistributedSampler(tokens))
base = llama()
model = get_peft_model(
    base, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
)
base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
if not args.bug:
    base.model.norm.requires_grad_(True)
model = DistributedDataParallel(model.train())
base.model.norm.requires_grad_(True)

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
schedule = get_linear_schedule_with_warmup(optimizer, 4, len(loader))
for batch in loader:
    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
dist.destroy_process_group()
