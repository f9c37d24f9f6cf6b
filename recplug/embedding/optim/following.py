"""Makes the tables follow the optimizer that holds their parameters, for recplug.lightning and recplug.accelerate."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torchrec.distributed import DistributedModelParallel

from recplug.embedding.lookup.parameters import TableParameter
from recplug.embedding.optim.clipping import clip_grad_norm_
from recplug.errors import ConfigError
from recplug.utils import compat


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def has_table(parameters: Iterable[torch.Tensor]) -> bool:
    return any(isinstance(each, TableParameter) for each in parameters)


def holds_tables(optimizer: Optimizer) -> bool:
    """If so, its state dict may differ between the ranks, and recplug saves it in the framework's place."""
    return has_table(parameters_of(optimizer))


def holder_of_tables(optimizers: Sequence[Optimizer]) -> Optimizer | None:
    if len(found := list(filter(holds_tables, optimizers))) > 1:
        raise ConfigError("several optimizers hold sharded tables; give all but one the dense parameters only")
    return found[0] if found else None


def step_tables_with(optimizer: Optimizer, model: DistributedModelParallel) -> None:
    """If it holds tables, its `step` and `zero_grad` then cover those that have `step: manual`."""
    tables, zero_grad = model.fused_optimizer, optimizer.zero_grad
    includes_them = not set(map(id, optimizer.param_groups)).isdisjoint(map(id, tables.param_groups))
    if includes_them or not holds_tables(optimizer):
        return

    @functools.wraps(zero_grad)
    def zero_both(*args: Any, **kwargs: Any) -> None:
        zero_grad(*args, **kwargs)
        tables.zero_grad()

    vars(optimizer)["zero_grad"] = zero_both
    optimizer.register_step_post_hook(lambda *_: tables.step())


def clip(parameters: Sequence[torch.Tensor], model: DistributedModelParallel, max_norm: float) -> torch.Tensor:
    """Clips by the norm of these parameters' gradients, of which some are tables."""
    given, whole = (
        {id(each) for each in some if each.requires_grad and not compat.is_fused(each)}
        for some in (parameters, model.parameters())
    )
    if given != whole:
        raise ConfigError(
            "sharded tables are clipped by the norm of their whole model, and these are other dense parameters than "
            "those that it trains; clip all of its parameters(), and freeze those that should not train"
        )
    return clip_grad_norm_(model, max_norm)
