"""The state of the tables' fused optimizers, in a form that does not depend on the plan.

State for each weight has the table's shape. State for each row is [rows, column shards], since each column shard keeps
its own.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer

from recplug.checkpoint.local_shards import LocalShards, ShardsByOffset
from recplug.errors import ConfigError
from recplug.utils.compat import (
    STEP_COUNT,
    ShardedTensor,
    counting_tbe,
    counts_steps,
    dtype_of,
    set_step_count,
    shape_of,
)

logger = logging.getLogger("recplug")

PER_ROW = ":per_row"


class FusedTable(NamedTuple):
    """What this rank has of a table's optimizer."""

    state: dict[str, LocalShards]  # by the name in the checkpoint
    column_bounds: list[int]
    param_group: dict[str, Any]
    optimizer: Any
    trained: bool  # false if it was frozen when it was sharded, and has been ever since

    @property
    def steps(self) -> int:
        """The count behind Adam's bias correction. Under TorchRec's own optimizers it is the TBE's, of forwards."""
        if (tbe := counting_tbe(self.optimizer)) is not None:
            return int(tbe.iter_cpu) or int(tbe.iter)
        return getattr(self.optimizer, "steps", 0)

    def set_steps(self, steps: int) -> None:
        if (tbe := counting_tbe(self.optimizer)) is not None:
            set_step_count(tbe, steps)  # `set_optimizer_step` does nothing for a TBE that has run
        elif hasattr(self.optimizer, "set_optimizer_step"):
            self.optimizer.set_optimizer_step(steps)

    def clear(self) -> None:
        for shards in self.state.values():
            for shard in shards.local.values():
                shard.zero_()


def _optimizers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The fused optimizer of each TBE, and what comes before its keys in the model's."""
    if isinstance(module, FusedOptimizerModule):
        yield from _parts(module.fused_optimizer, path)
        return
    for name, child in module.named_children():
        yield from _optimizers(child, f"{path}{name}.")


def _parts(optimizer: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(optimizer, CombinedOptimizer):
        yield path, optimizer
        return
    for name, part in optimizer.optimizers:
        yield from _parts(part, f"{path}{name}." if name else path)


def fused_tables(module: nn.Module) -> Iterator[tuple[str, FusedTable]]:
    """The tables that have a fused optimizer on this rank, each with the key of its weight."""
    for path, optimizer in _optimizers(module):
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        for key, weight in optimizer.params.items():
            if id(weight) not in groups:  # a wrapper's own parameter
                continue
            bounds, state = _column_bounds(weight), optimizer.state.get(weight, {})
            entries = (
                _entry(path + key, name, each, weight, bounds)
                for name, each in state.items()
                if not name.endswith(f".{STEP_COUNT}")  # which is saved as `steps`
            )
            yield (
                path + key,
                FusedTable(dict(entries), bounds, groups[id(weight)], optimizer, getattr(optimizer, "has_state", True)),
            )


def make_room_for_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """A table that was sharded while it was frozen has no optimizer state yet, and a checkpoint may have some."""
    for path, optimizer in _optimizers(module):
        if any(saved.get(path + key, {}).get("state") for key in getattr(optimizer, "table_keys", ())):
            optimizer.allocate_state()


def restore_schedules(tables: Mapping[str, FusedTable], saved: Mapping[str, Any], keep_rates: bool = False) -> None:
    """Gives each TBE its tables' saved rate, and the count of steps behind Adam's bias correction."""
    keys_by_group: dict[int, list[str]] = {}
    for key in saved:
        keys_by_group.setdefault(id(tables[key].param_group), []).append(key)
    for keys in keys_by_group.values():
        table, rates = tables[keys[0]], {key: saved[key]["lr"] for key in keys}
        if not keep_rates and len(set(rates.values())) == 1:
            table.param_group["lr"] = rates[keys[0]]
        elif not keep_rates:
            logger.warning(
                "The checkpoint has different learning rates for tables that share one in this model: %s. They keep "
                "this model's %s. To restore them, give each table the `optimizer` that it was saved with.",
                rates,
                table.param_group["lr"],
            )
        steps = {key: saved[key]["steps"] for key in keys if saved[key].get("steps")}
        if steps or table.steps:
            table.set_steps(max(steps.values(), default=0))
        if len(set(steps.values())) > 1 and counts_steps(table.state):
            logger.warning("These tables share one count of steps here, and go on from the highest: %s", steps)


def hand_over_learning_rates(module: nn.Module) -> None:
    """TorchRec's own fused optimizers pass their rate on to the TBE in `zero_grad`."""
    for _, optimizer in _optimizers(module):
        optimizer.zero_grad()


def _column_bounds(weight: Any) -> list[int]:
    shards = weight.metadata().shards_metadata if isinstance(weight, ShardedTensor) else []
    return sorted({0, shape_of(weight)[1], *(shard.shard_offsets[1] for shard in shards)})


def _entry(key: str, name: str, state: Any, weight: Any, bounds: list[int]) -> tuple[str, LocalShards]:
    entry = f"fused/{key}/{name.rpartition('.')[2]}"
    if shape_of(state) == shape_of(weight):
        return entry, LocalShards.of(entry, state)
    if isinstance(weight, ShardedTensor):
        pairs = zip(weight.local_shards(), state.local_shards(), strict=True)
        found = [(shard.metadata.shard_offsets, len(shard.tensor), rows.tensor) for shard, rows in pairs]
    else:
        found = [([0, 0], len(weight), state)]
    if any(rows.shape != (count,) for _, count, rows in found):
        raise ConfigError(f"{entry} is neither for each weight nor for each row, and a checkpoint cannot hold it")
    local: ShardsByOffset = {
        (row, bounds.index(column)): rows.detach()[:, None] for (row, column), count, rows in found if count
    }
    return entry + PER_ROW, LocalShards((shape_of(weight)[0], len(bounds) - 1), dtype_of(state), local)


class Regrouping:
    """Loads state for each row that was saved under other column shards.

    A new shard gets the mean of the old shards' values over its columns. Row-wise Adagrad's state is a mean over
    columns, so this is exact where each old shard lies inside one new shard.
    """

    def __init__(self, live: LocalShards, bounds: Sequence[int], saved_bounds: Sequence[int]) -> None:
        new, old = np.array(bounds), np.array(saved_bounds)
        overlaps = np.minimum(new[1:, None], old[None, 1:]) - np.maximum(new[:-1, None], old[None, :-1])
        self._shares = torch.from_numpy(overlaps.clip(min=0) / np.diff(new)[:, None])
        self._live = live
        local: ShardsByOffset = {
            (row, 0): shard.new_empty(len(shard), len(old) - 1) for (row, _), shard in live.local.items()
        }
        self.saved = LocalShards((live.shape[0], len(old) - 1), live.dtype, local)

    def apply(self) -> None:
        for (row, block), shard in self._live.local.items():
            shard[:, 0] = self.saved.local[row, 0] @ self._shares[block].to(shard)


def regroupings(table: FusedTable, saved_bounds: Sequence[int]) -> Mapping[str, Regrouping]:
    if table.column_bounds == list(saved_bounds):
        return {}
    return {
        name: Regrouping(shards, table.column_bounds, saved_bounds)
        for name, shards in table.state.items()
        if name.endswith(PER_ROW)
    }
