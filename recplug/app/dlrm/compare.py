"""Trains a job and its fp32 twin seed by seed, and turns their differences into an interval and a verdict."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Literal, NamedTuple

import numpy as np
import torch.distributed as dist
from matplotlib.figure import Figure
from scipy import stats

from recplug.app.data.dataset import Dataset
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.loop import run_job
from recplug.app.dlrm.model import plan_job
from recplug.app.dlrm.outputs import PLOT_FILE, SUMMARY_FILE, Comparison, Report, Summary, write_json
from recplug.app.runner.environment import rank_device
from recplug.checkpoint.store import Location, write_whole
from recplug.config import ShardingConfig
from recplug.errors import ConfigError

_CONFIDENCE = 0.95
_MOST_SEEDS = 100_000


class Run(NamedTuple):
    summary: Summary
    losses: dict[int, float]  # in training, by step


class Pair(NamedTuple):
    seed: int
    job: Run
    fp32: Run

    @property
    def ne_gap_percent(self) -> float:
        return 100 * (self.job.summary.ne / self.fp32.summary.ne - 1)

    @property
    def auc_gap(self) -> float:
        return self.job.summary.auc - self.fp32.summary.auc


def train_pairs(job: Job, dataset: Dataset, seeds: int, out: Location, show: Callable[[Pair], None]) -> list[Pair]:
    """Runs on every rank. Rank 0 writes each run's outputs under `out`, and calls `show`."""
    configs = _twins(job, dataset)
    pairs = []
    for seed in range(job.train.seed, job.train.seed + seeds):
        runs = {}
        for name in sorted(configs, reverse=seed % 2 == 1):  # in turns, so that neither always runs on warm caches
            changes = {
                "sharding": configs[name],
                "train": job.train.model_copy(update={"seed": seed, "checkpoint_every": 0}),
            }
            runs[name] = _run(job.model_copy(update=changes), dataset, out / f"seed-{seed}" / name)
        pairs.append(Pair(seed, **runs))
        if dist.get_rank() == 0:
            show(pairs[-1])
    return pairs


def _twins(job: Job, dataset: Dataset) -> dict[str, ShardingConfig]:
    """Both get the job's plan, since the planner would place fp32 tables differently."""
    report = plan_job(job, dist.get_world_size(), rank_device().type, dataset)
    asked = any(job.sharding.comm_of(name).lossy for name in dataset.table_rows)
    if asked and all(each.table.forward.name == each.table.backward.name == "fp32" for each in report.tables):
        raise ConfigError("every table with a lossy format is data_parallel, so none is used; place some table_wise")
    placed = report.as_config()

    def plain(block: dict) -> dict:
        return {key: value for key, value in block.items() if key not in ("comm", "dedup", "dense_comm")}

    twin = plain(placed) | {"dedup": False, "tables": {name: plain(entry) for name, entry in placed["tables"].items()}}
    return {"job": ShardingConfig.model_validate(placed), "fp32": ShardingConfig.model_validate(twin)}


def _run(job: Job, dataset: Dataset, out: Location) -> Run:
    reports: list[Report] = []
    summary = run_job(job, dataset, out, reports.append)
    return Run(summary, {report.step: report.values["loss"] for report in reports if report.phase == "train"})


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
    write_whole(out / PLOT_FILE, _plot_curves(pairs))


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class Verdict(NamedTuple):
    outcome: Literal["within", "over", "undecided"]
    more_seeds: int | None = None  # when undecided; None if the mean is so near the budget that none would do


def estimate(gaps: Sequence[float]) -> Estimate:
    """Student's t interval of the mean."""
    mean, margin = float(np.mean(gaps)), float(_margin(gaps, len(gaps)))
    return Estimate(mean, mean - margin, mean + margin)


def judge(gaps: Sequence[float], budget: float) -> Verdict:
    mean, low, high = estimate(gaps)
    if high <= budget:
        return Verdict("within")
    if low > budget:
        return Verdict("over")
    # The count at which the interval would clear the budget, if the mean and the spread stayed as they are.
    counts = np.arange(len(gaps) + 1, _MOST_SEEDS)
    enough = counts[_margin(gaps, counts) < math.fabs(budget - mean)]
    return Verdict("undecided", int(enough[0]) - len(gaps) if len(enough) else None)


def _margin(gaps: Sequence[float], count: int | np.ndarray) -> np.ndarray:
    return stats.t.ppf((1 + _CONFIDENCE) / 2, count - 1) * np.std(gaps, ddof=1) / np.sqrt(count)


def _plot_curves(pairs: Sequence[Pair]) -> bytes:
    """The learning curves of the job and its twin, as a PNG file's content."""
    steps = list(pairs[0].job.losses)
    job, twin = (np.array([list(getattr(pair, name).losses.values()) for pair in pairs]) for name in ("job", "fp32"))
    figure = Figure(figsize=(7, 6), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    curves.plot(steps, twin.mean(axis=0), ".-", label="fp32")
    curves.plot(steps, job.mean(axis=0), ".--", label="job")
    curves.set(title=f"Mean of {len(pairs)} seeds", ylabel="training loss")
    curves.legend()
    # The curves all but coincide, so their difference gets a panel of its own.
    mean, low, high = np.array([estimate(each) for each in (100 * (job / twin - 1)).T]).T
    gaps.axhline(0, color="grey")
    gaps.plot(steps, mean, ".-", color="C1")
    gaps.fill_between(steps, low, high, color="C1", alpha=0.25)
    gaps.set(xlabel="step", ylabel="job over fp32, %, with 95% interval")
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
