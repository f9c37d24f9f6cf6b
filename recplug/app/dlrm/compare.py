"""Trains a job and its fp32 twin seed by seed, and turns their differences into an interval and a verdict."""

import io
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
from recplug.app.dlrm.outputs import PLOT_FILE, SEEDS_TO_ADVISE, SUMMARY_FILE, Comparison, Report, Summary, write_json
from recplug.app.runner.environment import rank_device
from recplug.checkpoint.store import Location, write_whole
from recplug.config import ShardingConfig
from recplug.errors import ConfigError

_CONFIDENCE = 0.95
_POWER = 0.8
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

    @property
    def fp32_wire_bytes(self) -> int:
        """The twin's, for as many samples as the job trained on: train.patience may stop them at different steps."""
        return self.fp32.summary.wire_bytes * self.job.summary.train_samples // self.fp32.summary.train_samples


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
        more_seeds_interval=verdict.more_seeds_interval,
        budget_percent=budget_percent,
        ne_gap_percent=ne.mean,
        ne_gap_interval=(ne.low, ne.high),
        auc_gap=auc.mean,
        auc_gap_interval=(auc.low, auc.high),
        wire_bytes=sum(each.wire_bytes for each in jobs) // len(pairs),
        fp32_wire_bytes=sum(pair.fp32_wire_bytes for pair in pairs) // len(pairs),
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
    more_seeds: int | None = None  # when undecided, if the seeds support any advice
    more_seeds_interval: tuple[int, int] | None = None


def estimate(gaps: Sequence[float]) -> Estimate:
    """Student's t interval of the mean."""
    mean, margin = float(np.mean(gaps)), float(stats.t.ppf((1 + _CONFIDENCE) / 2, len(gaps) - 1) * stats.sem(gaps))
    return Estimate(mean, mean - margin, mean + margin)


def judge(gaps: Sequence[float], budget: float) -> Verdict:
    """While the interval holds the budget, no number of seeds is sure to decide, since the true gap may be just that.

    So the advice rests on the spread alone: it is the number that would most likely show a gap of 0 to be within.
    """
    _, low, high = estimate(gaps)
    if high <= budget:
        return Verdict("within")
    if low > budget:
        return Verdict("over")
    if len(gaps) < SEEDS_TO_ADVISE or low > 0:
        return Verdict("undecided")
    freedom, counts = len(gaps) - 1, np.arange(len(gaps), _MOST_SEEDS)
    margins = sum(stats.t.ppf(each, counts - 1) for each in ((1 + _CONFIDENCE) / 2, _POWER)) / np.sqrt(counts)
    spreads = np.std(gaps, ddof=1) * np.sqrt(freedom / np.array([freedom, *stats.chi2.interval(_CONFIDENCE, freedom)]))
    more, most, fewest = (int((spread * margins > budget).sum()) for spread in spreads)
    return Verdict("undecided", more, (fewest, most)) if more and most < len(counts) else Verdict("undecided")


def _plot_curves(pairs: Sequence[Pair]) -> bytes:
    """The learning curves of the job and its twin, as a PNG file's content."""
    runs = [[pair.job for pair in pairs], [pair.fp32 for pair in pairs]]
    steps = min((list(run.losses) for own in runs for run in own), key=len)  # train.patience may stop some earlier
    job, twin = (np.array([[run.losses[step] for step in steps] for run in own]) for own in runs)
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
