"""What a few batches ask of each table: the length of its bags, how often they repeat, and which rows they read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor

from recplug.config import ShardingConfig
from recplug.errors import InputError, did_you_mean, quote
from recplug.utils import distributed
from recplug.utils.arrays import Ints

MOST_BATCHES = 8  # that a rank reads
# A table's spread is kept as this many quantiles of its ids, or as that many for each rank if those are more.
_QUANTILES, _QUANTILES_PER_RANK = 1024, 32
_DEEPEST = 4  # how far inside a batch its KeyedJaggedTensors may lie
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Wanted(NamedTuple):
    """A table to measure."""

    name: str
    rows: int
    features: tuple[str, ...]
    pooled: bool
    managed: bool


@dataclass(frozen=True, eq=False)
class Traffic:
    """One table's measurements. To dedup, each id of a sequence table is a bag of its own."""

    samples: float  # in a batch
    ids_per_bag: float
    distinct_bags: float  # the share of a batch's bags that dedup would keep
    kept_ids: float  # the share of its ids that are in those bags
    batch_ids: float
    batch_rows: float  # the distinct rows among `batch_ids` ids
    growth: float  # k times the ids read k ** growth times the rows
    quantiles: Ints  # of the ids in distinct bags, in order. Empty for a managed table, whose ids a hash spreads
    weights: np.ndarray  # the share of those ids that each quantile stands for

    def rows_read(self, ids: float) -> float:
        return self.batch_rows * (ids / self.batch_ids) ** self.growth if self.batch_ids else 0.0

    def shares(self, heights: Sequence[int]) -> np.ndarray:
        """The share of the ids that falls in each of these consecutive ranges of rows."""
        if not len(self.quantiles):
            return np.divide(heights, sum(heights))
        shards = np.searchsorted(np.cumsum(heights), self.quantiles, side="right")
        return np.bincount(shards, self.weights, len(heights))

    def balanced_heights(self, rows: int, parts: int) -> list[int] | None:
        """Ranges of rows that get about as many ids each, and have a row at least."""
        if not len(self.quantiles) or rows < parts:
            return None
        read, which = np.unique(self.quantiles, return_inverse=True)
        up_to = np.cumsum(np.bincount(which, self.weights))
        cuts = [0]
        for part in range(1, parts):
            last = read[np.argmin(np.abs(up_to - part / parts))]
            cuts.append(min(max(int(last) + 1, cuts[-1] + 1), rows - parts + part))
        return np.diff([*cuts, rows]).tolist()


Measured = Mapping[Wanted, Traffic]


class _Bags(NamedTuple):
    ids: Ints
    lengths: Ints
    weights: Ints | None  # their bits


class _Counts(NamedTuple):
    """One rank's part of a table's measurements."""

    sums: Ints  # batches, bags, ids, bags to dedup, distinct bags, their ids, rows, rows of the first half of the bags
    quantiles: Ints


def measure(batches: Any, tables: Sequence[Wanted], config: ShardingConfig, world_size: int) -> Measured:
    """From one process's batches, for a plan of that many ranks."""
    if batches is None:
        return {}
    return _merged([_count(_read(batches, tables, config), _quantiles(world_size), 0.5)])


def measure_together(
    batches: Any, tables: Sequence[Wanted], config: ShardingConfig, group: distributed.Group
) -> Measured:
    """A collective, which gives all ranks the same result. Some ranks may have no batches."""
    own = distributed.all_or_none(lambda: {} if batches is None else _read(batches, tables, config), group)
    given, have = zip(*distributed.gather((batches is not None, bool(own)), group), strict=True)
    if not any(given):
        return {}
    # Each rank's quantiles lie between those of the others.
    readers, place = max(sum(have), 1), sum(have[: distributed.own_rank(group)]) + 0.5
    counts = distributed.all_or_none(lambda: _count(own, _quantiles(len(have)) // readers, place / readers), group)
    return _merged(distributed.gather(counts, group))


def _quantiles(world_size: int) -> int:
    return max(_QUANTILES, _QUANTILES_PER_RANK * world_size)


def _read(batches: Any, tables: Sequence[Wanted], config: ShardingConfig) -> dict[Wanted, list[list[_Bags]]]:
    """Each table's checked bags, by batch and feature. Batches of no samples are left out."""
    is_tuple_batch = isinstance(batches, tuple | list) and any(isinstance(each, torch.Tensor) for each in batches)
    is_one = isinstance(batches, KeyedJaggedTensor | Mapping | str) or is_dataclass(batches) or is_tuple_batch
    if is_one or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        batches = [batches]
    found: dict[Wanted, list[list[_Bags]]] = {}
    for number, batch in enumerate(islice(batches, MOST_BATCHES)):
        try:
            features = dict(reversed(list(_features(batch, _DEEPEST))))  # of two with one name, the first
            if not features:
                raise InputError(f"it is a {type(batch).__name__} that holds no KeyedJaggedTensor with a key")
            for table in tables:
                if missing := [name for name in table.features if name not in features]:
                    if config.table(table.name).pooling_factor:
                        continue
                    raise InputError(
                        f"it lacks the feature {quote(missing[0])} of table {table.name!r}; "
                        f"{did_you_mean(missing[0], list(features))} (a table that the batches do not feed needs a "
                        "pooling_factor in the config)"
                    )
                own = [_in_rows(features[name], name, table, config.bad_ids) for name in table.features]
                if any(len(bags.lengths) for bags in own):
                    found.setdefault(table, []).append(own)
        except Exception as error:  # a KeyedJaggedTensor checks nothing until it is read
            problem = error if isinstance(error, InputError) else f"it has no usable KeyedJaggedTensor: {error!r}"
            raise InputError(f"cannot plan from batch {number} of `batches`: {problem}") from error
    return found


def _features(part: Any, depth: int) -> Iterator[tuple[str, _Bags]]:
    """Those of each KeyedJaggedTensor in a batch, and of each JaggedTensor under a name."""
    if isinstance(part, KeyedJaggedTensor):
        whole, strides = _bags(part), part.stride_per_key()
        if sum(strides) != len(whole.lengths):
            raise InputError(f"it has {len(whole.lengths)} lengths for {len(strides)} keys; give each key as many")
        bag_bounds = np.cumsum([0, *strides])
        id_bounds = np.concatenate([[0], np.cumsum(whole.lengths)])[bag_bounds]
        for index, key in enumerate(part.keys()):
            ids, bags = slice(*id_bounds[index : index + 2]), slice(*bag_bounds[index : index + 2])
            yield key, _Bags(whole.ids[ids], whole.lengths[bags], None if whole.weights is None else whole.weights[ids])
    elif depth and not isinstance(part, torch.Tensor):
        if isinstance(part, Mapping):
            inner: Iterable[tuple[Any, Any]] = part.items()
        elif isinstance(part, tuple | list):
            inner = enumerate(part)
        elif is_dataclass(part):
            inner = [(each.name, getattr(part, each.name, None)) for each in fields(part)]
        else:
            inner = getattr(part, "__dict__", {}).items()
        for name, each in inner:
            yield from [(str(name), _bags(each))] if isinstance(each, JaggedTensor) else _features(each, depth - 1)


def _bags(jagged: KeyedJaggedTensor | JaggedTensor) -> _Bags:
    ids, lengths = (each.detach().cpu().numpy() for each in (jagged.values(), jagged.lengths()))
    for name, values in (("ids", ids), ("lengths", lengths)):
        if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
            raise InputError(f"its {name} are {values.dtype} of shape {values.shape}, and not a vector of integers")
    if (lengths < 0).any():
        raise InputError("it has a negative length")
    if lengths.sum() != len(ids):
        raise InputError(f"its lengths add up to {lengths.sum()}, but it has {len(ids)} ids")
    if (weights := jagged.weights_or_none()) is not None:
        if weights.shape != ids.shape:
            raise InputError(f"it has {weights.numel()} weights for {len(ids)} ids")
        weights = weights.detach().cpu().double().numpy().view(np.int64).copy()
    return _Bags(ids.astype(np.int64), lengths.astype(np.int64), weights)  # copies: a loader may reuse its buffers


def _in_rows(bags: _Bags, feature: str, table: Wanted, bad_ids: str) -> _Bags:
    """The bags as the config's `bad_ids` leaves them."""
    bad = (bags.ids < 0) | (bags.ids >= table.rows)
    if table.managed or not bad.any():
        return bags
    if bad_ids == "error":
        raise InputError(
            f"feature {feature!r} has the id {bags.ids[bad][0]}, and table {table.name!r} has {table.rows:,} rows; "
            "fix the ids, or set bad_ids to modulo or drop"
        )
    if bad_ids == "modulo":
        return bags._replace(ids=bags.ids % table.rows)
    lengths = bags.lengths - _sum_by_bag(bad.astype(np.int64), bags.lengths)
    return _Bags(bags.ids[~bad], lengths, None if bags.weights is None else bags.weights[~bad])


def _sum_by_bag(values: np.ndarray, lengths: Ints) -> np.ndarray:
    sums, ends = np.concatenate([np.zeros(1, values.dtype), np.cumsum(values)]), np.cumsum(lengths)
    return sums[ends] - sums[ends - lengths]


def _distinct(bags: _Bags) -> tuple[int, Ints]:
    """The number of distinct bags, and their ids. An estimate can take equal hashes for equal bags."""
    places = np.arange(len(bags.ids)) - np.repeat(np.cumsum(bags.lengths) - bags.lengths, bags.lengths)
    hashes = np.ones(len(places), np.uint64)
    for each in (places, bags.ids, bags.weights):
        if each is not None:
            hashes = (hashes + each.view(np.uint64)) * _MIX
            hashes ^= hashes >> np.uint64(29)
    is_first = np.zeros(len(bags.lengths), bool)
    is_first[np.unique(_sum_by_bag(hashes * _MIX, bags.lengths), return_index=True)[1]] = True
    return int(is_first.sum()), bags.ids[np.repeat(is_first, bags.lengths)]


def _count(read: Mapping[Wanted, list[list[_Bags]]], quantiles: int, offset: float) -> dict[Wanted, _Counts]:
    counts = {}
    for table, batches in read.items():
        sums = np.zeros(8, np.int64)
        kept: list[Ints] = []
        for features in batches:
            ids, bags = np.concatenate([each.ids for each in features]), sum(len(each.lengths) for each in features)
            rows = np.unique(ids)
            numbers, kept_ids = zip(*(map(_distinct, features) if table.pooled else [(len(rows), rows)]), strict=True)
            kept += kept_ids
            deduplicated = bags if table.pooled else len(ids), sum(numbers), sum(map(len, kept_ids))
            halves = [each.ids[: each.lengths[: (len(each.lengths) + 1) // 2].sum()] for each in features]
            sums += (1, bags, len(ids), *deduplicated, len(rows), len(np.unique(np.concatenate(halves))))
        in_order = np.sort(np.concatenate(kept))
        places = ((np.arange(quantiles) + offset) / quantiles * len(in_order)).astype(np.int64)
        counts[table] = _Counts(sums, in_order[:0] if table.managed or not len(in_order) else in_order[places])
    return counts


def _merged(by_rank: Sequence[Mapping[Wanted, _Counts]]) -> Measured:
    if not any(by_rank):
        raise InputError(
            "`batches` has no batch with a sample to plan from; pass a few, from an iterator that is not used up, or "
            "leave the argument out"
        )
    measured = {}
    for table in dict.fromkeys(table for counts in by_rank for table in counts):
        parts = [counts[table] for counts in by_rank if table in counts]
        batches, bags, ids, to_dedup, distinct, kept_ids, rows, half_rows = sum(each.sums for each in parts).tolist()  # type: ignore[union-attr]
        quantiles = np.concatenate([each.quantiles for each in parts])
        weights = np.concatenate([np.full(len(own), sums[5] / max(len(own) * kept_ids, 1)) for sums, own in parts])
        order = np.argsort(quantiles, kind="stable")
        measured[table] = Traffic(
            samples=bags / batches / len(table.features),
            ids_per_bag=float(f"{ids / bags:.4g}"),
            distinct_bags=distinct / to_dedup if to_dedup else 1.0,
            kept_ids=kept_ids / ids if ids else 1.0,
            batch_ids=ids / batches,
            batch_rows=rows / batches,
            growth=min(float(np.log2(rows / half_rows)), 1.0) if half_rows else 1.0,
            quantiles=quantiles[order],
            weights=weights[order],
        )
    return measured
