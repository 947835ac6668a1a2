"""Causal LM with Trainer: dynamic padding, accumulation, warm-up, evaluation at the start.

--bug mean_loss: a custom compute_loss ignores num_items_in_batch (mismatch: the gradients are mis-weighted).
"""

import argparse
import random
import tempfile

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["mean_loss"])
args = parser.parse_args()
set_seed(0)

words = [f"w{i}" for i in range(60)]
core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["<pad>", "<eos>", "<unk>", *words])}, "<unk>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
rows = [tokenizer(" ".join(random.choices(words, k=random.randint(3, 16)))) for _ in range(160)]
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, pad_token_id=0
    )
)


class MeanLossTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


trainer = (MeanLossTrainer if args.bug else Trainer)(
    model=model,
    args=TrainingArguments(
        tempfile.mkdtemp(),
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        warmup_steps=4,
        num_train_epochs=1,
        eval_strategy="epoch",
        eval_on_start=True,
        report_to="none",
    ),
    train_dataset=rows[:128],
    eval_dataset=rows[128:],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
