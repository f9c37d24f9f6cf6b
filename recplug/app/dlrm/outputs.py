"""What a run produces: reports as it goes, and a summary at the end. It imports no torch."""

import json
import math
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from recplug.checkpoint.store import Location, write_whole
from recplug.errors import InputError

SUMMARY_FILE = "summary.json"
PLOT_FILE = "curves.png"
SEEDS_TO_ADVISE = 8  # with fewer, their spread leaves the number that is needed open by a factor of more than 10
_FORMAT_VERSION = 1
_SCORES = ("loss", "ne", "auc", "gauc", "calibration")


@dataclass(frozen=True)
class Report:
    """Values over all ranks, after `step` training steps."""

    phase: Literal["train", "eval", "resumed"]
    step: int
    total_steps: int
    values: dict[str, float]  # scores
    watched: dict[str, float] = field(default_factory=dict)  # speed, waits, traffic, rates and calibration


@dataclass(frozen=True)
class LabelScores:
    """One label's scores, by the samples' weights."""

    loss: float
    ne: float
    auc: float
    gauc: float | None  # None without `metrics.group_by`, or if no group has both values
    calibration: float  # the mean prediction over the mean label
    eval_samples: int  # those that have this label


@dataclass(frozen=True)
class Evaluation:
    """Scores on labelled rows."""

    tasks: dict[str, LabelScores]
    twa: dict[str, float | None]
    eval_samples: int

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> Self:
        tasks = {name: LabelScores(**scores) for name, scores in content["tasks"].items()}
        return cls(tasks, content["twa"], content["eval_samples"])

    @property
    def ne(self) -> float:
        return fmean(each.ne for each in self.tasks.values())

    def means(self) -> dict[str, float | None]:
        """Each score's mean over the labels that have it."""
        columns = {key: [vars(each)[key] for each in self.tasks.values()] for key in _SCORES}
        known = {key: [value for value in values if value is not None] for key, values in columns.items()}
        return {key: fmean(values) if values else None for key, values in known.items()}

    def content(self) -> dict[str, Any]:
        return self.means() | asdict(self)

    def values(self) -> dict[str, float]:
        """For a report."""
        several = self.tasks if len(self.tasks) > 1 else {}
        scores = self.means() | {
            f"{key}/{name}": vars(each)[key] for key in ("ne", "auc", "gauc") for name, each in several.items()
        }
        twa = {f"twa/{name}": math.nan if mean is None else mean for name, mean in self.twa.items()}
        return {key: value for key, value in scores.items() if value is not None} | twa


class Best(NamedTuple):
    """The evaluation with the lowest mean NE, and the content of best.json."""

    step: int
    scores: Evaluation
    held_out: str  # the checksum of the rows, since scores on other rows do not compare

    def content(self) -> dict[str, Any]:
        return {"step": self.step, "held_out": self.held_out, **self.scores.content()}


@dataclass(frozen=True)
class Summary:
    """The content of summary.json. docs/jobs.md describes every key."""

    step: int  # that of the model which the run offers, and of `scores`
    last_step: int
    scores: Evaluation  # with no tasks if nothing was evaluated
    notes: list[str]
    train_samples: int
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

    @property
    def ne(self) -> float:
        return self.scores.ne

    @property
    def auc(self) -> float:
        return fmean(each.auc for each in self.scores.tasks.values())

    def content(self) -> dict[str, Any]:
        rest = {
            key: value for key, value in vars(self).items() if key != "scores" and (key != "managed_tables" or value)
        }
        return self.scores.content() | rest


@dataclass(frozen=True)
class Comparison:
    """The content of a comparison's summary.json. docs/performance.md describes every key."""

    verdict: str
    more_seeds: int | None
    more_seeds_interval: tuple[int, int] | None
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
