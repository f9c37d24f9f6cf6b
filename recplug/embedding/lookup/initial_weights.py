"""Fills a rank's shards as the table's `init_fn` would fill the whole table.

A table is cut into blocks of rows that do not depend on the plan, and each block has a seed of its own. So the shards
are independent, and one seed gives one table under every plan. An `init_fn` that treats all values alike runs on each
block, and is shown the whole table's shape. Any other has to run on the whole table.
"""

import gc
import inspect
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recplug.embedding.tables import TableShard, TableSpec
from recplug.errors import ConfigError, clip
from recplug.utils.compat import TorchDispatchMode

BLOCK_VALUES = 1 << 20
WHOLE_VALUES = 1 << 26  # the largest table that a rank builds whole, only to keep a part of it
# How many references are followed from an init_fn, and from one object, which may be a whole vocabulary.
_SEARCH_DEPTH, _SEARCH_WIDTH = 7, 100

InitFn = Callable[[Tensor], Any]
_SHAPE_QUERIES = {Tensor.size, Tensor.shape.__get__, Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel}  # type: ignore[attr-defined]
# The operators that treat all values alike, beside those that torch tags as pointwise. `any` and `all` end the loops
# of rejection sampling.
_VALUE_BY_VALUE = re.compile(
    "(uniform|normal|bernoulli|exponential|log_normal|cauchy|random|fill|zero|copy|_to_copy|clone|detach|alias)_?"
    "|(new_)?(rand|randn|randint|empty|zeros|ones|full)(_like)?|scalar_tensor|_local_scalar_dense|any|all"
)


def block_count(table: TableSpec) -> int:
    return -(-table.rows // _block_rows(table))


def fill(table: TableSpec, init_fn: InitFn, shards: Sequence[tuple[TableShard, Tensor]], seed: int) -> None:
    """Fills each shard's [rows, width] tensor. The table uses the seeds from `seed` to `seed + block_count(table)`."""
    shards = [(shard, weights) for shard, weights in shards if shard.rows]
    if not shards:
        return
    like, whole = shards[0][1], range(table.rows)
    try:
        if block_count(table) > 1 and _fill_by_blocks(table, init_fn, shards, seed):
            return
        if like.shape == (table.rows, table.dim) and like.is_contiguous():
            with _seeded(seed, like.device, init_fn):
                init_fn(view := like.detach())
            like.copy_(_part(view, table, whole))  # nothing, unless it has assigned to `.data`
        elif table.rows * table.dim <= WHOLE_VALUES or like.shape == (table.rows, table.dim):
            _copy(_draw(table, init_fn, whole, like, seed), whole, shards)
        else:
            raise _NotValueByValue
    except _NotValueByValue:
        raise ConfigError(
            f"table {table.name!r} is too large to build whole on each rank, and its init_fn does not treat all values "
            "alike; use one of torch's that does, such as normal_, or give the table its weights before sharding"
        ) from None
    except Exception as error:
        raise ConfigError(f"the init_fn of table {table.name!r} failed: {clip(repr(error))}") from error


def fresh_rows(table: TableSpec, init_fn: InitFn, count: int, like: Tensor, seed: int) -> Tensor:
    """[count, dim]: new first weights for some of the table's rows, after their ids have been evicted."""
    rows = range(count)
    with suppress(_NotValueByValue):
        return _draw_block(table, init_fn, rows, like, seed)
    return _draw(table, init_fn, rows, like, seed)


def _draw_block(table: TableSpec, init_fn: InitFn, rows: range, like: Tensor, seed: int) -> Tensor:
    view = like.new_empty(len(rows), table.dim).detach()
    with _seeded(seed, view.device, init_fn), _WholeShape(table, rows), _OnBlock(table, rows):
        init_fn(view)
    return _part(view, table, rows)


def _fill_by_blocks(table: TableSpec, init_fn: InitFn, shards: Sequence[tuple[TableShard, Tensor]], seed: int) -> bool:
    with suppress(_NotValueByValue):
        for number, rows in _blocks(table, shards):
            _copy(_draw_block(table, init_fn, rows, shards[0][1], seed + number), rows, shards)
        return True
    return False


def _block_rows(table: TableSpec) -> int:
    return max(BLOCK_VALUES // table.dim, 2)


def _blocks(table: TableSpec, shards: Sequence[tuple[TableShard, Tensor]]) -> Iterator[tuple[int, range]]:
    """The number and the rows of each block that some shard has a part of."""
    size = _block_rows(table)
    numbers = {n for shard, _ in shards for n in range(shard.row // size, -(-(shard.row + shard.rows) // size))}
    return ((number, range(number * size, min((number + 1) * size, table.rows))) for number in sorted(numbers))


def _draw(table: TableSpec, init_fn: InitFn, rows: range, like: Tensor, seed: int) -> Tensor:
    values = like.new_empty(len(rows), table.dim)
    with _seeded(seed, values.device, init_fn):
        init_fn(values)
    return _part(values, table, rows)


def _part(values: Tensor, table: TableSpec, rows: range) -> Tensor:
    """An init_fn that assigns to `.data` may have put the whole table in the place of some rows."""
    if values.shape not in ((table.rows, table.dim), (len(rows), table.dim)):
        raise ValueError(f"it gave the table the shape {list(values.shape)}")
    return values[rows.start : rows.stop] if len(values) == table.rows else values


def _copy(values: Tensor, rows: range, shards: Sequence[tuple[TableShard, Tensor]]) -> None:
    for shard, weights in shards:
        first, stop = max(rows.start, shard.row), min(rows.stop, shard.row + shard.rows)
        if first < stop:
            part = values[first - rows.start : stop - rows.start, shard.column : shard.column + shard.width]
            weights[first - shard.row : stop - shard.row] = part


@contextmanager
def _seeded(seed: int, device: torch.device, init_fn: InitFn) -> Iterator[None]:
    """Seeds torch, NumPy, Python and the init_fn's own generators. Afterwards each goes on where it was."""
    with ExitStack() as stack, torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        np.random.seed(seed)
        random.seed(seed)
        for number, generator in enumerate(_generators(init_fn)):
            if isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
                generator.seed(f"{seed} {number}")
            else:
                stack.callback(setattr, generator, "state", generator.state)
                generator.state = type(generator)([seed, number]).state
        with _DefaultGenerator():
            yield


def _generators(init_fn: InitFn) -> list[Any]:
    """Those of NumPy and Python that it can reach. They are in one state on all ranks, whose tables would be equal."""
    level: list[Any] = [init_fn]
    seen: dict[int, Any] = {}
    found = []
    for _ in range(_SEARCH_DEPTH):
        level = list({id(each): each for each in level if id(each) not in seen}.values())
        seen |= {id(each): each for each in level}
        found += [each for each in level if type(each) is random.Random or isinstance(each, np.random.BitGenerator)]
        level = [inner for each in level for inner in _held_by(each)]
    return found


def _held_by(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        if (value.__module__ or "").startswith("torch."):
            return []
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        modules = filter(inspect.ismodule, named)
        attributes = [vars(module).get(name) for module in modules for name in value.__code__.co_names]
        return [*named, *attributes, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    return [] if inspect.ismodule(value) or inspect.isclass(value) else gc.get_referents(value)[:_SEARCH_WIDTH]


class _DefaultGenerator(TorchFunctionMode):
    """A generator of the user's is in one state on all ranks, and would give their shards the same values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        return func(*args, **{key: None if key == "generator" else value for key, value in (kwargs or {}).items()})


class _NotValueByValue(BaseException):
    """No handler inside an init_fn should catch it."""


class _WholeShape(TorchFunctionMode):
    """Answers questions about a block's shape with the table's, from which Xavier's and Kaiming's bounds follow."""

    def __init__(self, table: TableSpec, rows: range) -> None:
        super().__init__()
        self._block, self._whole = (len(rows), table.dim), torch.empty(table.rows, table.dim, device="meta")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if func in _SHAPE_QUERIES and args[0].shape == self._block:
            args = self._whole, *args[1:]
        elif getattr(func, "__module__", "") == "torch.nn.init":  # these ask for the shape inside
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs or {})


class _OnBlock(TorchDispatchMode):
    """Turns whatever has the table's shape into the block's part of it, and stops at any other kind of operator."""

    def __init__(self, table: TableSpec, rows: range) -> None:
        super().__init__()
        self._whole, self._rows = (table.rows, table.dim), rows

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_scalar = name == "lift_fresh" and args[0].dim() == 0
        if torch.Tag.pointwise not in func.tags and not _VALUE_BY_VALUE.fullmatch(name) and not is_scalar:
            raise _NotValueByValue
        result = func(*map(self._on_block, args), **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and result.shape != (len(self._rows), self._whole[1]):
            raise _NotValueByValue  # a draw that several rows share
        return result

    def _on_block(self, argument: Any) -> Any:
        if isinstance(argument, Tensor) and argument.dim() == 2 and len(argument) == self._whole[0]:
            return argument[self._rows.start : self._rows.stop]
        if isinstance(argument, list | tuple) and tuple(argument) == self._whole:
            return [len(self._rows), self._whole[1]]
        return argument
