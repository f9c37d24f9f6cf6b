"""Exact top-k by dot product over a sharded table.

The queries go to all ranks, in rounds of a bounded size. Each rank scores its share of the rows, one block at a time,
keeps every query's best k, and sends those to the query's rank, which merges them.
"""

import math
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from recplug.checkpoint.contents import table_name
from recplug.checkpoint.ranks import LocalShards, Participants
from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.slots import held, managed_tables
from recplug.errors import ConfigError, InputError, did_you_mean, quote
from recplug.kernels.top_k import Best, keep_best, none_yet, select
from recplug.serving.updates import unwrapped
from recplug.utils import compat, devices

_ROUND_QUERIES = 4096  # of all ranks together
_ROUND_RESULTS = 1 << 21  # queries times k
_BLOCK_ROWS, _BLOCK_VALUES = 4096, 1 << 18  # a block has at most these, unless k is more
_ROWS_MULTIPLE = 64  # so that no row of a block falls to the edge of a matmul's tiles
_DEALT_BLOCKS = 2  # that a rank gets in one all-to-all. With one, the waits cost as much as a gather
_MANY_QUERIES = 256  # from here on, it takes less time to send a row to an idle rank than to score it
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 24  # in one matmul. On CPU they should stay in the cache

Block = tuple[Tensor, Tensor]  # [rows, dim] of the table's dtype, and their ids: [rows] int64


def top_k(model: nn.Module, table: str, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` rows of a table that have the highest dot product with each of this rank's queries.

    The search is exact and in fp32, whatever the wire formats, autocast or TF32 say. No rank holds the whole table or
    all its scores. Every rank of a sharded model has to call it, between two steps, with the same `table` and `k`.

    Args:
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        table: The table's name, or its key in the state dict if two collections have that name.
        queries: Floats of shape `[..., dim]`. Each rank may have another number of them, or none.
        k: How many rows each query gets.

    Returns:
        The fp32 scores and the int64 ids, both `[..., k]`, on the queries' device and with no gradient. The best come
        first, and of equal scores the lowest id. A managed table gives raw ids, and never a row that has none.

    Raises:
        ConfigError: On every rank, if there is no such table, `k` is not between 1 and the table's number of rows or
            raw ids, or the ranks differ in either.
        InputError: On every rank, if any has queries of another width, or a query or a result is NaN or infinite.

    Example:
        scores, ids = recplug.top_k(model, "movie", torch.randn(5, 32), k=10)
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"`model` has to be an nn.Module, not a {type(model).__name__}")
    ranks = Participants(model)
    with torch.no_grad():
        source, k = ranks.each(lambda: (_Table(model, table, ranks), _checked_k(k)))
        own = ranks.each(lambda: source.checked(queries))
        counts = source.agree(k, len(own))
        scores = torch.empty(len(own), k, dtype=torch.float32, device=queries.device)
        ids = torch.empty(len(own), k, dtype=torch.int64, device=queries.device)
        share = max(min(_ROUND_QUERIES, _ROUND_RESULTS // k) // len(counts), 1)
        with _in_full_precision(source.device):
            for start in range(0, max(counts), share):
                part, sizes = slice(start, start + share), [min(max(count - start, 0), share) for count in counts]
                scores[part], ids[part] = source.search(own[part].to(source.device, torch.float32), sizes, k)
        ranks.each(lambda: _check_finite(scores, f"table {table!r} has a NaN or an infinity, or its scores overflow"))
    return scores.view(*queries.shape[:-1], k), ids.view(*queries.shape[:-1], k)


class _Piece(NamedTuple):
    """One of the shards that lie side by side in a range of rows."""

    column: int
    width: int
    rank: int


class _Table:
    """This rank's shards of the table, and after `agree` the places of all."""

    def __init__(self, model: nn.Module, name: str, ranks: Participants) -> None:
        module = unwrapped(model)
        state = module.state_dict(keep_vars=True)  # which also flushes a UVM cache
        self.name, self.ranks, self.key = name, ranks, _key_of(name, state)
        self.shards = LocalShards.of(self.key, state[self.key])
        self.rows, self.dim = self.shards.shape
        self.is_whole = not isinstance(state[self.key], compat.ShardedTensor | DTensor) or ranks.count == 1
        id_maps = {each.weight_key: each.module for each in managed_tables(module, state)}
        self.id_map: Any = id_maps.get(self.key)
        if not self.shards.dtype.is_floating_point:
            raise ConfigError(f"table {name!r} is quantized to {self.shards.dtype}, and top_k needs its floats")
        if self.id_map is None and any(compat.managed_weight_key(state, _folder(key)) == self.key for key in state):
            raise ConfigError(f"top_k cannot read the raw ids of table {name!r}; give it an MCH module or DynamicIds")
        if self.id_map and not isinstance(self.id_map, BaseDynamicIds) and compat.preprocesses_ids(self.id_map):
            raise ConfigError(f"table {name!r} keeps only hashes of its raw ids; build it without input_hash_func")
        self.device = next((shard.device for shard in self.shards.local.values()), ranks.device)
        self.bands: dict[tuple[int, int], list[_Piece]] = {}  # by their first row and their number of rows

    def checked(self, queries: Any) -> Tensor:
        """The queries as a matrix."""
        if not isinstance(queries, Tensor) or not queries.is_floating_point():
            raise InputError(f"`queries` has to be a tensor of floats, not {getattr(queries, 'dtype', type(queries))}")
        if queries.shape[-1:] != (self.dim,):
            raise InputError(
                f"table {self.name!r} has dim {self.dim}, so `queries` needs the shape [..., {self.dim}], "
                f"not {list(queries.shape)}"
            )
        _check_finite(queries, "`queries` has a NaN or an infinity")
        return queries.reshape(-1, self.dim)

    def agree(self, k: int, queries: int) -> list[int]:
        """Returns the number of queries of each rank that shares in the search."""
        places = {offsets: tuple(shard.shape) for offsets, shard in self.shards.local.items()}
        taken = sum(len(ids) for ids, _ in self._held(16 * _BLOCK_ROWS)) if self.id_map else 0
        told = self.ranks.merge({self.ranks.rank: ((self.key, k), places, queries, taken)})
        calls, all_places, counts, all_taken = zip(*told.values(), strict=True)
        if other := next((rank for rank, call in enumerate(calls) if call != calls[0]), None):
            raise ConfigError(
                f"ranks disagree on top_k: rank 0 asks for k={calls[0][1]} of {calls[0][0]}, and rank {other} for "
                f"k={calls[other][1]} of {calls[other][0]}; give all of them the same table and k"
            )
        most = (min if self.is_whole else sum)(all_taken) if self.id_map else self.rows
        if k > most:
            raise ConfigError(f"k is {k}, and table {self.name!r} has {most} {'raw ids' if self.id_map else 'rows'}")
        owners = {at: (rank, size) for rank, each in enumerate(all_places) for at, size in each.items()}
        for (row, column), (rank, (rows, width)) in sorted(owners.items()):
            self.bands.setdefault((row, rows), []).append(
                _Piece(column, width, self.ranks.rank if self.is_whole else rank)
            )
        return [queries] if self.is_whole else list(counts)

    def search(self, own: Tensor, sizes: list[int], k: int) -> Best:
        """One round, in which each rank has as many queries as `sizes` says."""
        peers, are_many = len(sizes), sum(sizes) >= _MANY_QUERIES
        queries = self._exchange(own.repeat(peers, 1), [len(own)] * peers, sizes)
        rows = min(max(min(_BLOCK_ROWS, _BLOCK_VALUES // self.dim), k), self.rows)
        rows = math.ceil(rows / _ROWS_MULTIPLE) * _ROWS_MULTIPLE
        best = _best_of(queries, self._managed_blocks(rows) if self.id_map else self._blocks(rows, are_many), rows, k)
        scores, ids = (self._exchange(each, sizes, [len(own)] * peers).view(peers, len(own), k) for each in best)
        return select(torch.cat(list(scores), dim=1), torch.cat(list(ids), dim=1), k)

    def _held(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        slots = sum(len(shard) for shard in self.shards.local.values())
        return (held(self.id_map, start, start + size) for start in range(0, slots, size))

    def _managed_blocks(self, size: int) -> Iterator[Block]:
        """A managed table is row-wise, so its blocks stay where they are."""
        for (first, _), shard in self.shards.local.items():
            for ids, rows in self._held(size):
                if len(ids):
                    yield shard.index_select(0, (rows - first).to(shard.device)), ids.to(shard.device)

    def _blocks(self, size: int, are_many: bool) -> Iterator[Block]:
        """Whole rows are scored by their owner, unless many queries would leave ranks idle. All others are dealt."""
        owners = {piece.rank for pieces in self.bands.values() for piece in pieces}
        spread = are_many and len(owners) < self.ranks.count
        for (first, rows), pieces in self.bands.items():
            own = [self.shards.local[first, piece.column] for piece in pieces if piece.rank == self.ranks.rank]
            if not self.is_whole and (spread or len(pieces) > 1):
                blocks = self._dealt(own, pieces, rows, size)
            else:
                starts = range(0, rows if own else 0, size)
                blocks = ((start, _side_by_side([shard[start : start + size] for shard in own])) for start in starts)
            for start, block in blocks:
                yield block, torch.arange(first + start, first + start + len(block), device=self.device)

    def _dealt(self, own: list[Tensor], pieces: list[_Piece], rows: int, size: int) -> Iterator[tuple[int, Tensor]]:
        """Each turn gives every rank all the columns of its blocks. Yields this rank's, each with its first row.

        The next block overwrites it.
        """
        rank, peers, share = self.ranks.rank, range(self.ranks.count), _DEALT_BLOCKS * size
        by_rank = [[piece for piece in pieces if piece.rank == peer] for peer in peers]
        widths = [sum(piece.width for piece in each) for each in by_rank]
        block = torch.empty(size, self.dim, dtype=self.shards.dtype, device=self.device)
        room = torch.empty(share * self.dim, dtype=block.dtype, device=self.ranks.device)
        for start in range(0, rows, share * len(peers)):
            counts = [min(max(rows - start - peer * share, 0), share) for peer in peers]
            sent = _side_by_side([shard[start : start + sum(counts)] for shard in own]).flatten() if own else room[:0]
            count, from_each = counts[rank], [counts[rank] * width for width in widths]
            got = self._exchange(sent, [each * widths[rank] for each in counts], from_each, room[: count * self.dim])
            columns: dict[_Piece, Tensor] = {}
            for part, its, width in zip(got.split(from_each), by_rank, widths, strict=True):
                if its:
                    columns.update(
                        zip(its, part.view(count, width).split([each.width for each in its], 1), strict=True)
                    )
            for first in range(0, count, size):
                parts = [columns[piece][first : first + size] for piece in pieces]
                yield start + rank * share + first, torch.cat(parts, dim=1, out=block[: len(parts[0])])

    def _exchange(self, sent: Tensor, to_each: list[int], from_each: list[int], got: Tensor | None = None) -> Tensor:
        """An all-to-all along the first dimension."""
        if self.is_whole:
            return sent
        sent = sent.to(self.ranks.device).contiguous()
        got = sent.new_empty(sum(from_each), *sent.shape[1:]) if got is None else got
        dist.all_to_all_single(got, sent, from_each, to_each, self.ranks.group)
        return got.to(self.device)


def _best_of(queries: Tensor, blocks: Iterator[Block], size: int, k: int) -> Best:
    """Each query's best `k`, in any order, among blocks of at most `size` rows. An empty place has the score -inf."""
    best = none_yet(len(queries), k, queries.device)
    at_once = _CPU_SCORES if devices.kernels_for(queries.device) == "numba" else _GPU_SCORES
    tiles = math.ceil(len(queries) / max(at_once // size, 1))
    tiled = list(zip(*(each.tensor_split(tiles) for each in (queries, *best)), strict=True))
    room = queries.new_empty(len(tiled[0][0]), size)
    for block, ids in blocks:
        # All matmuls of a query have one shape, since another might round equal rows differently, and break their tie.
        block = (block if len(block) == size else nn.functional.pad(block, (0, 0, 0, size - len(block)))).float()
        for tile, top_scores, top_ids in tiled:
            keep_best((top_scores, top_ids), torch.mm(tile, block.T, out=room[: len(tile)]), ids)
    return best


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


@contextmanager
def _in_full_precision(device: torch.device) -> Iterator[None]:
    """Autocast and `torch.set_float32_matmul_precision` would round the factors of a matmul."""
    backend: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, backend.fp32_precision = backend.fp32_precision, "none"
    if backend.fp32_precision == before:  # inherited from `torch.backends`, which it has to follow afterwards too
        before = "none"
    backend.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        backend.fp32_precision = before


def _key_of(table: Any, state: dict[str, Any]) -> str:
    names = {key: name for key in state if (name := table_name(key))}
    keys = [key for key, name in names.items() if isinstance(table, str) and table in (key, name)]
    if not keys:
        choices = did_you_mean(str(table), dict.fromkeys(names.values())) if names else "it has none at all"
        raise ConfigError(f"the model has no table {quote(table)}; {choices}")
    if any(state[key] is not state[keys[0]] for key in keys):
        raise ConfigError(f"several collections have a table {table!r}; name it by one of the keys {keys}")
    return keys[0]


def _folder(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _checked_k(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or k < 1:
        raise ConfigError(f"`k` has to be an integer of at least 1, not {quote(k)}")
    return int(k)


def _check_finite(values: Tensor, problem: str) -> None:
    if not values.isfinite().all():
        raise InputError(problem)
