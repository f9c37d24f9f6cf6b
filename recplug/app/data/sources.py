"""From a job's `data:` block to its samples."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from recplug.app.data.config import STREAMED, Data
from recplug.app.data.dataset import Dataset, InMemory, Vocabulary
from recplug.app.data.log import Log, ReaderGroup, StreamedLog, scan
from recplug.app.data.mapping import ColumnMapping
from recplug.app.data.ratings import RatingsMapping, ratings_to_score, read_ratings
from recplug.app.data.synthetic import make_clicks
from recplug.errors import ConfigError, InputError

Source = InMemory | Log
_Checked = TypeVar("_Checked", bound=Dataset)

_ALONE = ReaderGroup()


def table_rows(config: Data) -> dict[str, int]:
    """A log's sizes are in the config, so its files, which may hold a terabyte, are not read."""
    if config.bag_sizes:
        return config.bag_tables
    return (ColumnMapping(config) if config.source in STREAMED else open_source(config)).table_rows


def open_source(config: Data, earlier: Vocabulary | None = None, group_by: str | None = None) -> Source:
    """Loads an in-memory source, or finds a log's files and checks its first rows. It needs no process group."""
    if config.source == "synthetic":
        return _checked(make_clicks(config, group_by), config)
    if config.path is None:
        raise ConfigError(f"data.source is {config.source}, which needs a path; give --data PATH or set data.path")
    if config.source == "ratings":
        return _checked(read_ratings(expanded(config.path), config, earlier, group_by), config)
    return open_log(config.path, config, group_by=group_by)


def open_log(
    path: Path,
    config: Data,
    vocabulary: Vocabulary | None = None,
    labelled: bool = True,
    keep: tuple[str, ...] = (),
    group_by: str | None = None,
) -> Log:
    """Any files with the columns of `config`, to be streamed. `ratings` need their run's vocabulary."""
    if config.source == "synthetic":
        raise ConfigError("the run was trained on synthetic samples, so its model has no columns to read from a file")
    if vocabulary is None:
        return Log(expanded(path), config, ColumnMapping(config, labelled, group_by), keep)
    path, vocabulary = ratings_to_score(expanded(path), config, vocabulary)
    return Log(path, config, RatingsMapping(config, vocabulary, labelled, group_by), keep)


def open_validation(config: Data, source: Source, group_by: str | None = None) -> Log | None:
    vocabulary = source.vocabulary if isinstance(source, InMemory) else None
    return open_log(config.eval_path, config, vocabulary, group_by=group_by) if config.eval_path else None


def expanded(path: Path) -> Path:
    return Path(os.path.expanduser(path))  # which, unlike Path's own, leaves an unknown user as it is


def load_dataset(
    source: Source | Data,
    group: ReaderGroup = _ALONE,
    progress: Callable[[float], None] = lambda done: None,
    validation: Log | None = None,
) -> Dataset:
    """A collective, which checks every row. `progress` is called with the fraction of a log that is done."""
    if isinstance(config := source, Data):
        validation = open_validation(config, source := open_source(config))
    assert not isinstance(source, Data)
    held_out = load_validation(validation, group, progress) if validation else None
    files = held_out.files if held_out else {}
    dataset = _checked(scan(source, group, progress, files), source.config) if isinstance(source, Log) else source
    for key, path in dataset.files.items():
        if key in files:
            raise InputError(
                f"{files[key]}, at data.eval_path, has the samples of {path}, which are trained on; hold other rows "
                "out, or use data.eval_fraction in its place"
            )
    dataset.validation = held_out
    return dataset


def load_validation(log: Log, group: ReaderGroup, progress: Callable[[float], None]) -> StreamedLog:
    """A collective, which checks a log of which every row is evaluated."""
    dataset = scan(log, group, progress)
    _require_both_labels(dataset, range(dataset.stats.count), log.config, "the data to evaluate", "give more of it")
    return dataset


def _checked(dataset: _Checked, config: Data) -> _Checked:
    training, evaluation = dataset.split(config.eval_fraction)
    fix = "give more data, or change data.eval_fraction"
    _require_both_labels(dataset, training, config, "the training part", fix)
    if config.eval_fraction:
        _require_both_labels(dataset, evaluation, config, "the evaluation part", fix)
    return dataset


def _require_both_labels(dataset: Dataset, rows: range, config: Data, part: str, fix: str) -> None:
    for index, name in enumerate(config.labels):
        if len(values := dataset.stats.values_in(rows, index)) < 2:
            found = f"only the label {values[0]}" if values else "no samples"
            found += " with weight" * bool(config.weight) + f" for {name!r}" * (len(config.label) > 1)
            if name in config.label and (positive := config.label[name].positive):
                fix = f"check that `positive: {list(positive)}` is spelled as in the data, {fix}"
            raise InputError(f"{dataset.description}: {part} has {found}, and it needs both labels; {fix}")
