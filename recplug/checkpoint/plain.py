"""Presents a folder of plain `torch.distributed.checkpoint` as one of recplug's own: a manifest, tensors and state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.keyed import KeyedOptimizer

from recplug.checkpoint.column_order import PooledCollection, SavedOrders
from recplug.checkpoint.contents import ModelState, table_name
from recplug.checkpoint.fused import PER_ROW
from recplug.checkpoint.local_shards import LocalShards, ShardsByOffset
from recplug.checkpoint.plain_folder import PlainFolder, listed, nested
from recplug.checkpoint.plain_optimizers import Parameters, SavedOptimizers
from recplug.checkpoint.stock_order import SavedPlacement
from recplug.errors import InputError
from recplug.utils.compat import STEP_COUNT

_MOMENTS = {"exp_avg", "exp_avg_sq"}
# A state dict does not say which optimizer made it. These always keep at least this state for a parameter.
_STATE_BY_KIND = {
    "SGD": set(),
    "RMSprop": {"square_avg"},
    "Adagrad": {"sum"},
    "RowWiseAdagrad": {"sum"},
    **dict.fromkeys(("Adam", "AdamW", "SparseAdam", "RAdam", "NAdam"), _MOMENTS),
}
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "exp_avg_sq"}


class PlainCheckpoint:
    """Every rank works out the same, from the folder's metadata and the whole model's description."""

    def __init__(self, saved: PlainFolder, module: nn.Module, optimizer: Optimizer | None, keep_rates: bool) -> None:
        self.reader = saved
        self._saved, self._weights = saved, saved.find_model(module.state_dict(keep_vars=True))
        self._optimizer, self._keep_rates = optimizer, keep_rates
        self._shapes = {key: saved.shape(name) or [] for key, name in self._weights.items()}
        rest = saved.keys.keys() - self._weights.values()
        self._optimizers = SavedOptimizers(saved, sorted(rest), self._shapes)
        self._extra = sorted(rest - self._optimizers.names)
        self._names = {f"model/{key}": name for key, name in self._weights.items()}  # by recplug's for the same tensor
        self.manifest: dict[str, Any] = {"weights": self._shapes, "tables": {}, "frozen": [], "dense": None}
        self.notes: list[str] = []  # on state that only the folder or only the model has
        self.lost_rates: list[str] = []

    def tables_with_state(self) -> dict[str, Any]:
        """As far as that is known before `match_optimizers`, in the manifest's form."""
        return {key: {"state": list(state)} for key, state in self._optimizers.fused.items()}

    def saved_orders(self, collection: PooledCollection) -> SavedOrders:
        """The shards tell neither who sharded a collection, nor a data-parallel table from a table-wise one."""
        optimizers = {key: table | {"lr": None} for key, table in self.tables_with_state().items()}
        placement = SavedPlacement(self._saved, self._weights, optimizers, replicas_on_rank_0=False)
        return SavedOrders(placement.orders_of(collection, maybe_unsharded=True), is_open=True)

    def match_optimizers(self, contents: ModelState, tables: Mapping[str, Any]) -> None:
        """Completes the manifest. `tables` describes the model's fused optimizers on all ranks."""
        found, optimizer = self._optimizers, self._optimizer
        found.match(self._parameters(contents, optimizer))
        if found.problems and optimizer is not None:
            raise self._misfit(f"{found.problems[0]}; load it without the optimizer")
        self.notes += [*found.problems, *found.notes]
        self.lost_rates += [*found.lost_rates, *(found.lost_warmups if optimizer else ())]
        self.manifest["tables"] = {key: self._table(key, own) for key, own in tables.items() if key in self._shapes}
        self.manifest["dense"] = contents.dense and contents.dense.outline()
        if left := found.fused.keys() - tables.keys():
            self.notes.append(f"it has a fused optimizer's state for {listed(left)}, and this model has no such one")
        stepped = {name for _, groups in self.manifest["dense"] or () for group in groups for name in group}
        if optimizer and (left := found.dense.keys() - tables.keys() - stepped - _own_parameters(optimizer).keys()):
            self.notes.append(f"it has optimizer state for {listed(left)}, which this optimizer does not step")

    def read_state(self, contents: ModelState) -> dict[str, Any]:
        """What recplug's own checkpoints have in their state file."""
        extra = {self._saved.keys[name]: value for name, value in self._saved.read(self._extra).items()}
        return {"dense": contents.dense and self._dense(contents, self._optimizer), "extra": nested(extra)}

    def as_saved(self, tensors: Mapping[str, LocalShards]) -> dict[str, LocalShards]:
        """Views of the same shards, under the folder's names and in its shapes."""
        views = {}
        for own_name, shards in tensors.items():
            name = self._names[own_name]
            shape = self._saved.shape(name) or []
            if own_name.endswith(PER_ROW) and len(shape) == 1:
                shards = _end_to_end(shards, shape[0] // shards.shape[1])
            views[name] = shards
        return views

    def _misfit(self, problem: str) -> InputError:
        return InputError(f"checkpoint {self._saved.folder} does not fit this model: {problem}")

    def _parameters(self, contents: ModelState, optimizer: Optimizer | None) -> Parameters:
        names = {parameter: name for name, parameter in contents.module.named_parameters()}
        tables = [key for key in self._weights if table_name(key)]
        dense = {name: parameter for parameter, name in names.items() if name not in tables}
        if optimizer is None:
            stepped = [[[name for name, parameter in dense.items() if parameter.requires_grad]], [list(dense)]]
        else:
            own = (
                [names[each] for each in group.get("params", ()) if each in names] for group in optimizer.param_groups
            )
            groups = [group for group in own if group]
            without_tables = [kept for group in groups if (kept := [name for name in group if name in dense])]
            stepped = [groups, without_tables, *([group] for group in without_tables)]
        unsharded = [key for key in tables if not self._saved.is_sharded(self._weights[key])]
        return Parameters(self._shapes, list(names.values()), [*stepped, []], unsharded, _own_parameters(optimizer))

    def _table(self, key: str, own: Mapping[str, Any]) -> dict[str, Any]:
        """A table's entry in the manifest. Without a saved rate, it has the model's."""
        found, (rows, dim) = self._optimizers, self._shapes[key]
        columns, steps = self._saved.column_bounds(self._weights[key]), 0
        state: dict[str, str] = {}
        if key in found.fused:
            for kind, name in found.fused[key].items():
                if kind == STEP_COUNT:
                    steps = int(self._saved.read([name])[name].max())  # each shard has one
                elif self._saved.shape(name) in ([rows, dim], [rows * (len(columns) - 1)]):
                    state[f"fused/{key}/{kind}{PER_ROW * (self._saved.shape(name) != [rows, dim])}"] = name
                else:
                    raise self._misfit(f"{name} is neither for each weight nor for each row; pass weights_only=True")
        elif key in found.dense:
            entries = {str(inner[0]): name for inner, name in found.dense[key].items()}
            counter = entries.pop("step", None)
            state = self._as_fused(key, entries, own["state"])
            if not state and own["trained"]:
                raise self._misfit(
                    f"its dense optimizer has {sorted(entries)} for {key}, which is not the state of this table's "
                    "optimizer. To go on as before, give the table `{sharding: data_parallel, optimizer: {name: "
                    "external}}` under `tables` in the sharding config; or pass weights_only=True"
                )
            steps = int(self._saved.read([counter])[counter]) if counter and len(state) > 1 else 0
            per_row = [self._saved.shape(name) for each, name in state.items() if each.endswith(PER_ROW)]
            # State for each weight is that of as many column shards, whose mean is a row-wise optimizer's.
            columns = list(range(dim + 1)) if [rows, dim] in per_row else [0, dim]
        if not state and (own["state"] or key in found.dense):
            return {"state": [], "lr": 0, "trained": False}  # as for a table that was frozen
        self._names |= state
        rate = float(found.settings.get(key, {}).get("lr", own["lr"]))
        return {"state": sorted(state), "columns": columns, "lr": rate, "steps": steps, "trained": own["trained"]}

    def _as_fused(self, key: str, entries: Mapping[str, str], wanted: list[str]) -> dict[str, str]:
        """A dense optimizer's state for a table under the names that are `wanted`, or nothing if it is another kind."""
        by_kind = {name.rpartition("/")[2].removesuffix(PER_ROW): name for name in wanted}
        if set(entries) not in ({"sum"}, _MOMENTS) or {_FUSED_NAMES[kind] for kind in entries} != by_kind.keys():
            return {}
        state, shape = {by_kind[_FUSED_NAMES[kind]]: name for kind, name in entries.items()}, self._shapes[key]
        for own_name, name in state.items():
            if self._saved.shape(name) not in [shape, *[shape[:1], [shape[0], 1]] * own_name.endswith(PER_ROW)]:
                return {}
        return state

    def _dense(self, contents: ModelState, optimizer: Optimizer | None) -> list[dict[str, Any]]:
        """The dense optimizer's present state, with all that the folder has in its place."""
        assert contents.dense
        found, parts, missing = self._optimizers, contents.dense.save(), []
        wrapper_keys = {id(each): key for key, each in _own_parameters(optimizer).items()}
        for part, (kind, groups), own in zip(parts, contents.dense.outline(), contents.dense.parameters(), strict=True):
            for name, _, _ in part.pop("sharded"):  # all is read whole, and then cut like its parameter
                part["state"].pop(name, None)
            for name, key in ((name, wrapper_keys[id(each)]) for name, each in own.items() if id(each) in wrapper_keys):
                if key in found.dense:
                    part["state"][name] = self._dense_state(key, "", part["state"].get(name))
                else:
                    self.lost_rates.append(f"it has no state for this optimizer's {key}, which would start again")
            for settings, group in zip(part["groups"], groups, strict=True):
                names = [name for name in group if name not in self.manifest["tables"]]
                for name in names:
                    if name in found.dense:
                        part["state"][name] = self._dense_state(name, kind, part["state"].get(name))
                    elif _STATE_BY_KIND.get(kind, True) or settings.get("momentum"):
                        missing.append(name)
                saved = [found.settings[name] for name in names if name in found.settings]
                if any(each != saved[0] for each in saved):
                    if not self._keep_rates:
                        raise self._misfit(
                            f"{listed(names)} had different settings, and are one group of this optimizer; give it "
                            "the saved groups, or pass keep_learning_rates=True to go on with its own settings"
                        )
                elif saved and not set(names) <= set(missing):
                    settings.update(saved[0])
        if missing:
            self.notes.append(f"it has no optimizer state for {listed(missing)}")
        return parts

    def _dense_state(self, name: str, kind: str, present: Mapping[str, Any] | None) -> dict[str, Any]:
        entries = self._optimizers.dense[name]
        values = self._saved.read(entries.values())
        state = nested({inner: values[entry] for inner, entry in entries.items()})
        needed = set(present) if present else _STATE_BY_KIND.get(kind, set())
        shapes = [
            (each.shape, state[key].shape)
            for key, each in (present or {}).items()
            if _are_tensors(each, state.get(key))
        ]
        if (
            not needed <= state.keys()
            or (kind == "SGD" and state.keys() - {"momentum_buffer"})
            or any(own[1:] != saved[1:] for own, saved in shapes)
        ):
            raise self._misfit(
                f"its optimizer state for {name}, {sorted(state)}, is not that of this {kind}; load it without the "
                "optimizer"
            )
        return state


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, torch.Tensor) for value in values)


def _own_parameters(optimizer: Optimizer | None) -> dict[str, Any]:
    """Those under which a wrapper keeps its state, as TorchRec's warm-up does."""
    if not isinstance(optimizer, KeyedOptimizer):
        return {}
    stepped = {id(each) for group in optimizer.param_groups for each in group.get("params", ())}
    return {key: each for key, each in optimizer.params.items() if id(each) not in stepped}


def _end_to_end(shards: LocalShards, rows: int) -> LocalShards:
    """Stock's state for each row is flat: the `rows` of the first column shard, then those of the next."""
    local: ShardsByOffset = {
        ((block + index) * rows + row,): column[: rows - row]
        for (row, block), shard in shards.local.items()
        for index, column in enumerate(shard.unbind(1))
        if row < rows
    }
    return LocalShards((rows * shards.shape[1],), shards.dtype, local)
