"""Trains a job and its fp32 twin, seed by seed."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from recplug.checkpoint.store import Location
from recplug.config import ShardingConfig
from recplug.data.dataset import Dataset
from recplug.dlrm.config import Job
from recplug.dlrm.loop import run_job
from recplug.dlrm.outputs import Report, Summary
from recplug.dlrm.plan import plan_job
from recplug.errors import ConfigError
from recplug.runner.environment import rank_device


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
    report = plan_job(job, dist.get_world_size(), rank_device().type, dataset.table_rows)
    asked = any(job.sharding.comm_of(name).lossy for name in dataset.table_rows)
    if asked and all(each.table.forward.name == each.table.backward.name == "fp32" for each in report.tables):
        raise ConfigError("every table with a lossy format is data_parallel, so none is used; place some table_wise")
    placed = report.as_config()

    def plain(block: dict) -> dict:
        return {key: value for key, value in block.items() if key not in ("comm", "dedup", "dense_comm")}

    twin = plain(placed) | {"tables": {name: plain(entry) for name, entry in placed["tables"].items()}}
    return {"job": ShardingConfig.model_validate(placed), "fp32": ShardingConfig.model_validate(twin)}


def _run(job: Job, dataset: Dataset, out: Location) -> Run:
    reports: list[Report] = []
    summary = run_job(job, dataset, out, reports.append)
    return Run(summary, {report.step: report.values["loss"] for report in reports if report.phase == "train"})
