"""Optimizer state, in a form that does not depend on the plan.

A `FusedTable` has the state of a table's fused optimizer. State for each weight has the table's shape. State for each
row is [rows, column shards], since each column shard keeps its own.

`DenseState` has the rest of the optimizer that the user steps, by parameter name. That is the same on every rank,
except for state that is a DTensor, as under FSDP2, of which each rank writes and reads its own shard.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from recplug.checkpoint.ranks import LocalShards, ShardsByOffset
from recplug.errors import ConfigError
from recplug.utils import compat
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
_RATES = "lr", "initial_lr"
_KERNEL_CHOICES = "foreach", "fused", "capturable"  # they suit a device, so a load keeps the new optimizer's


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


def _fused_optimizers(module: nn.Module, path: str = "", by_tbe: bool = True) -> Iterator[tuple[str, Any]]:
    """The fused optimizer of each TBE, or of each of recplug's collections, and the prefix of its keys in the model."""
    if isinstance(module, FusedOptimizerModule):
        yield from _fused_parts(module.fused_optimizer, path, by_tbe)
        return
    for name, child in module.named_children():
        yield from _fused_optimizers(child, f"{path}{name}.", by_tbe)


def _fused_parts(optimizer: Any, path: str, by_tbe: bool) -> Iterator[tuple[str, Any]]:
    if not isinstance(optimizer, CombinedOptimizer) or (hasattr(optimizer, "parts") and not by_tbe):
        yield path, optimizer
        return
    for name, part in optimizer.optimizers:
        yield from _fused_parts(part, f"{path}{name}." if name else path, by_tbe)


def fused_tables(module: nn.Module) -> Iterator[tuple[str, FusedTable]]:
    """The tables that have a fused optimizer on this rank, each with the key of its weight."""
    for path, optimizer in _fused_optimizers(module):
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        for key, parameter in optimizer.params.items():
            if id(parameter) not in groups:  # a wrapper's own parameter
                continue
            weight = getattr(optimizer, "placed", optimizer.params)[key]
            bounds, state = _column_bounds(weight), optimizer.state.get(parameter, {})
            entries = (
                _fused_entry(path + key, name, each, weight, bounds)
                for name, each in state.items()
                if not name.endswith(f".{STEP_COUNT}")  # which is saved as `steps`
            )
            trained = getattr(optimizer, "has_state", True)
            yield path + key, FusedTable(key, dict(entries), bounds, groups[id(parameter)], optimizer, trained)


def make_room_for_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """A table that was sharded while it was frozen has no optimizer state yet, and a checkpoint may have some."""
    for path, optimizer in _fused_optimizers(module):
        if any(saved.get(path + key, {}).get("state") for key in getattr(optimizer, "table_keys", ())):
            optimizer.allocate_state()


def _saved_schedules(module: nn.Module, saved: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each of the tables' parameter groups, with what was saved of it for each table, also those of other ranks."""
    for path, optimizer in _fused_optimizers(module, by_tbe=False):
        keys = {id(parameter): path + key for key, parameter in optimizer.params.items()}
        for group in optimizer.param_groups:
            own = {keys[id(each)]: each for each in group["params"] if keys.get(id(each)) in saved}
            # A table that was frozen has its saved rate only while it stays so, and no trained one shares its group.
            chosen = [key for key in own if saved[key]["trained"]] or [
                key for key in own if saved[key]["schedule"] and not own[key].requires_grad
            ]
            yield group, {key: saved[key]["schedule"] for key in chosen}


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
            counts.setdefault(id(table.optimizer), {})[key] = saved[key]["steps"]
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
        if key in saved and table.steps != (steps := saved[key]["steps"]):
            table.set_steps(steps)
    for _, optimizer in _fused_optimizers(module, by_tbe=False):
        optimizer.post_load_state_dict()


def hand_over_learning_rates(module: nn.Module) -> None:
    """TorchRec's own fused optimizers pass their rate on to the TBE in `zero_grad`."""
    for _, optimizer in _fused_optimizers(module):
        optimizer.zero_grad()


def _column_bounds(weight: Any) -> list[int]:
    shards = weight.metadata().shards_metadata if isinstance(weight, ShardedTensor) else []
    return sorted({0, shape_of(weight)[1], *(shard.shard_offsets[1] for shard in shards)})


def _fused_entry(key: str, name: str, state: Any, weight: Any, bounds: list[int]) -> tuple[str, LocalShards]:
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


class _OptimizerPart(NamedTuple):
    """A dense optimizer with its wrappers, or the wrappers of a combined or fused one, which have no groups."""

    kind: str
    layers: list[Optimizer]  # the outermost first. They share one `state`
    groups: Sequence[dict[str, Any]]
    names: dict[torch.Tensor, str]  # of the parameters whose state is this part's

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        return {self.names[each]: state for each, state in self.layers[0].state.items() if each in self.names}

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: parameter for parameter, name in self.names.items()}

    @property
    def warmups(self) -> list[WarmupOptimizer]:
        return [layer for layer in self.layers if isinstance(layer, WarmupOptimizer)]


class DenseState:
    def __init__(self, model: nn.Module, optimizer: Optimizer, sharded: Container[str]) -> None:
        """`sharded` has the names of the tables that differ between ranks."""
        self._parts = list(_dense_parts(optimizer, {parameter: name for name, parameter in model.named_parameters()}))
        self._incoming: dict[str, torch.Tensor] = {}
        for part in self._parts:
            if any(each not in part.names for group in part.groups for each in group["params"]):
                raise ConfigError("the optimizer has a parameter that is not the model's; build it after sharding")
            stepped = (each for group in part.groups for each in group["params"] if not compat.is_fused(each))
            if name := next((part.names[each] for each in stepped if part.names[each] in sharded), None):
                raise ConfigError(
                    f"the dense optimizer steps the sharded table {name}, whose state a checkpoint cannot hold; "
                    "give the table the fused kernel, or leave the optimizer out"
                )
            if part.groups and any(each not in part.names for each in part.layers[0].state):
                raise ConfigError(f"{part.kind} has state that is no parameter's, which a checkpoint cannot hold")
            parameters = part.parameters
            for name, key, value in _dtensors(part):
                if value.shape != parameters[name].shape:
                    raise ConfigError(
                        f"{part.kind}'s {key} of {name} is a DTensor of another shape than its parameter, which a "
                        "checkpoint cannot shard anew; leave the optimizer out"
                    )

    def outline(self) -> list[Any]:
        """What has to be the same for saved state to fit."""
        return [
            [part.kind, [sorted(part.names[each] for each in group["params"]) for group in part.groups]]
            for part in self._parts
        ]

    def fits(self, saved_outline: list[Any]) -> bool:
        """A warm-up around a combined optimizer, which is a part with no groups, may be on one side only."""
        return [part for part in saved_outline if part[1]] == [part for part in self.outline() if part[1]]

    def parameters(self) -> list[dict[str, torch.Tensor]]:
        """For each part of the outline, its parameters by name, including those that its wrappers own."""
        return [part.parameters for part in self._parts]

    def tensors(self) -> dict[str, LocalShards]:
        """The DTensor state, which `save` leaves out because each rank writes its own shard."""
        return _shards(
            {
                _dense_entry(index, name, key): value
                for index, part in enumerate(self._parts)
                for name, key, value in _dtensors(part)
            }
        )

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                "state": {
                    name: {key: each for key, each in state.items() if not isinstance(each, DTensor)}
                    for name, state in part.state.items()
                },
                "sharded": [(name, key, value.dtype) for name, key, value in _dtensors(part)],
                "groups": [{key: each for key, each in group.items() if key != "params"} for group in part.groups],
                "base_rates": [compat.base_rate(warmup) for warmup in part.warmups],
            }
            for part in self._parts
        ]

    def make_room(self, saved: list[Mapping[str, Any]]) -> dict[str, LocalShards]:
        """New tensors, laid out like their parameters, for the state that was saved in shards. `load` takes them."""
        for index, part, content in self._paired(saved):
            parameters = part.parameters
            for name, key, dtype in content["sharded"]:
                self._incoming[_dense_entry(index, name, key)] = torch.empty_like(parameters[name], dtype=dtype)
        return _shards(self._incoming)

    def warmup_misfit(self, saved: list[Mapping[str, Any]]) -> str | None:
        """A warm-up on one side only would stop at its saved rate, or start again and replace the saved rates."""
        pairs = [(len(content["base_rates"]), len(part.warmups)) for _, part, content in self._paired(saved)]
        if len(saved) > len(self._parts) or any(before > now for before, now in pairs):
            problem = "its optimizer has a WarmupOptimizer where this one has none"
        elif any(now and not before for before, now in pairs):
            problem = "this optimizer has a WarmupOptimizer where the saved one has none"
        else:
            return None
        return f"{problem}; build the same nesting, or pass keep_learning_rates=True to go on with this one's rates"

    def load(self, saved: list[Mapping[str, Any]], keep_rates: bool = False) -> None:
        """With `keep_rates`, a warm-up goes on from its saved step, towards this optimizer's base rate."""
        kept = _KERNEL_CHOICES + (_RATES if keep_rates else ())
        for index, part, content in self._paired(saved):
            for group, settings in zip(part.groups, content["groups"], strict=True):
                group.update({key: each for key, each in settings.items() if key not in kept})
            groups, state = {each: group for group in part.groups for each in group["params"]}, part.layers[0].state
            for parameter, name in part.names.items():
                state.pop(parameter, None)
                if name in content["state"]:
                    state[parameter] = _placed(content["state"][name], parameter, groups.get(parameter, {}))
            parameters = part.parameters
            for name, key, _ in content["sharded"]:
                state[parameters[name]][key] = self._incoming.pop(_dense_entry(index, name, key))
            _resume_schedule(part, content, keep_rates)

    def _paired(self, saved: list[Mapping[str, Any]]) -> Iterator[tuple[int, _OptimizerPart, Mapping[str, Any]]]:
        """Each part with its saved content, which may be empty, and the index that this had."""
        with_groups = ((index, content) for index, content in enumerate(saved) if content["groups"])
        without = ((index, content) for index, content in enumerate(saved) if not content["groups"])
        empty: Mapping[str, Any] = {"state": {}, "sharded": [], "groups": [], "base_rates": []}
        for part in self._parts:
            index, content = next(with_groups if part.groups else without, (-1, empty))
            yield index, part, content


def _resume_schedule(part: _OptimizerPart, saved: Mapping[str, Any], keep_rates: bool) -> None:
    for warmup, rate in zip(part.warmups, () if keep_rates else saved["base_rates"], strict=False):
        if rate is not None:
            compat.set_base_rate(warmup, rate)
    for warmup in part.warmups:
        compat.find_warmup_stage(warmup)
    if isinstance(part.layers[0], KeyedOptimizer):
        part.layers[0].post_load_state_dict()  # a warm-up sets the rates of all that it wraps


def _dense_parts(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> Iterator[_OptimizerPart]:
    """Inner ones first, so that an outer warm-up has the last word on the rates, as in a step."""
    layers = [optimizer]
    while isinstance(layers[-1], KeyedOptimizerWrapper | OptimizerWrapper):
        layers.append(compat.wrapped_optimizer(layers[-1]))
    # A wrapper may keep state under a parameter of its own, as TorchRec's warm-up does.
    core, keyed = layers[-1], optimizer.params if isinstance(optimizer, KeyedOptimizer) else {}
    stepped = {each for group in optimizer.param_groups for each in group["params"]}
    if not isinstance(core, CombinedOptimizer | FusedOptimizer):
        own = {each: name for name, each in keyed.items()} | {each: names[each] for each in stepped if each in names}
        yield _OptimizerPart(type(core).__name__, layers, list(optimizer.param_groups), own)
        return
    if isinstance(core, CombinedOptimizer):
        stepped |= set(core.params.values())
        for _, inner in core.optimizers:
            yield from _dense_parts(inner, names)
    if own := {each: name for name, each in keyed.items() if each not in stepped}:
        stateful = next((layer for layer in layers if isinstance(layer, WarmupOptimizer)), optimizer)
        yield _OptimizerPart(type(stateful).__name__, layers, [], own)


def _dtensors(part: _OptimizerPart) -> Iterator[tuple[str, str, DTensor]]:
    for name, state in part.state.items():
        yield from ((name, key, each) for key, each in state.items() if isinstance(each, DTensor))


def _dense_entry(part: int, name: str, key: str) -> str:
    return f"dense/{part}/{name}/{key}"


def _shards(tensors: Mapping[str, torch.Tensor]) -> dict[str, LocalShards]:
    return {entry: LocalShards.of(entry, tensor) for entry, tensor in tensors.items()}


def _placed(value: Any, parameter: torch.Tensor, group: Mapping[str, Any], key: str = "") -> Any:
    """Whole saved state, on its parameter's device and in its shards. torch's plain kernels count steps on the host."""
    if isinstance(value, dict):
        return {name: _placed(each, parameter, group, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_placed(each, parameter, group) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value.cpu()
    if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value.to(parameter.device)
    placed = torch.empty_like(parameter, dtype=value.dtype)
    for offsets, shard in LocalShards.of(key, placed).local.items():
        shard.copy_(value[tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))])
    return placed


def to_own_device(storage: Any, location: str) -> Any:
    """For `torch.load`: what was on rank 0's GPU goes to this rank's."""
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
