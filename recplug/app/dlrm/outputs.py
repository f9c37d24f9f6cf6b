"""What a run produces: reports as it goes, and a summary at the end. It imports no torch."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from recplug.checkpoint.store import Location, write_whole
from recplug.errors import InputError

SUMMARY_FILE = "summary.json"
PLOT_FILE = "curves.png"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """Values over all ranks, after `step` training steps."""

    phase: Literal["train", "eval", "resumed"]
    step: int
    total_steps: int
    values: dict[str, float]  # scores
    watched: dict[str, float] = field(default_factory=dict)  # speed, waits, traffic, rates and calibration


@dataclass(frozen=True)
class Evaluation:
    """Scores on labelled rows, by their weights."""

    loss: float
    ne: float
    auc: float
    calibration: float  # the mean prediction over the mean label
    twa: dict[str, float | None]
    eval_samples: int

    def values(self) -> dict[str, float]:
        """For a report."""
        means = {f"twa/{name}": math.nan if mean is None else mean for name, mean in self.twa.items()}
        return {"loss": self.loss, "ne": self.ne, "auc": self.auc, "calibration": self.calibration, **means}


@dataclass(frozen=True)
class Summary:
    """The content of summary.json. docs/jobs.md describes every key."""

    ne: float  # NaN, like `auc`, if nothing was evaluated
    auc: float
    twa: dict[str, float | None]
    train_samples: int
    eval_samples: int
    samples_per_second: float
    wire_bytes: int
    fp32_wire_bytes: int
    id_bytes: int
    int64_id_bytes: int
    weight_bytes: int
    replica_bytes: int
    dense_bytes: int
    fp32_dense_bytes: int
    total_bytes: int
    world_size: int
    device: str
    data: str
    job: dict[str, Any]
    managed_tables: dict[str, dict[str, float]]

    def content(self) -> dict[str, Any]:
        content = {key: value for key, value in asdict(self).items() if key != "managed_tables" or value}
        return content if self.eval_samples else content | {"ne": None, "auc": None}


@dataclass(frozen=True)
class Comparison:
    """The content of a comparison's summary.json. docs/performance.md describes every key."""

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


def read_json(path: Location) -> dict[str, Any]:
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if (version := content.get("format_version")) != _FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, and this recplug reads {_FORMAT_VERSION}")
    return content


def as_json(content: dict[str, Any], indent: int | None = 2) -> str:
    return json.dumps({"format_version": _FORMAT_VERSION, **content}, indent=indent) + "\n"


def write_json(content: dict[str, Any], path: Location, indent: int | None = 2) -> None:
    write_whole(path, as_json(content, indent).encode())
