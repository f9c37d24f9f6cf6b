"""The state of the tables' fused optimizers, in a form that does not depend on the plan.

State for each weight has the table's shape. State for each row is [rows, column shards], since each column shard keeps
its own.
"""

import math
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

PER_ROW = ":per_row"
_SCHEDULE = "lr", "initial_lr", "max_lr", "min_lr"  # what torch's schedulers keep in a parameter group


class FusedTable(NamedTuple):
    """What this rank has of a table's optimizer."""

    key: str  # in its optimizer
    state: dict[str, LocalShards]  # by the name in the checkpoint
    column_bounds: list[int]
    param_group: dict[str, Any]
    optimizer: Any
    trained: bool  # false if it was frozen when it was sharded, and has been ever since

    @property
    def has_own_count(self) -> bool:
        """recplug counts each table's steps, and FBGEMM those of a whole TBE."""
        return hasattr(self.optimizer, "steps_of")

    @property
    def steps(self) -> int:
        """The count behind Adam's bias correction. Under TorchRec's own optimizers it is the TBE's, of forwards."""
        if (tbe := counting_tbe(self.optimizer)) is not None:
            return int(tbe.iter_cpu) or int(tbe.iter)
        return self.optimizer.steps_of(self.key) if self.has_own_count else 0

    @property
    def schedule(self) -> dict[str, float]:
        return {name: float(self.param_group[name]) for name in _SCHEDULE if name in self.param_group}

    def set_steps(self, steps: int) -> None:
        if (tbe := counting_tbe(self.optimizer)) is not None:
            set_step_count(tbe, steps)  # `set_optimizer_step` does nothing for a TBE that has run
        elif self.has_own_count:
            self.optimizer.set_steps_of(self.key, steps)
        elif hasattr(self.optimizer, "set_optimizer_step"):
            self.optimizer.set_optimizer_step(steps)

    def clear(self) -> None:
        for shards in self.state.values():
            for shard in shards.local.values():
                shard.zero_()
        if self.has_own_count:
            self.set_steps(0)


def _optimizers(module: nn.Module, path: str = "", by_tbe: bool = True) -> Iterator[tuple[str, Any]]:
    """The fused optimizer of each TBE, or of each of recplug's collections, and the prefix of its keys in the model."""
    if isinstance(module, FusedOptimizerModule):
        yield from _parts(module.fused_optimizer, path, by_tbe)
        return
    for name, child in module.named_children():
        yield from _optimizers(child, f"{path}{name}.", by_tbe)


def _parts(optimizer: Any, path: str, by_tbe: bool) -> Iterator[tuple[str, Any]]:
    if not isinstance(optimizer, CombinedOptimizer) or (hasattr(optimizer, "parts") and not by_tbe):
        yield path, optimizer
        return
    for name, part in optimizer.optimizers:
        yield from _parts(part, f"{path}{name}." if name else path, by_tbe)


def fused_tables(module: nn.Module) -> Iterator[tuple[str, FusedTable]]:
    """The tables that have a fused optimizer on this rank, each with the key of its weight."""
    for path, optimizer in _optimizers(module):
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        for key, parameter in optimizer.params.items():
            if id(parameter) not in groups:  # a wrapper's own parameter
                continue
            weight = getattr(optimizer, "placed", optimizer.params)[key]
            bounds, state = _column_bounds(weight), optimizer.state.get(parameter, {})
            entries = (
                _entry(path + key, name, each, weight, bounds)
                for name, each in state.items()
                if not name.endswith(f".{STEP_COUNT}")  # which is saved as `steps`
            )
            trained = getattr(optimizer, "has_state", True)
            yield path + key, FusedTable(key, dict(entries), bounds, groups[id(parameter)], optimizer, trained)


def make_room_for_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """A table that was sharded while it was frozen has no optimizer state yet, and a checkpoint may have some."""
    for path, optimizer in _optimizers(module):
        if any(saved.get(path + key, {}).get("state") for key in getattr(optimizer, "table_keys", ())):
            optimizer.allocate_state()


def _saved_schedules(module: nn.Module, saved: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each of the tables' parameter groups, with what was saved of it for each table, also those of other ranks."""
    for path, optimizer in _optimizers(module, by_tbe=False):
        keys = {id(parameter): path + key for key, parameter in optimizer.params.items()}
        for group in optimizer.param_groups:
            own = {keys[id(each)]: each for each in group["params"] if keys.get(id(each)) in saved}
            # A table that was frozen has its saved rate only while it stays so, and no trained one shares its group.
            chosen = [key for key in own if saved[key]["trained"]] or [
                key for key in own if "schedule" in saved[key] and not own[key].requires_grad
            ]
            yield group, {key: saved[key].get("schedule", {"lr": saved[key]["lr"]}) for key in chosen}


def schedule_misfit(
    module: nn.Module, tables: Mapping[str, FusedTable], saved: Mapping[str, Any], keep_rates: bool
) -> str | None:
    """Why the model cannot take the rates or the counts of steps in `saved`, which is the manifest's `tables`."""
    for _, schedules in () if keep_rates else _saved_schedules(module, saved):
        rates = {key: schedule["lr"] for key, schedule in schedules.items()}
        if rates and not math.isclose(min(rates.values()), max(rates.values()), rel_tol=1e-6):  # FBGEMM's are fp32
            return (
                f"it has different learning rates for tables that share one in this model, {rates}; give each table "
                "its own `optimizer: {lr: ...}` in the sharding config, or pass keep_learning_rates=True"
            )
    counts: dict[int, dict[str, int]] = {}
    for key, table in tables.items():
        if key in saved and counts_steps(table.state) and not table.has_own_count:
            counts.setdefault(id(table.optimizer), {})[key] = saved[key].get("steps", 0)
    for steps in counts.values():
        if len(set(steps.values())) > 1:
            return (
                f"it has different counts of steps for tables that share one under TorchRec's sharder, {steps}; shard "
                "the model with recplug, or pass weights_only=True"
            )
    return None


def missing_state(tables: Mapping[str, FusedTable], manifest: Mapping[str, Any], knows_frozen: bool) -> str | None:
    """`tables` get no state from the checkpoint. That is right for one that was frozen, as it has never stepped."""
    for key in sorted(key for key, table in tables.items() if table.state):
        if not (knows_frozen and (key in manifest["tables"] or key in manifest["frozen"])):
            return (
                f"it has no optimizer state for {key}. To start that afresh, pass keep_learning_rates=True, or "
                "weights_only=True for all. If a dense optimizer has stepped the table, give it `{sharding: "
                "data_parallel, optimizer: {name: external}}` under `tables` in the sharding config"
            )
    return None


def restore_schedules(
    module: nn.Module, tables: Mapping[str, FusedTable], saved: Mapping[str, Any], keep_rates: bool
) -> None:
    """Gives the tables their saved rates, and the counts of steps behind Adam's bias correction."""
    for group, schedules in () if keep_rates else _saved_schedules(module, saved):
        group.update(next(iter(schedules.values()), {}))
    for key, table in tables.items():
        if key in saved and table.steps != (steps := saved[key].get("steps", 0)):
            table.set_steps(steps)
    for _, optimizer in _optimizers(module, by_tbe=False):
        optimizer.post_load_state_dict()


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
