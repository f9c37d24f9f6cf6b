"""Presents a folder of plain `torch.distributed.checkpoint` as one of recplug's own: a manifest, tensors and state.

`PlainFolder` finds the model's state dict among the entries, and `_SavedOptimizers` the optimizers' state dicts and the
parameter to which each of their entries belongs. `PlainCheckpoint` gives both to a load.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.keyed import KeyedOptimizer

from recplug.checkpoint.column_order import PooledCollection, SavedOrders, SavedPlacement
from recplug.checkpoint.contents import ModelState, table_name
from recplug.checkpoint.optimizers import PER_ROW
from recplug.checkpoint.ranks import LocalShards, ShardsByOffset
from recplug.checkpoint.reader import DataReader
from recplug.checkpoint.store import Location
from recplug.errors import InputError
from recplug.utils.compat import STEP_COUNT

_NestedKey = tuple[str | int, ...]  # the keys and list indices that lead to an entry in the dict that was saved
_StateNames = dict[_NestedKey, str]  # the entries of one parameter's state, by their keys in it

_WARMUP = ("warmup",)  # the one entry of a WarmupOptimizer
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

    def __init__(self, saved: "PlainFolder", module: nn.Module, optimizer: Optimizer | None, keep_rates: bool) -> None:
        self.reader = saved
        self._saved, self._weights = saved, saved.find_model(module.state_dict(keep_vars=True))
        self._optimizer, self._keep_rates = optimizer, keep_rates
        self._shapes = {key: saved.shape(name) or [] for key, name in self._weights.items()}
        rest = saved.keys.keys() - self._weights.values()
        self._optimizers = _SavedOptimizers(saved, sorted(rest), self._shapes)
        self._extra = sorted(rest - self._optimizers.names)
        self._names = {f"model/{key}": name for key, name in self._weights.items()}  # by recplug's for the same tensor
        self.manifest: dict[str, Any] = {
            "weights": self._shapes,
            "tables": {},
            "frozen": [],
            "waiting": {},
            "dense": None,
        }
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
            self.notes.append(f"it has a fused optimizer's state for {_listed(left)}, and this model has no such one")
        stepped = {name for _, groups in self.manifest["dense"] or () for group in groups for name in group}
        if optimizer and (left := found.dense.keys() - tables.keys() - stepped - _own_parameters(optimizer).keys()):
            self.notes.append(f"it has optimizer state for {_listed(left)}, which this optimizer does not step")

    def read_state(self, contents: ModelState) -> dict[str, Any]:
        """What recplug's own checkpoints have in their state file."""
        extra = {self._saved.keys[name]: value for name, value in self._saved.read(self._extra).items()}
        return {"dense": contents.dense and self._dense(contents, self._optimizer), "extra": _nested(extra)}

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

    def _parameters(self, contents: ModelState, optimizer: Optimizer | None) -> "_Parameters":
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
        return _Parameters(self._shapes, list(names.values()), [*stepped, []], unsharded, _own_parameters(optimizer))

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
            return {"state": [], "schedule": {}, "steps": 0, "trained": False}  # as for a table that was frozen
        self._names |= state
        rate = float(found.settings.get(key, {}).get("lr", own["lr"]))
        entry = {"state": sorted(state), "columns": columns, "steps": steps, "trained": own["trained"]}
        return entry | {"schedule": {"lr": rate} if own["trained"] else {}}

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
            for name, _, _ in part["sharded"]:  # all is read whole, and then cut like its parameter
                part["state"].pop(name, None)
            part["sharded"] = []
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
                            f"{_listed(names)} had different settings, and are one group of this optimizer; give it "
                            "the saved groups, or pass keep_learning_rates=True to go on with its own settings"
                        )
                elif saved and not set(names) <= set(missing):
                    settings.update(saved[0])
        if missing:  # which is right for a parameter that never had a gradient, if its optimizer was saved at all
            problem = f"it has no optimizer state for {_listed(missing)}"
            self.notes.append(problem)
            if {*found.dense, *found.settings} <= self.manifest["tables"].keys():
                self.lost_rates.append(f"{problem}, which would start afresh")
        return parts

    def _dense_state(self, name: str, kind: str, present: Mapping[str, Any] | None) -> dict[str, Any]:
        entries = self._optimizers.dense[name]
        values = self._saved.read(entries.values())
        state = _nested({inner: values[entry] for inner, entry in entries.items()})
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


class PlainFolder(DataReader):
    """An entry's name is its nested key, joined with dots."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self.writers = {name: chunk.place.writer for name, entry in self.entries.items() for chunk in entry.chunks}

    def shape(self, name: str) -> list[int] | None:
        """None if the entry is no tensor."""
        return self.entries[name].shape

    def is_sharded(self, name: str) -> bool:
        return len(self.entries[name].chunks) > 1

    def column_bounds(self, name: str) -> list[int]:
        shape, _, chunks = self.entries[name]
        return sorted({0, *(shape or [])[1:], *(chunk.offsets[1] for chunk in chunks)})

    def find_model(self, own_keys: Collection[str]) -> dict[str, str]:
        """The names of the state dict that has most of `own_keys`, by key."""
        found = Counter(name.removesuffix(key) for name in self.keys for key in _suffixes(name) if key in own_keys)
        if not found:
            raise InputError(
                f"checkpoint {self.folder} does not fit this model: it has none of its keys, such as "
                f"{_listed(own_keys)}, but {_listed(self.keys)}"
            )
        best = [prefix for prefix, count in found.items() if count == max(found.values())]
        chosen = best if len(best) == 1 else [prefix for prefix in best if prefix.split(".")[-2:] == ["model", ""]]
        if len(chosen) != 1:
            raise InputError(
                f"checkpoint {self.folder} has this model's keys under each of {sorted(best)}; save it with only one "
                "of them, or with the one to load under 'model'"
            )
        prefix = chosen[0]
        holder = next(self.keys[prefix + key][:-1] for key in own_keys if prefix + key in self.keys)
        inside = {name.removeprefix(prefix): name for name in self.keys if name.startswith(prefix)}
        # A state dict may share its dict with a step or an optimizer. A tensor with a dotted key there is a module's.
        return {
            key: name
            for key, name in inside.items()
            if self.shape(name) is not None
            and (key in own_keys or (self.keys[name][:-1] == holder and "." in str(self.keys[name][-1])))
        }


def _suffixes(name: str) -> list[str]:
    """The longest first: `a.b.c` gives `a.b.c`, `b.c` and `c`."""
    parts = name.split(".")
    return [".".join(parts[index:]) for index in range(len(parts))]


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:8]) + f" and {len(ordered) - 8} more" * (len(ordered) > 8)


def _nested(values: Mapping[_NestedKey, Any]) -> Any:
    """Undoes the flattening of a save, which leaves every dict's keys as strings and drops empty dicts."""
    if () in values:
        return values[()]
    children: dict[Any, dict[_NestedKey, Any]] = {}
    for key, value in values.items():
        children.setdefault(key[0], {})[key[1:]] = value
    built = {key: _nested(child) for key, child in children.items()}
    if built and all(isinstance(key, int) for key in built):
        return [built.get(index, {}) for index in range(max(built) + 1)]
    return built


class _Parameters(NamedTuple):
    """What the loading model tells of the one that was saved."""

    shapes: Mapping[str, list[int]]  # of the saved weights
    order: Sequence[str]  # the model's parameters
    stepped: Sequence[Sequence[Sequence[str]]]  # the ways in which a dense optimizer may have had them, by group
    unsharded_tables: Collection[str]  # those that were saved in one piece
    others: Collection[str]  # the optimizer's own parameters, such as a warm-up's


@dataclass
class _StateDict:
    """Parameters are as the optimizer called them: by a name or a number."""

    state: dict[str, _StateNames] = field(default_factory=dict)
    groups: dict[str | int, dict[str, str]] = field(default_factory=dict)  # each group's entries, by setting


class _SavedOptimizers:
    """All of a folder's optimizer state, by the model's names for the parameters."""

    def __init__(self, folder: PlainFolder, names: Collection[str], shapes: Mapping[str, list[int]]) -> None:
        """`names` are the entries to look among, and `shapes` the model's."""
        self._folder = folder
        self._dicts = dict(_state_dicts(folder, names, shapes))
        self.names: set[str] = set()
        for each in self._dicts.values():
            self.names.update(name for entries in each.state.values() for name in entries.values())
            self.names.update(name for group in each.groups.values() for name in group.values())
        self.fused: dict[str, dict[str, str]] = {}  # a table's entries, by the names that TorchRec gives its state
        self.dense: dict[str, _StateNames] = {}
        self.settings: dict[str, dict[str, Any]] = {}  # those of a parameter's group, where they were saved
        self.problems: list[str] = []  # with an optimizer whose parameters are not known
        self.lost_rates: list[str] = []  # why saved rates cannot be loaded
        self.lost_warmups: list[str] = []
        self.notes: list[str] = []
        for each in self._dicts.values():
            for saved, entries in each.state.items():
                key = _own_name(saved, shapes)
                if key and all(str(inner[0]).startswith(f"{table_name(key)}.") for inner in entries):
                    self.fused[key] = {str(inner[0]).rpartition(".")[2]: name for inner, name in entries.items()}

    def match(self, parameters: _Parameters) -> None:
        """Fills `dense` and `settings`."""
        known = {*parameters.shapes, *parameters.others}
        values = self._folder.read(
            name for each in self._dicts.values() for group in each.groups.values() for name in group.values()
        )
        has_fused_groups = False
        for label, each in self._dicts.items():
            groups = [
                {setting: values[name] for setting, name in group.items()}
                | ({"params": [index]} if isinstance(index, str) else {})
                for index, group in sorted(each.groups.items())
            ]
            members = [[str(saved) for saved in group.get("params", ())] for group in groups]
            every = {*each.state, *(saved for group in members for saved in group)}
            if every and all(saved.isdigit() for saved in every):
                own = self._numbered(each, groups, parameters, known)
                if own is None:
                    self.problems.append(
                        f"its optimizer {label!r} numbers its {len(every)} parameters, and they are not those of this "
                        "model's dense optimizer, in order, with or without the data-parallel tables"
                    )
                    continue
            else:
                own = {saved: key for saved in every if (key := _own_name(saved, known))}
            for saved, entries in each.state.items():
                if saved not in own and _WARMUP in entries:
                    self.lost_warmups.append(f"its optimizer {label!r} has a WarmupOptimizer, and this one has none")
                elif saved not in own:
                    self.notes.append(f"its optimizer {label!r} has state for {saved}, which this model does not have")
                elif own[saved] in self.fused:
                    continue  # a dense optimizer that was given it has never stepped it
                elif table_name(own[saved]) and not self._is_whole(entries, parameters.shapes[own[saved]]):
                    self.notes.append(f"its optimizer {label!r} has state for only one rank's shard of {own[saved]}")
                elif own[saved] in self.dense:
                    self.problems.append(f"more than one of its optimizers has state for {own[saved]}")
                else:
                    self.dense[own[saved]] = entries
            if self._groups_are_mixed(each, groups):
                self.lost_rates.append(f"the ranks have saved their own param_groups of {label!r} over each other's")
                continue
            has_fused_groups |= any(map(_is_fused, groups))
            for group, saved_names in zip(groups, members, strict=True):
                settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
                keys = {own[saved] for saved in saved_names if saved in own}
                tables = set(filter(table_name, keys))
                if not _is_fused(group) and any(
                    k in self.fused or k not in parameters.unsharded_tables for k in tables
                ):
                    keys -= tables - self.dense.keys()  # it was given all parameters, even those that it never steps
                self.settings |= dict.fromkeys(keys, settings)
        if has_fused_groups and (left := self.fused.keys() - self.settings.keys()):
            self.lost_rates.append(f"it has the param_groups of only one rank, which lack {min(left)}")

    def _is_whole(self, entries: _StateNames, whole: list[int]) -> bool:
        """Whether this is state for each weight, row or column of a parameter with that shape, or a scalar."""
        shapes = filter(None, map(self._folder.shape, entries.values()))
        return all(shape in (whole, whole[:1], [*whole[:1], 1], [1, *whole[1:]]) for shape in shapes)

    def _groups_are_mixed(self, saved: _StateDict, groups: Sequence[Mapping[str, Any]]) -> bool:
        """Under TorchRec's sharders a rank has a group for each of its TBEs, and each entry is any one rank's."""
        writers = ({self._folder.writers[name] for name in group.values()} for group in saved.groups.values())
        return any(map(_is_fused, groups)) and len(groups) > 1 and any(len(each) > 1 for each in writers)

    def _numbered(
        self, saved: _StateDict, groups: Sequence[Mapping[str, Any]], parameters: _Parameters, known: Collection[str]
    ) -> dict[str, str] | None:
        """The first order of parameters that has the saved groups' sizes and the saved state's shapes."""
        numbers = [str(number) for group in groups for number in group.get("params", ())]
        if not set(saved.state) <= set(numbers):
            return None

        def fits(number: str, key: str) -> bool:
            sharded = table_name(key) and key not in parameters.unsharded_tables
            entries = saved.state.get(number, {})
            return bool(sharded) or key in self.fused or self._is_whole(entries, parameters.shapes.get(key, []))

        if all("param_names" in group for group in groups):
            orders = [[_own_name(name, known) or "" for group in groups for name in group["param_names"]]]
        else:
            unfused = [key for key in parameters.unsharded_tables if key not in self.fused]
            with_state = [key for key in unfused if any(fits(number, key) for number in saved.state)]
            every = [key for key in parameters.order if table_name(key)]
            sizes = [len(group.get("params", ())) for group in groups]
            orders = list(_orders(parameters, sizes, [[], unfused, with_state, every]))
        for order in orders:
            if len(order) == len(numbers) and all(order) and all(map(fits, numbers, order)):
                return dict(zip(numbers, order, strict=True))
        return None


def _is_fused(group: Mapping[str, Any]) -> bool:
    """TorchRec's fused optimizers have no setting but the rate."""
    return group.keys() <= {"params", "lr", "initial_lr"}


def _orders(
    parameters: _Parameters, sizes: Sequence[int], table_sets: Sequence[Collection[str]]
) -> Iterator[list[str]]:
    """Stock's dense optimizer has tables that recplug's has not: in a group of their own, or among another's."""
    for stepped in parameters.stepped:
        for tables in table_sets:
            added = [key for key in parameters.order if key in tables and not any(key in group for group in stepped)]
            layouts = [list(stepped)]
            for index in range(len(stepped) + 1 if added else 0):
                merged = {*added, *(stepped[index] if index < len(stepped) else ())}
                layouts.append([*stepped[:index], added, *stepped[index:]])
                layouts.append([*stepped[:index], [k for k in parameters.order if k in merged], *stepped[index + 1 :]])
            for layout in layouts:
                if [len(group) for group in layout] == list(sizes):
                    yield [key for group in layout for key in group]


def _own_name(saved: str, known: Collection[str]) -> str | None:
    """A wrapper or a CombinedOptimizer puts a prefix before a name, and a submodule's optimizer leaves one out."""
    if found := next((name for name in _suffixes(saved) if name in known), None):
        return found
    longer = [name for name in known if name.endswith(f".{saved}")]
    return longer[0] if len(longer) == 1 and not saved.isdigit() else None


def _state_dicts(
    folder: PlainFolder, names: Collection[str], known: Collection[str]
) -> Iterator[tuple[str, _StateDict]]:
    found: dict[_NestedKey, _StateDict] = {}
    for name in names:
        key = folder.keys[name]
        kind, _, rest = str(key[-1]).partition(".")
        if kind in ("state", "param_groups") and "." in rest:  # under `flatten_optimizer_state_dict`
            key = (*key[:-1], kind, *rest.rsplit(".", 1))
        for index in reversed(range(len(key) - 2)):
            if key[index] == "state":
                state = found.setdefault(key[:index], _StateDict()).state
                state.setdefault(str(key[index + 1]), {})[key[index + 2 :]] = name
                break
            if key[index] == "param_groups" and index == len(key) - 3:
                groups = found.setdefault(key[:index], _StateDict()).groups
                groups.setdefault(key[index + 1], {})[str(key[-1])] = name
                break
    for key, each in found.items():
        is_known = any(_own_name(saved, known) or _WARMUP in entries for saved, entries in each.state.items())
        if each.groups or is_known:  # not just any dict called "state"
            yield ".".join(map(str, key)), each
