"""From a job's `data:` block to its samples."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from recplug.data.config import STREAMED, Data
from recplug.data.dataset import Dataset, InMemory
from recplug.data.log import Log
from recplug.data.mapping import ColumnMapping
from recplug.data.ratings import read_ratings
from recplug.data.scan import ReaderGroup, scan
from recplug.data.synthetic import make_bag_clicks, make_clicks
from recplug.errors import ConfigError, InputError

Source = InMemory | Log
Checked = TypeVar("Checked", bound=Dataset)

_ALONE = ReaderGroup()


def table_rows(config: Data) -> dict[str, int]:
    """A log's sizes are in the config, so its files, which may hold a terabyte, are not read."""
    if config.bag_sizes:
        return config.bag_tables
    return (ColumnMapping(config) if config.source in STREAMED else open_source(config)).table_rows


def open_source(config: Data) -> Source:
    """Loads an in-memory source, or finds a log's files and checks its first rows. It needs no process group."""
    if config.source == "synthetic":
        return _checked(make_bag_clicks(config) if config.bag_sizes else make_clicks(config.samples), config)
    if config.path is None:
        raise ConfigError(f"data.source is {config.source}, which needs a path; give --data PATH or set data.path")
    path = Path(os.path.expanduser(config.path))  # which, unlike Path's own, leaves an unknown user as it is
    return _checked(read_ratings(path, config), config) if config.source == "ratings" else Log(path, config)


def load_dataset(
    source: Source | Data, group: ReaderGroup = _ALONE, progress: Callable[[float], None] = lambda done: None
) -> Dataset:
    """A collective, which checks every row. `progress` is called with the fraction of a log that is done."""
    source = open_source(source) if isinstance(source, Data) else source
    return _checked(scan(source, group, progress), source.config) if isinstance(source, Log) else source


def _checked(dataset: Checked, config: Data) -> Checked:
    for part, rows in zip(("training", "evaluation"), dataset.split(config.eval_fraction), strict=True):
        if len(labels := dataset.stats.labels_in(rows)) < 2:
            found = f"only the label {labels[0]}" if labels else "no samples"
            raise InputError(
                f"{dataset.description}: the {part} part has {found}{' with weight' if config.weight else ''}, and it "
                "needs both labels; give more data, or change data.eval_fraction"
            )
    return dataset
