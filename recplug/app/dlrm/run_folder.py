"""A job's folder: which job it belongs to, who writes to it, and its checkpoints. It imports no torch."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recplug.app.data.config import READING_KEYS
from recplug.app.data.dataset import Dataset, Vocabulary
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.outputs import SUMMARY_FILE, Best, Evaluation, read_json, write_json
from recplug.checkpoint.folder import MANIFEST, prune
from recplug.checkpoint.lock import LOCK_FILE, FolderBusy, WriterLock
from recplug.checkpoint.store import Location, children
from recplug.config import STEPPING_KEYS
from recplug.errors import ConfigError, InputError

INIT_FROM = "--init-from"  # the key under which a run's identity names the one that it started from
CURVES = "tensorboard"
JOB_FILE = "job.json"
BEST_FILE = "best.json"
VOCABULARY_FILE = "vocabulary.json"
_CHECKPOINTS = "checkpoints"
_STEP = re.compile(r"step-(\d+)")
OUTPUTS = (_CHECKPOINTS, CURVES, SUMMARY_FILE, BEST_FILE, VOCABULARY_FILE, JOB_FILE)


def identity(job: Job, dataset: Dataset, command: str, init_from: str | None = None) -> dict[str, Any]:
    """What makes a run the same run, by dotted key. Its placement, its ranks and its precautions may change."""
    free = {
        "data": {"path", "eval_path", *READING_KEYS},
        "train": {"eval_every", "patience", "checkpoint_every", "keep_checkpoints", "timeout_seconds", "micro_batches"},
    }
    block = job.model_dump(mode="json", exclude={**free, "sharding": True}, exclude_defaults=True)
    # The order of the columns is that of the model's inputs and logits.
    blocks = "label", "dense", "ids", "multi_hot"
    columns = {f"data.{key}": list(names) for key in blocks if (names := getattr(job.data, key))}
    comms = {name: job.sharding.comm_of(name).model_dump(exclude_defaults=True) for name in dataset.table_rows}
    given = job.sharding.optimizer
    optimizer = given.model_dump(exclude_defaults=True, exclude=STEPPING_KEYS) if given and given.chooses else None
    own = {
        name: job.sharding.table(name).optimizer.model_dump(exclude_none=True, exclude=STEPPING_KEYS)
        | ({"max_gradient": bound} if (bound := job.sharding.max_gradient_of(name)) else {})
        for name in dataset.table_rows
    }
    block["sharding"] = {"optimizer": optimizer, "comm": comms, "tables": own}
    block["sharding"] |= job.sharding.model_dump(
        mode="json", include={"dense_comm", "output_order"}, exclude_defaults=True
    )
    block |= {INIT_FROM: init_from} if init_from else {}
    return {"command": command, **columns, "samples": dataset.stats.checksum, **_flat(block)}


def _flat(block: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in block.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def make(folder: Location) -> None:
    """Makes the folder if need be, and proves that it can be written before any time goes into training."""
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".recplug-{uuid.uuid4().hex}").write_bytes(b"")
        probe.unlink()


def acquire(lock: WriterLock, folder: Location) -> None:
    make(folder)
    with _explained(folder):
        lock.acquire()


def check_shared(folder: Location) -> None:
    """On any rank, once rank 0 has the folder's lock."""
    with _explained(folder):
        if not (folder / LOCK_FILE).exists():
            raise ConfigError(
                f"the ranks do not share {folder}, and each would save its part of a checkpoint in a place of its "
                "own; choose an --out that all of them see, or set train.checkpoint_every=0"
            )


@contextmanager
def _explained(folder: Location) -> Iterator[None]:
    try:
        yield
    except FolderBusy as error:
        raise ConfigError(f"{error}; wait for it to end, or choose another --out") from None
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"cannot write to the folder {folder}: {cause}; choose another with --out") from None


def claim(
    folder: Location,
    run: dict[str, Any],
    overwrite: bool = False,
    job: Job | None = None,
    vocabulary: Vocabulary | None = None,
) -> None:
    """Marks the folder as this run's, unless it holds the outputs of anything else, and stores how to use its model."""
    if any(path.name in OUTPUTS for path in children(folder)):
        try:
            found = dict(json.loads((folder / JOB_FILE).read_bytes())["run"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"{folder} holds outputs that no recplug job has claimed; choose another --out") from None
        if overwrite:
            _clear(folder)
        elif found != run:
            key = next(key for key in {**found, **run} if found.get(key, ...) != run.get(key, ...))
            both_train = found.get("command") == run["command"] == "train"
            going_on = f", with --init-from {folder} to go on from its weights" if both_train else ""
            raise ConfigError(
                f"{folder} holds another job, whose {key} is {found.get(key, 'the default')}, not "
                f"{run.get(key, 'the default')}; choose another --out{going_on}, or pass --overwrite to delete it"
            )
    write_json({"run": run, "job": job and _from_anywhere(job)}, folder / JOB_FILE)
    if vocabulary:
        write_json(vocabulary.content(), folder / VOCABULARY_FILE, indent=None)


def _from_anywhere(job: Job) -> dict[str, Any]:
    block = job.model_dump(mode="json")
    for key in ("path", "eval_path"):
        block["data"][key] = block["data"][key] and os.path.abspath(os.path.expanduser(block["data"][key]))
    return block


def _clear(folder: Location) -> None:
    """Removes what a job wrote, and nothing else."""
    (folder / BEST_FILE).unlink(missing_ok=True)
    for path in _step_folders(folder):
        _remove(path)
    logs = [path for path in children(folder / CURVES) if path.name.startswith("events.out.tfevents.")]
    for path in (*logs, folder / SUMMARY_FILE, folder / VOCABULARY_FILE):
        path.unlink(missing_ok=True)


def _remove(checkpoint: Location) -> None:
    if isinstance(checkpoint, Path) and checkpoint.is_symlink():  # what it points to is the user's
        checkpoint.unlink()
        return
    (checkpoint / MANIFEST).unlink(missing_ok=True)  # first, so that a half-removed one is no checkpoint
    prune(checkpoint)  # which spares the data of a save that has taken effect meanwhile
    (checkpoint / LOCK_FILE).unlink(missing_ok=True)
    with suppress(OSError):  # it holds somebody else's files, or is only a prefix
        checkpoint.rmdir()


def checkpoint_at(folder: Location, step: int) -> Location:
    return folder / _CHECKPOINTS / f"step-{step:09}"


def checkpoints(folder: Location) -> list[Location]:
    """The complete ones, oldest first."""
    return [path for path in _step_folders(folder) if (path / MANIFEST).exists()]


def step_of(checkpoint: Location) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_best(folder: Location) -> Best | None:
    """None if the run has stored no evaluation, or the user has removed that checkpoint."""
    if not (path := folder / BEST_FILE).exists():
        return None
    content = read_json(path)
    try:
        best = Best(content["step"], Evaluation.from_content(content), content["held_out"])
        return best if (checkpoint_at(folder, best.step) / MANIFEST).exists() else None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None


def drop_old_checkpoints(folder: Location, keep: int, best: Best | None) -> None:
    """`best` is recorded first, and has to have its checkpoint, so that a kill leaves the run one best model."""
    kept = checkpoints(folder)[-keep:]
    if best:
        write_json(best.content(), folder / BEST_FILE)
        kept.append(checkpoint_at(folder, best.step))
    else:
        (folder / BEST_FILE).unlink(missing_ok=True)
    for path in _step_folders(folder):
        if path not in kept:
            _remove(path)


def _step_folders(folder: Location) -> list[Location]:
    return [path for path in children(folder / _CHECKPOINTS) if _STEP.fullmatch(path.name)]
