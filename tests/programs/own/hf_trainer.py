"""Hugging Face Trainer on CPU, with rows that differ in their number of scored tokens."""

import os

import scaffold
from tiny_llama import make_model, make_rows
from transformers import Trainer, TrainingArguments, set_seed

parser = scaffold.make_parser(__doc__, ["tokens_counted_per_rank"])
parser.add_argument("--batch-size", type=int, default=4, help="per rank")
args = parser.parse_args()
world = int(os.environ.get("WORLD_SIZE", "1"))

set_seed(args.seed)
settings = TrainingArguments(
    output_dir="trainer_output",
    use_cpu=True,
    ddp_backend="gloo" if world > 1 else None,
    per_device_train_batch_size=args.batch_size,
    average_tokens_across_devices=not (args.bug and world > 1),
    learning_rate=2e-3,
    max_steps=4,
    logging_steps=1,
    save_steps=2,
    seed=args.seed,
    report_to="none",
    disable_tqdm=True,
)
Trainer(model=make_model(), args=settings, train_dataset=make_rows(args.seed, masked_prompts=True)).train()
