"""Trains under Lightning in bf16, with accumulation and clipping. A second run resumes from the last checkpoint.

Run it alone, or with `torchrun --standalone --nproc-per-node 2 examples/with_lightning.py FOLDER EPOCHS`.
"""

import os
import sys
import tempfile

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from own_model import TwoTowers, clicks
from torch.utils.data import DataLoader

from recplug.lightning import RecplugStrategy

# Accumulation and clipping need `step: manual`, since the tables would otherwise step in backward.
CONFIG = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05, "step": "manual"}}


class ClickModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.towers = TwoTowers()  # the strategy shards it

    def training_step(self, batch: tuple) -> torch.Tensor:
        features, labels = batch
        return torch.nn.functional.binary_cross_entropy_with_logits(self.towers(features).float(), labels)

    def validation_step(self, batch: tuple) -> None:
        self.log("loss", self.training_step(batch), batch_size=len(batch[1]), sync_dist=True)

    def configure_optimizers(self) -> dict:
        # The tables step when this optimizer does, since it holds their parameters, but by CONFIG's rule and rate.
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def main(folder: str, epochs: int = 3) -> L.Trainer:
    torch.manual_seed(0)
    batches = [clicks(128) for _ in range(16)]
    trainer = L.Trainer(
        strategy=RecplugStrategy(CONFIG),
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        gradient_clip_val=0.01,
        max_epochs=epochs,
        callbacks=ModelCheckpoint(folder, monitor="loss", save_last=True),
        logger=False,
        enable_progress_bar=False,
    )
    # Each item is a whole batch. Under batch_size=None, Lightning would shuffle a resumed epoch like the first.
    training = DataLoader(batches[:12], batch_size=1, collate_fn=lambda one: one[0])
    validation = DataLoader(batches[12:], batch_size=None)
    trainer.fit(ClickModel(), training, validation, ckpt_path="last")
    (scores,) = trainer.validate(dataloaders=validation, ckpt_path="best", verbose=False)
    trainer.print(f"best validation loss {scores['loss']:.4f}")
    return trainer


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(), *map(int, sys.argv[2:]))
