"""Fills a rank's shards as the table's `init_fn` would fill the whole table.

A table is cut into blocks of rows that do not depend on the plan, and each block has a seed of its own. So the shards
are independent, and one seed gives one table under every plan. An `init_fn` that treats all values alike runs on each
block, and is shown the whole table's shape. Any other has to run on the whole table.
"""

import logging
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recplug.embedding.tables import TableShard, TableSpec
from recplug.errors import ConfigError, clip
from recplug.utils.compat import TorchDispatchMode

logger = logging.getLogger("recplug")

BLOCK_VALUES = 1 << 20
WHOLE_VALUES = 1 << 26  # the largest table that a rank builds whole, only to keep a part of it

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
            with _seeded(seed, like.device):
                init_fn(view := like.detach())
            like.copy_(_part(view, table, whole))  # nothing, unless it has assigned to `.data`
        elif table.rows * table.dim <= WHOLE_VALUES or like.shape == (table.rows, table.dim):
            _copy(_draw(table, init_fn, whole, like, seed), whole, shards)
        else:
            logger.warning(
                "Table %r is too large to build whole on one rank, and its init_fn does not treat all values alike. So "
                "it runs on each block of %d rows as if that were the table, which may give another distribution.",
                table.name,
                _block_rows(table),
            )
            for number, rows in _blocks(table, shards):
                _copy(_draw(table, init_fn, rows, like, seed + number), rows, shards)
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
    with _seeded(seed, view.device), _WholeShape(table, rows), _OnBlock(table, rows):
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
    with _seeded(seed, values.device):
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
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch, NumPy and Python. The program's own streams go on afterwards as if nothing had been drawn."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            with _DefaultGenerator():
                yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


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
