"""The changes of config that a profile's figures speak for. It is arithmetic, with no process group."""

import glob
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recplug.config import PLACEMENT_KEYS, Patterns, ShardingConfig
from recplug.embedding.report.measure import OWNERS_PHASES, RankFigures
from recplug.embedding.tables import EVEN_ENOUGH, TableSpec

_SMALLEST_GAIN = 0.05  # of a step
_SPLIT_PRICE = 1.2  # for the work of a table in shards, which each handle every bag
_SLOWEST_SECONDS_PER_VALUE = 1e-9  # a TBE that takes longer spends it on being called, which no placement saves
_FEWEST_BYTES = 2**18  # a rank that sends fewer in a step waits for latency, which no format shortens


class Advice(NamedTuple):
    reason: str
    gain_seconds: float  # in a step
    config: dict[str, Any]  # top-level keys, which replace those of the model's config


def placement(ranks: Sequence[RankFigures], specs: Mapping[str, TableSpec], config: ShardingConfig) -> list[Advice]:
    """Moves or splits one table after another, while that evens out the ranks' work.

    The work is counted and not timed, so a rank that is slow for another reason brings no advice.
    """
    loads = {name: np.array([rank.tables[name].work for rank in ranks]) for name in specs}
    seconds = np.array([sum(rank.seconds.get(phase, 0) for phase in OWNERS_PHASES) for rank in ranks])
    before = totals = np.sum(list(loads.values()), axis=0)
    if before.max() <= EVEN_ENOUGH * before.mean():
        return []
    heavy = [name for name in specs if loads[name].sum() >= 0.01 * before.mean()]
    options = [(name, *each) for name in heavy for each in _placements(specs[name], ranks, loads[name].sum())]
    moved: dict[str, dict[str, Any]] = {}
    while options:
        # Unlike the maximum, this norm also falls when one of two equally busy ranks is relieved.
        norms = [np.linalg.norm(totals - loads[name] + load, 8) for name, _, load in options]
        if min(norms) > 0.99 * np.linalg.norm(totals, 8):
            break
        name, moved[name], load = options[int(np.argmin(norms))]
        totals, loads[name] = totals - loads[name] + load, load
    price = min(seconds.sum() / before.sum(), _SLOWEST_SECONDS_PER_VALUE)
    gain = float(min(price * (before.max() - totals.max()), seconds.max() - seconds.mean()))
    if gain < _SMALLEST_GAIN * max(rank.step_seconds for rank in ranks):
        return []
    # The planner might put the other heavy tables elsewhere next time, so those are held in place.
    places = {name: specs[name].placement for name in heavy if name not in moved}
    held = {
        name: place
        for name, place in places.items()
        if not place.items() <= config.table(name).model_dump(mode="json").items()
    }
    reason = f"Even out the lookups, with {len(moved)} table{'s' * (len(moved) > 1)} placed anew"
    return [Advice(reason, gain, {"tables": _entries(moved | held, list(specs), config)})]


def _placements(table: TableSpec, ranks: Sequence[RankFigures], work: float) -> list[tuple[dict[str, Any], Any]]:
    """Each other place for a table, with the work that it gives each rank."""
    if table.managed or table.replicated:
        return []
    size = len(ranks)
    found: list[tuple[dict[str, Any], Any]] = [
        ({"sharding": "table_wise", "rank": rank}, work * (np.arange(size) == rank)) for rank in range(size)
    ]
    found = found if table.dim == table.width else []  # it may be too wide for one shard
    if table.rows >= size and table.dim == table.width:
        by_rows = sum(rank.tables[table.name].work_by_rows for rank in ranks)
        found.append(({"sharding": "row_wise"}, _SPLIT_PRICE * by_rows))
    # Narrower shards take as long for an id as wider ones. A row-wise optimizer would keep a state for each shard.
    if table.dim % (32 * size) == 0 and "ROWWISE" not in table.fused_params_text.upper():
        entry = {"sharding": "column_wise", "ranks": list(range(size))}
        found.append((entry, np.full(size, _SPLIT_PRICE**2 * work / size)))
    return found


def _entries(placed: Mapping[str, dict[str, Any]], names: Sequence[str], config: ShardingConfig) -> dict[str, Any]:
    """A whole `tables` block. The placed tables keep their other settings, and entries that they hide are left out."""
    entries = {}
    for name, place in placed.items():
        kept = config.table(name).model_dump(mode="json", exclude_defaults=True, exclude=PLACEMENT_KEYS)
        entries[glob.escape(name)] = place | kept
    match = Patterns.of(config.tables).first_match
    hidden = {match(name) for name in placed} - {match(name) for name in names if name not in placed}
    rest = {key: each for key, each in config.tables.items() if key not in hidden and key not in entries}
    return entries | {key: each.model_dump(mode="json", exclude_defaults=True) for key, each in rest.items()}


def formats(ranks: Sequence[RankFigures], specs: Mapping[str, TableSpec], config: ShardingConfig) -> list[Advice]:
    """The link is the limit where even the rank that waits least waits long, and for many bytes."""
    comm = config.comm.model_dump(exclude_defaults=True) | {"forward": "mx8", "backward": "mx4"}
    smaller, saved = ShardingConfig.model_validate({"comm": comm, "tables": config.tables}), 0.0
    for name, table in specs.items():
        new = smaller.comm_of(name)
        now, then = (
            sum(each.row_bytes(table.width) for each in pair)
            for pair in ((table.forward, table.backward), (new.forward_format, new.backward_format))
        )
        saved += (1 - then / now) * sum(rank.tables[name].sent_bytes["embeddings"] for rank in ranks)
    sent = {kind: sum(rank.sent_bytes[kind] for rank in ranks) for kind in ("embeddings", "dense")}
    candidates: list[tuple[str, str, float, dict[str, Any]]] = [
        ("embeddings", "wait", 0 if config.comm.lossy else saved, {"comm": comm}),
        ("dense", "wait_dense", sent["dense"] / 2 * (config.dense_comm == "fp32"), {"dense_comm": "bf16"}),
    ]
    found = []
    for kind, wait, fewer, lines in candidates:
        if fewer >= _FEWEST_BYTES * len(ranks):
            gain = min(rank.seconds.get(wait, 0) for rank in ranks) * fewer / sent[kind]
            if gain >= 2 * _SMALLEST_GAIN * max(rank.step_seconds for rank in ranks):  # since encoding takes time too
                what = "dense gradients" if kind == "dense" else kind
                found.append(Advice(f"All ranks wait for {what}, so send those in a lossy format", gain, lines))
    return found
