"""A run's folder, opened for use: its job, its best checkpoint and its vocabulary. It imports no torch."""

import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recplug.app.data.config import READING_KEYS, STREAMED
from recplug.app.data.dataset import Vocabulary
from recplug.app.data.mapping import with_preset_columns
from recplug.app.data.sources import table_rows
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import DenseOptimizer, Job, parse_override, with_value
from recplug.app.dlrm.migrations import original_vocabulary, stored_job
from recplug.app.dlrm.outputs import SUMMARY_FILE, Best, read_json
from recplug.app.dlrm.tables import pooled_order
from recplug.checkpoint.store import Location, Url, children, locate
from recplug.errors import ConfigError, InputError, quote

_TRAIN_KEYS = ("batch_size", "timeout_seconds")
_SETTABLE = (*(f"data.{key}" for key in READING_KEYS), *(f"train.{key}" for key in _TRAIN_KEYS), "metrics.group_by")


@dataclass(frozen=True)
class TrainedRun:
    folder: Location
    job: Job  # for scoring: in fp32 throughout, with no optimizer state, and with its tables left to the planner
    checkpoint: Location
    best: Best | None
    vocabulary: Vocabulary | None
    identity: dict[str, Any]
    tag: str  # tells this run from others, wherever its folder is moved
    finished: bool
    knows_its_files: bool  # how they are read, which an unfinished run of 0.1.0 does not

    def __str__(self) -> str:
        lacks = "" if self.knows_its_files else ", and has not stored data.verbatim or how its files are read"
        is_best = self.best and self.best.step == self.step
        score = f", the best, with a held-out NE of {self.best.scores.ne:.4f}" if self.best and is_best else ""
        return f"{self.checkpoint}{score}{'' if self.finished else ', of a run that has not finished'}{lacks}"

    @property
    def step(self) -> int:
        return run_folder.step_of(self.checkpoint)

    def check_samples(self, checksum: str, path: Path | None) -> None:
        if checksum != self.identity["samples"]:
            raise InputError(
                f"{path} is not the data that {self.folder} was trained on: its samples are {checksum}, and the "
                f"run's were {self.identity['samples']}"
            )

    def check_can_start(self, job: Job, out: Location | None) -> None:
        """Refuses a job that would write to this run, or in whose model its weights would mean something else."""
        here, there = (str(each.resolve() if isinstance(each, Path) else each) for each in (self.folder, out))
        if here == there:
            raise ConfigError(f"--init-from leaves {self.folder} as it is, so the new run needs another --out")
        old, new = _meaning(self.job, self.job), _meaning(job, self.job)
        may_grow = job.data.source == "files"  # a preset's features are fixed
        self._require_same(old, {key: each for key, each in new.items() if key in old or not may_grow})
        if self.knows_its_files:
            self._require_same({"data.verbatim": self.job.data.verbatim}, {"data.verbatim": job.data.verbatim})

    def check_same_optimizers(self, job: Job, tables: Iterable[str]) -> None:
        """Their state is taken over, so only their settings may differ."""
        stored, sharding, dense = self.identity, job.sharding_for(1), "train.optimizer.name"
        old: dict[str, str] = {dense: stored.get(dense, DenseOptimizer().name)}
        new: dict[str, str] = {dense: job.train.optimizer.name}
        # The identity has a null under this key if the tables took the dense layers' optimizer.
        shared = old[dense] if "sharding.optimizer" in stored else stored.get("sharding.optimizer.name", "sgd")
        assert sharding.optimizer
        for name in self.job.data.tables if job.data.source == "files" else tables:
            key = f"the optimizer of table {name}"
            old[key] = stored.get(f"sharding.tables.{name}.name", shared)
            new[key] = sharding.table(name).optimizer.name or sharding.optimizer.name
        self._require_same(old, new)

    def _require_same(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for key in {**old, **new}:
            if old.get(key) != new.get(key):
                raise ConfigError(
                    "--init-from can add features and labels, and needs the rest of the model and the kinds of "
                    f"optimizer to stay, but {key} is {old.get(key, 'absent')} in {self.folder}, and "
                    f"{new.get(key, 'absent')} in this job"
                )


def open_run(
    given: str | Location, overrides: Iterable[str] = (), trained_on: Path | None = None, step: int | None = None
) -> TrainedRun:
    """With the checkpoint of `step`, or else the best, or else the latest.

    `trained_on` is the data of a `ratings` run that has stored no vocabulary.
    """
    folder = locate(given)
    try:
        files = {path.name for path in children(folder)}
        if run_folder.JOB_FILE not in files:
            raise ConfigError(f"{folder} is not a run's folder, since it has no job.json; give `recplug train`'s --out")
        stored, saved = read_json(folder / run_folder.JOB_FILE), run_folder.checkpoints(folder)
        if stored["run"]["command"] != "train" or not saved:
            raise ConfigError(
                f"{folder} has no checkpoint, and so no model; `recplug train` saves one unless "
                "train.checkpoint_every is 0"
            )
        by_step, best = {run_folder.step_of(each): each for each in saved}, run_folder.read_best(folder)
        if step is not None and step not in by_step:
            raise ConfigError(f"--step {step}: {folder} has checkpoints of the steps {', '.join(map(str, by_step))}")
        checkpoint, finished = by_step[step or (best.step if best else max(by_step))], SUMMARY_FILE in files
        block = stored_job(stored, folder, finished)
        job = _for_scoring(block, overrides, f"the job of {folder}")
        if isinstance(folder, Url):
            folder.limit_silence(job.train.timeout_seconds)
        tag = f"run {zlib.crc32(json.dumps(stored['run'], sort_keys=True).encode()):08x}{_step_tag(step)}"
        run = TrainedRun(folder, job, checkpoint, best, None, stored["run"], tag, finished, finished or "job" in stored)
        if job.data.source == "ratings" and run_folder.VOCABULARY_FILE in files:
            run = replace(run, vocabulary=Vocabulary.from_content(read_json(folder / run_folder.VOCABULARY_FILE)))
    except OSError as error:
        raise InputError(f"cannot read the run in {folder}: {error}") from None
    except (KeyError, TypeError) as error:
        raise InputError(f"the run in {folder} is damaged: a JSON file of it has no proper {error}") from None
    if job.data.source == "ratings" and not run.vocabulary:
        return replace(run, vocabulary=original_vocabulary(folder, job.data, trained_on, run.check_samples))
    if trained_on:
        raise ConfigError(f"{folder} has all that turns its ids into rows; leave --trained-on out")
    return run


def open_parent(
    given: str, trained_on: Path | None, step: int | None, job: Job, out: Location | None, overwrite: bool
) -> TrainedRun:
    """The run of --init-from. If that is gone, a job that resumes in `out` has all that it needs there."""
    try:
        parent = open_run(given, trained_on=trained_on, step=step)
    except ConfigError:
        with suppress(ConfigError):
            if (
                out
                and not overwrite
                and (tag := (own := open_run(out)).identity.get(run_folder.INIT_FROM))
                and tag.endswith(_step_tag(step))
            ):
                return replace(own, tag=tag)
        raise
    parent.check_can_start(job, out)
    return parent


def _step_tag(step: int | None) -> str:
    return f", step {step}" if step else ""


def _for_scoring(job: dict[str, Any], overrides: Iterable[str], origin: str) -> Job:
    block: dict[str, Any] = {key: job[key] for key in ("data", "model", "metrics") if key in job}
    block["train"] = {key: value for key, value in job["train"].items() if key in (*_TRAIN_KEYS, "micro_batches")}
    block["train"]["optimizer"] = {"name": "sgd"}
    block["sharding"] = {"output_order": job.get("sharding", {}).get("output_order", ())}
    for keys, value in map(parse_override, overrides):
        if ".".join(keys) not in _SETTABLE:
            raise ConfigError(
                f"a trained run cannot change {quote('.'.join(keys))}; --set takes {', '.join(_SETTABLE)}"
            )
        block = with_value(block, keys, value, "--set")
    # The window plays no part in an evaluation, but has to hold any batch.
    return Job.parse(with_value(block, ["metrics", "window"], 2**62, origin), origin)


def _meaning(job: Job, old: Job) -> dict[str, Any]:
    """By key, all that decides what a weight of `old` stands for in `job`.

    A column may be renamed, and so may an only label. A managed table may grow.
    """
    data, known = with_preset_columns(job.data), with_preset_columns(old.data).features
    order = [name for name in pooled_order(job, data.tables) if name in known]
    labels = data.labels if len(data.labels) > 1 or len(old.data.labels) > 1 else ()
    rows = {} if data.source not in STREAMED else table_rows(data)
    tables = {
        f"table {name}": "managed" if entry.managed else f"hashed into {rows.get(name, entry.rows):,} rows"
        for name, entry in data.tables.items()
    }
    return {
        "data.source": data.source,
        **{f"data.label.{name}": "a label" for name in labels or old.data.labels},
        **{f"data.dense.{name}": entry.transform for name, entry in data.dense.items()},
        **tables,
        **{f"the table of {name}": table for name, table in data.shared.items()},
        **{f"the pooling of {name}": "mean" if name in data.means else "sum" for name in data.features},
        **(
            {"the order of the features": order}
            if data.source in STREAMED
            else {"sharding.output_order": list(job.sharding.output_order)}
        ),
        "data.bag_sizes": data.bag_tables,
        **{f"model.{key}": value for key, value in job.model.model_dump(mode="json").items()},
    }
