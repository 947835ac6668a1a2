"""Lightning's Trainer with its sanity validation, accumulation and clipping.

--devices N is the tutorial's way; the default follows the launcher.
--bug masked_mean: the loss is a mean over each rank's own unmasked samples, whose number differs between ranks.
Lightning saves no generator's state, so a resumed run repeats only with --dropout 0.
"""

import argparse
import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, bug, dropout):
        super().__init__()
        self.bug = bug
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(dropout))
        self.head = nn.Linear(32, 4)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self.head(self.encoder(x)), y, ignore_index=3 if self.bug else -100)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", nn.functional.cross_entropy(self.head(self.encoder(x)), y), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--bug", choices=["masked_mean"])
    parser.add_argument("--devices", type=int, default=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--checkpoint")
    args = parser.parse_args()
    L.seed_everything(0)
    train, val = (TensorDataset(torch.randn(n, 16), torch.randint(4, (n,))) for n in (256, 64))
    trainer = L.Trainer(
        strategy=args.strategy,
        devices=args.devices,
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=L.pytorch.callbacks.ModelCheckpoint("run", save_last=True),
    )
    loaders = DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=8)
    trainer.fit(Classifier(args.bug, args.dropout), *loaders, ckpt_path=args.checkpoint)
