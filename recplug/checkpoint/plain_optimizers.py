"""Finds the optimizers' state dicts in a plain folder, and the parameter to which each of their entries belongs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recplug.checkpoint.contents import table_name
from recplug.checkpoint.plain_folder import NestedKey, PlainFolder, suffixes

StateNames = dict[NestedKey, str]  # the entries of one parameter's state, by their keys in it
_WARMUP = ("warmup",)  # the one entry of a WarmupOptimizer


class Parameters(NamedTuple):
    """What the loading model tells of the one that was saved."""

    shapes: Mapping[str, list[int]]  # of the saved weights
    order: Sequence[str]  # the model's parameters
    stepped: Sequence[Sequence[Sequence[str]]]  # the ways in which a dense optimizer may have had them, by group
    unsharded_tables: Collection[str]  # those that were saved in one piece
    others: Collection[str]  # the optimizer's own parameters, such as a warm-up's


@dataclass
class _StateDict:
    """Parameters are as the optimizer called them: by a name or a number."""

    state: dict[str, StateNames] = field(default_factory=dict)
    groups: dict[str | int, dict[str, str]] = field(default_factory=dict)  # each group's entries, by setting


class SavedOptimizers:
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
        self.dense: dict[str, StateNames] = {}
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

    def match(self, parameters: Parameters) -> None:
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

    def _is_whole(self, entries: StateNames, whole: list[int]) -> bool:
        """Whether this is state for each weight, row or column of a parameter with that shape, or a scalar."""
        shapes = filter(None, map(self._folder.shape, entries.values()))
        return all(shape in (whole, whole[:1], [*whole[:1], 1], [1, *whole[1:]]) for shape in shapes)

    def _groups_are_mixed(self, saved: _StateDict, groups: Sequence[Mapping[str, Any]]) -> bool:
        """Under TorchRec's sharders a rank has a group for each of its TBEs, and each entry is any one rank's."""
        writers = ({self._folder.writers[name] for name in group.values()} for group in saved.groups.values())
        return any(map(_is_fused, groups)) and len(groups) > 1 and any(len(each) > 1 for each in writers)

    def _numbered(
        self, saved: _StateDict, groups: Sequence[Mapping[str, Any]], parameters: Parameters, known: Collection[str]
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


def _orders(parameters: Parameters, sizes: Sequence[int], table_sets: Sequence[Collection[str]]) -> Iterator[list[str]]:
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
    if found := next((name for name in suffixes(saved) if name in known), None):
        return found
    longer = [name for name in known if name.endswith(f".{saved}")]
    return longer[0] if len(longer) == 1 and not saved.isdigit() else None


def _state_dicts(
    folder: PlainFolder, names: Collection[str], known: Collection[str]
) -> Iterator[tuple[str, _StateDict]]:
    found: dict[NestedKey, _StateDict] = {}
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
