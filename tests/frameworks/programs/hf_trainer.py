"""Causal LM with Trainer: dynamic padding, accumulation, warm-up, evaluation at the start.

--bug mean_loss: a custom compute_loss ignores num_items_in_batch (mismatch: the gradients are mis-weighted).
--bug only_model, data_skip: a resumed run gets no optimizer state, or begins its epoch again.
"""

import argparse
import random

from tiny_llama import WORDS, llama, word_tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["mean_loss", "only_model", "data_skip"])
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
set_seed(0)

tokenizer = word_tokenizer()
rows = [tokenizer(" ".join(random.choices(WORDS, k=random.randint(3, 16)))) for _ in range(160)]
model = llama(pad_token_id=0, attention_dropout=0.1)


class MeanLossTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


trainer = (MeanLossTrainer if args.bug == "mean_loss" else Trainer)(
    model=model,
    args=TrainingArguments(
        "run",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        warmup_steps=4,
        num_train_epochs=1,
        eval_strategy="epoch",
        eval_on_start=True,
        save_steps=3,
        save_only_model=args.bug == "only_model",
        ignore_data_skip=args.bug == "data_skip",
        report_to="none",
    ),
    train_dataset=rows[:128],
    eval_dataset=rows[128:],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train(resume_from_checkpoint=args.resume)
