"""The sources of samples. None of them imports torch, so a bad file is reported before any rank starts."""

import numpy as np

from recplug.errors import ConfigError, InputError
from recplug.jobs.config import Data
from recplug.jobs.data.criteo import criteo_tables, read_criteo
from recplug.jobs.data.ratings import read_ratings
from recplug.jobs.data.samples import Dataset
from recplug.jobs.data.synthetic import make_clicks


def table_rows(config: Data) -> dict[str, int]:
    """Criteo's sizes are in the config, so its log, which may be a terabyte, is not read."""
    return criteo_tables(config.hash_rows) if config.source == "criteo" else load_dataset(config).table_rows


def load_dataset(config: Data) -> Dataset:
    if config.source == "synthetic":
        dataset = make_clicks(config.samples)
    elif config.path is None:
        raise ConfigError(f"data.source is {config.source}, which needs a path; give --data PATH or set data.path")
    elif config.source == "ratings":
        dataset = read_ratings(config.path.expanduser(), config.positive_rating)
    else:
        dataset = read_criteo(config.path.expanduser(), config.hash_rows)

    for part, rows in zip(("training", "evaluation"), dataset.split(config.eval_fraction), strict=True):
        labels = np.unique(dataset.samples.labels[rows])
        if len(labels) < 2:
            found = f"only the label {labels[0]:.0f}" if len(labels) else "no samples"
            raise InputError(
                f"{dataset.description}: the {part} part has {found}, and it needs both labels; "
                "give more data, or change data.eval_fraction"
            )
    return dataset
