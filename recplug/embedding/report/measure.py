"""Turns a rank's recording into figures for each table. It takes no collective."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.utils.profiling import Recording, waited

# The distinct rows are counted after the block, so that counting slows no step, in this many lookups of each TBE.
_KEPT_LOOKUPS = 8
# The phases that serve all tables at once, and the count by which their time is shared out.
_SHARED_BY = {"check": "asked", "dedup": "asked", "send_ids": "asked", "remap": "ids"}
_SHARED_BY |= {"pack": "packed", "unpack": "packed"}
OWNERS_PHASES = ("lookup", "accumulate", "sort", "update")  # whose time moves with a table's shards


@dataclass
class TableFigures:
    """One table on one rank, in a mean step."""

    ids: float = 0  # that its shards here looked up
    distinct_rows: float = 0
    work: float = 0  # the ids and distinct rows, times the shard's width
    sent_bytes: dict[str, float] = field(default_factory=dict)  # for ids, embeddings and replicas
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    work_by_rows: Any = 0  # [ranks]: the part of `work` that each rank would have if the table were row-wise


@dataclass
class RankFigures:
    """One rank, in a mean step."""

    steps: int
    step_seconds: float
    seconds: dict[str, float]  # by phase
    sent_bytes: dict[str, float]  # for ids, embeddings, replicas and dense gradients
    tables: dict[str, TableFigures]

    @property
    def busy_seconds(self) -> float:
        return sum(seconds for name, seconds in self.seconds.items() if name not in waited)


def record_lookup(recording: Recording, tbe: Tbe, bags: TbeInput) -> None:
    recording.count(tbe, "ids", (tbe.tables[index].name for index in tbe.table_of_feature), bags.id_counts)
    if len(kept := recording.lookups[tbe]) < _KEPT_LOOKUPS:
        kept.append((bags.ids.clone(), np.bincount(tbe.table_of_feature, bags.id_counts).astype(int).tolist()))


def replica_bytes(collections: Sequence[Any]) -> Counter[Tbe]:
    return Counter({each.tbe: each.accumulated.replica_bytes for one in collections for each in one.optimizers})


def rank_figures(
    recording: Recording, collections: Sequence[Any], seconds: float, replicas: Counter[Tbe], dense_bytes: int
) -> RankFigures:
    """`seconds` and the bytes are those of the whole block. Another model's lookups and bytes are left out."""
    owners = {owner for each in collections for owner in (each.byte_counter, *each.exchanges, *each.tbes)}
    forwards = max(int(recording.counts[each.byte_counter, "forwards", ""]) for each in collections)
    steps = max(forwards, 1)
    counts: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (owner, kind, name), value in recording.counts.items():
        counts[kind][name] += value / steps * (owner in owners)
    tables = {table.name: TableFigures() for each in collections for table in each.layout.tables}
    work = {tbe: _add_lookups(recording, tbe, each, tables, steps) for each in collections for tbe in each.tbes}
    for name, table in tables.items():
        table.sent_bytes = {"ids": counts["id_bytes"][name], "embeddings": counts["wire_bytes"][name], "replicas": 0}
    for tbe, size in replicas.items():
        for name, share in _shares(work[tbe]).items():
            tables[name].sent_bytes["replicas"] += share * size / steps

    phases: defaultdict[str, float] = defaultdict(float)
    for (phase, owner), passed in recording.seconds().items():
        if owner is None or owner in owners:
            phases[phase] += passed / steps
            weights = work[owner] if owner else {name: counts[_SHARED_BY.get(phase, "")][name] for name in tables}
            for name, share in _shares(weights).items() if owner or phase in _SHARED_BY else ():
                tables[name].seconds[phase] = tables[name].seconds.get(phase, 0) + share * passed / steps
    sent = {kind: sum(each.sent_bytes[kind] for each in tables.values()) for kind in ("ids", "embeddings", "replicas")}
    return RankFigures(forwards, seconds / steps, dict(phases), sent | {"dense": dense_bytes / steps}, tables)


def _add_lookups(
    recording: Recording, tbe: Tbe, collection: Any, tables: Mapping[str, TableFigures], steps: int
) -> dict[str, float]:
    """Adds a TBE's ids and distinct rows to its tables' figures, and returns each table's work in it."""
    ranks, work = collection.group.size(), dict.fromkeys((table.name for table in tbe.tables), 0.0)
    kept = [ids.cpu().long().split(counts) for ids, counts in recording.lookups[tbe]]
    for name in work:
        own = [index for index, table in enumerate(tbe.tables) if table.name == name]
        seen = sum(len(lookup[index]) for lookup in kept for index in own)
        ids = recording.counts[tbe, "ids", name] / steps
        scale, figures = ids / max(seen, 1), tables[name]
        figures.ids += ids
        for index, lookup in ((index, lookup) for index in own for lookup in kept):
            shard, rows_per_rank = tbe.shards[index], -(-tbe.tables[index].rows // ranks)
            distinct = lookup[index].unique()
            owners = ((torch.cat([lookup[index], distinct]) + shard.row) // rows_per_rank).clamp(0, ranks - 1)
            by_rows = owners.bincount(minlength=ranks).numpy() * shard.width * scale
            figures.distinct_rows += len(distinct) * scale
            if np.shape(figures.work_by_rows) in ((), by_rows.shape):  # a name may occur again on another group
                figures.work_by_rows += by_rows
            work[name] += float(by_rows.sum())
        figures.work += work[name]
    return work


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total if total else 1 / len(weights) for name, weight in weights.items()}
