"""A comparison's summary, and the files that it leaves."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from recplug.checkpoint.store import Location, write_whole
from recplug.dlrm.compare.pairs import Pair
from recplug.dlrm.compare.plot import plot_curves
from recplug.dlrm.compare.verdict import estimate, judge
from recplug.dlrm.outputs import SUMMARY_FILE, write_json

PLOT_FILE = "curves.png"


@dataclass(frozen=True)
class Comparison:
    """The content of summary.json. docs/accuracy.md describes every key."""

    verdict: str
    more_seeds: int | None
    budget_percent: float
    ne_gap_percent: float
    ne_gap_interval: tuple[float, float]
    auc_gap: float
    auc_gap_interval: tuple[float, float]
    wire_bytes: int
    fp32_wire_bytes: int
    samples_per_second: float
    fp32_samples_per_second: float
    seeds: list[dict[str, Any]]


def summarize(pairs: Sequence[Pair], budget_percent: float) -> Comparison:
    gaps = [pair.ne_gap_percent for pair in pairs]
    verdict, ne, auc = judge(gaps, budget_percent), estimate(gaps), estimate([pair.auc_gap for pair in pairs])
    jobs, twins = [pair.job.summary for pair in pairs], [pair.fp32.summary for pair in pairs]
    return Comparison(
        verdict=verdict.outcome,
        more_seeds=verdict.more_seeds,
        budget_percent=budget_percent,
        ne_gap_percent=ne.mean,
        ne_gap_interval=(ne.low, ne.high),
        auc_gap=auc.mean,
        auc_gap_interval=(auc.low, auc.high),
        wire_bytes=sum(each.wire_bytes for each in jobs) // len(pairs),
        fp32_wire_bytes=sum(each.wire_bytes for each in twins) // len(pairs),
        samples_per_second=float(np.median([each.samples_per_second for each in jobs])),
        fp32_samples_per_second=float(np.median([each.samples_per_second for each in twins])),
        seeds=[
            {"seed": pair.seed, "ne": job.ne, "fp32_ne": twin.ne, "auc": job.auc, "fp32_auc": twin.auc}
            for pair, job, twin in zip(pairs, jobs, twins, strict=True)
        ],
    )


def write(comparison: Comparison, pairs: Sequence[Pair], out: Location) -> None:
    write_json(asdict(comparison), out / SUMMARY_FILE)
    write_whole(out / PLOT_FILE, plot_curves(pairs))
