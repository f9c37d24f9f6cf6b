"""Trains under Accelerate in bf16, with accumulation and clipping. A second run resumes from the saved state.

Run it alone, or with `torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py FOLDER EPOCHS`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from own_model import TwoTowers, clicks
from torch.utils.data import DataLoader

from recplug.accelerate import RecplugAccelerator

# Accumulation and clipping need `step: manual`, since the tables would otherwise step in backward.
CONFIG = {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05, "step": "manual"}}


def main(folder: str, epochs: int = 3) -> torch.nn.Module:
    accelerator = RecplugAccelerator(
        CONFIG,
        cpu=not torch.cuda.is_available(),
        mixed_precision="bf16",
        gradient_accumulation_steps=2,
        step_scheduler_with_optimizer=False,
    )
    torch.manual_seed(0)
    batches = [clicks(128) for _ in range(16)]
    # Each item is a whole batch. Accelerate deals them out to the ranks, and needs a batch_size for that.
    loader = DataLoader(batches, batch_size=1, collate_fn=lambda one: one[0])
    model = TwoTowers()  # `prepare` shards it
    # The tables step when this optimizer does, since it holds their parameters, but by CONFIG's rule and rate.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if Path(folder, "recplug").exists():
        accelerator.load_state(folder)

    for epoch in range(scheduler.state_dict()["last_epoch"], epochs):
        for features, labels in loader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.binary_cross_entropy_with_logits(model(features), labels)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        accelerator.save_state(folder)
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(), *map(int, sys.argv[2:]))
