"""Trains in fp16 with a GradScaler, accumulates over micro-batches, and clips the norm of the whole gradient.

Run it alone, or with `torchrun --standalone --nproc-per-node 2 examples/mixed_precision.py`.
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from own_model import TwoTowers, clicks
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug

MICRO_BATCHES = 4


def main() -> None:
    # With `step: manual` the tables wait for the optimizer, as the dense layers do.
    model = recplug.shard(TwoTowers(), {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05, "step": "manual"}})
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
    optimizer = CombinedOptimizer([model.fused_optimizer, adam])

    # This first scale overflows, so the first few steps are skipped.
    scaler = torch.amp.GradScaler(model.device.type, init_scale=2.0**28)

    torch.manual_seed(dist.get_rank())
    skipped = 0
    for _ in range(60):
        optimizer.zero_grad()
        for index in range(MICRO_BATCHES):
            features, labels = clicks(64)
            # The dense layers' gradients are all-reduced only after the last micro-batch.
            with model.no_sync() if index < MICRO_BATCHES - 1 else nullcontext():
                with torch.autocast(model.device.type, torch.float16):
                    logits = model(features.to(model.device))
                loss = nn.functional.binary_cross_entropy_with_logits(logits.float(), labels.to(model.device))
                scaler.scale(loss / MICRO_BATCHES).backward()
        scaler.unscale_(optimizer)
        norm = recplug.clip_grad_norm_(model, max_norm=1.0)
        skipped += not norm.isfinite()
        scaler.step(optimizer)
        scaler.update()

    if dist.get_rank() == 0:
        print(f"loss {loss.item():.4f}; skipped {skipped} steps, and ended at a scale of {scaler.get_scale():,.0f}")


if __name__ == "__main__":
    main()
