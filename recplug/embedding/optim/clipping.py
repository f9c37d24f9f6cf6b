"""Clipping by the norm of a whole model's gradient, tables included."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from recplug.embedding.whole_model import dense_gradients, trained_collections
from recplug.errors import ConfigError
from recplug.utils.profiling import phase

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """Scales the gradients of the tables and dense layers, as `torch.nn.utils.clip_grad_norm_` would unsharded.

    Every rank has to call it, after the last backward and before the step. With a GradScaler, call `scaler.unscale_` on
    the dense layers' optimizer first.

    Args:
        model: A model that recplug has sharded, with `optimizer: {step: manual}`.
        max_norm: The largest 2-norm that the gradients may have together.

    Returns:
        Their norm before clipping, the same on every rank. It is infinite if a GradScaler has seen an overflow.

    Raises:
        ConfigError: If a table, or another part of the model, has stepped in backward already.

    Example:
        model = recplug.shard(model, {"optimizer": {"name": "adagrad", "lr": 0.1, "step": "manual"}})
        model(batch)[0].backward()
        norm = recplug.clip_grad_norm_(model, max_norm=1.0)
        model.fused_optimizer.step()
    """
    collections = trained_collections(model, "clip_grad_norm_")
    if not max_norm >= 0:
        raise ConfigError(f"max_norm must be at least 0, not {max_norm}")
    if any(isinstance(each, FullyShardedDataParallel) for each in model.modules()):
        raise ConfigError("clip_grad_norm_ cannot see the gradients under FullyShardedDataParallel; use fully_shard")
    for collection in collections:
        for table in collection.layout.tables:
            if not (table.manual or table.external or table.name in collection.frozen):
                raise ConfigError(
                    f"table {table.name!r} steps in backward, before the norm is known; set `optimizer.step: manual`, "
                    "or clip each value in backward with `optimizer.max_gradient`"
                )
    group, device = collections[0].group, collections[0].device
    scalings = (each.fused_optimizer.scaling for each in collections)
    scaling = next((each for each in scalings if each and each.awaits_update), None)
    replicated, sharded = dense_gradients(model.parameters()), list[torch.Tensor]()
    if scaling:
        if replicated and not scaling.dense_unscaled:
            raise ConfigError("the dense layers' gradients are still scaled; call scaler.unscale_(optimizer) first")
        scaling.settle()
        if scaling.overflowed:
            return torch.tensor(math.inf, device=device)
    for optimizer in (optimizer for each in collections for optimizer in each.optimizers):
        if (gradient := optimizer.accumulated.by_row()) is not None:
            (replicated if optimizer.tbe.settings.replicated else sharded).append(gradient.values)
    # The mean over ranks counts a replica once, and gives all of them the same bits.
    squares = _squared_norm(sharded, device) + _squared_norm(replicated, device) / group.size()
    with phase("wait_ranks"):
        dist.all_reduce(squares, group=group)
    norm = squares.sqrt().float()
    factor = (max_norm / (norm + _EPSILON)).clamp(max=1.0)
    for values in (*replicated, *sharded):
        (values.to_local() if isinstance(values, DTensor) else values).mul_(factor.to(values.device))
    return norm


def _squared_norm(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for gradient in gradients:
        # Row by row, since one fp32 sum over millions of values loses the small ones.
        norms = torch.linalg.vector_norm(
            gradient, dim=-1 if gradient.dim() > 1 else None, dtype=_at_least_fp32(gradient)
        )
        total += (norms.full_tensor() if isinstance(norms, DTensor) else norms).double().square().sum().to(device)
    return total


def _at_least_fp32(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
