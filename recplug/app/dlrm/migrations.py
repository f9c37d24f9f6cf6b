"""What earlier releases stored in a run's folder, as this one needs it. It imports no torch."""

import filecmp
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from recplug.app.data.config import Data
from recplug.app.data.dataset import Vocabulary
from recplug.app.data.files.reader import find_files
from recplug.app.data.ratings import read_ratings
from recplug.app.data.sources import expanded, open_log
from recplug.app.dlrm.outputs import SUMMARY_FILE, read_json
from recplug.app.runner.errors import JobError
from recplug.checkpoint.folder import read_manifest
from recplug.checkpoint.store import Location
from recplug.errors import ConfigError, InputError

STATE_VERSION = 5
_COLUMN_BLOCKS = ("dense", "ids", "multi_hot")


def job_state(extra: dict[str, Any], folder: Location) -> dict[str, Any]:
    """A checkpoint's job state, in the current version.

    Version 2 has `evictions` only with managed tables. Up to version 3, `sent` has only embeddings and ids. Up to
    version 4 there is no `micro_batches` or `recent`, and managed tables are MCH's, whose ids count as seen at a load.
    """
    if (version := extra.get("version")) not in range(2, STATE_VERSION + 1):
        raise JobError(f"{folder} has job state of version {version}, and this recplug reads 2 to {STATE_VERSION}")
    sent = {"sent": (*extra["sent"], 0, 0, 0, 0)} if version in (2, 3) else {}
    return {"evictions": {}, "micro_batches": None, "recent": []} | extra | sent


def lacks_counts_of_steps(checkpoint: Location) -> bool:
    """0.1.0 did not save the count behind the tables' bias correction. In a job, it is the job's step."""
    return bool(read_manifest(checkpoint)["format_version"] == 1)


def check_held_out(checkpoint: Location, config: Data, vocabulary: Vocabulary | None, files: Iterable[Path]) -> None:
    """0.1.0 and 0.2.0 trained on all at data.path, even the `files` at data.eval_path.

    The training data may be huge or gone, so it is not scanned, and only a copy with the same bytes is found.
    """
    trained_on: list[Path] = []
    if config.path and read_manifest(checkpoint)["format_version"] <= 2:
        with suppress(InputError):
            trained_on = find_files(expanded(config.path))[0]
            if vocabulary:  # of such a folder, only the ratings are trained on
                trained_on = open_log(config.path, config, vocabulary).paths
    sizes = {path: path.stat().st_size for path in trained_on if path.is_file()}
    for file in files:
        size = file.stat().st_size
        for path in (path for path, own in sizes.items() if own == size):
            if path.samefile(file) or filecmp.cmp(path, file, shallow=False):
                raise InputError(
                    f"{file}, at data.eval_path, is not held out: the recplug that made this run also trained on "
                    f"{path}, so the scores would be too high; give --data with rows that it has not seen"
                )


def stored_job(stored: dict[str, Any], folder: Location, finished: bool) -> dict[str, Any]:
    """The job config, from the content of job.json. 0.1.0 kept it only in the summary, which a stopped run lacks."""
    job: dict[str, Any] | None = stored.get("job")
    return job or (read_json(folder / SUMMARY_FILE)["job"] if finished else _job_of(stored["run"]))


def _job_of(identity: dict[str, Any]) -> dict[str, Any]:
    """The data and model blocks, from their dotted keys. Only a dense column's name can have a dot."""
    data: dict[str, Any] = {kind: {name: {} for name in identity.get(f"data.{kind}", ())} for kind in _COLUMN_BLOCKS}
    job: dict[str, Any] = {"data": data, "model": {}, "train": {}}
    for dotted, value in identity.items():
        block, _, key = dotted.partition(".")
        kind, _, below = key.partition(".")
        if block == "data" and kind in _COLUMN_BLOCKS:
            if below:
                name, _, setting = below.rpartition(".")
                data[kind][name][setting] = value
        elif block in job and not below:
            job[block][key] = value
    return job


def original_vocabulary(
    folder: Location, config: Data, trained_on: Path | None, check_samples: Callable[[str, Path], None]
) -> Vocabulary | None:
    """0.1.0 stored no vocabulary.json, so a `ratings` run's vocabulary is made again from its data."""
    if trained_on is None:
        where = f", which was {config.path}" if config.path else ""
        raise ConfigError(
            f"{folder} is a `ratings` run of recplug 0.1.0, which stored no vocabulary; pass --trained-on with the "
            f"folder that it was trained on{where}"
        )
    dataset = read_ratings(expanded(trained_on), config)
    check_samples(dataset.stats.checksum, trained_on)
    return dataset.vocabulary
