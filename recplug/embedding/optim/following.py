"""Makes the tables follow the optimizer that a framework steps, for recplug.lightning and recplug.accelerate."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torchrec.distributed import DistributedModelParallel

from recplug.embedding.lookup.parameters import TableParameter
from recplug.embedding.whole_model import collections_of
from recplug.errors import ConfigError
from recplug.utils import compat


def step_tables_with(optimizer: Optimizer, model: DistributedModelParallel) -> None:
    """Its `step` and `zero_grad` then cover `step: manual` tables. A second step on one gradient does nothing."""
    tables, zero_grad = model.fused_optimizer, optimizer.zero_grad
    if _shared_groups(optimizer, model):
        return

    @functools.wraps(zero_grad)
    def zero_both(*args: Any, **kwargs: Any) -> None:
        zero_grad(*args, **kwargs)
        tables.zero_grad()

    vars(optimizer)["zero_grad"] = zero_both
    optimizer.register_step_post_hook(lambda *_: tables.step())


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def holds_tables(optimizer: Optimizer) -> bool:
    """If so, its state dict may differ between the ranks, and a framework cannot save it."""
    return any(isinstance(each, TableParameter) for each in parameters_of(optimizer))


def optimizer_to_save(optimizers: Sequence[Optimizer], model: DistributedModelParallel) -> Optimizer | None:
    """Of those that hold tables, the one for `save_checkpoint`, which saves the fused optimizers in any case."""
    fused = [model.fused_optimizer, *(each.fused_optimizer for each in collections_of(model))]
    found = [each for each in optimizers if holds_tables(each) and each not in fused]
    if len(found) > 1:
        raise ConfigError("several optimizers hold sharded tables; give all but one the dense parameters only")
    return found[0] if found else None


def covers_dense_layers(parameters: Iterable[torch.Tensor], model: DistributedModelParallel) -> bool:
    """Whether these are all of the model's dense parameters that train, and no others."""
    given, dense = (
        {id(each) for each in some if each.requires_grad and not compat.is_fused(each)}
        for some in (parameters, model.parameters())
    )
    return given == dense


def check_value_clipping(model: DistributedModelParallel, bound: float) -> None:
    """Only a table's own optimizer can clip the values of its gradient."""
    for collection in collections_of(model):
        for table in collection.layout.tables:
            if table.max_gradient != bound and not (table.external or table.name in collection.frozen):
                raise ConfigError(
                    f"clipping by value cannot reach the sharded table {table.name!r}; also set "
                    f"`optimizer.max_gradient: {bound}` in the sharding config"
                )


def _shared_groups(optimizer: Optimizer, model: DistributedModelParallel) -> set[int]:
    return set(map(id, optimizer.param_groups)) & set(map(id, model.fused_optimizer.param_groups))
