"""What a run produces: reports as it goes, and a summary at the end."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from recplug.checkpoint.store import Location, write_whole

SUMMARY_FILE = "summary.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """Values over all ranks, after `step` training steps."""

    phase: Literal["train", "eval", "resumed"]
    step: int
    total_steps: int
    values: dict[str, float]


@dataclass(frozen=True)
class Summary:
    """The content of summary.json. docs/jobs.md describes every key."""

    ne: float
    auc: float
    twa: dict[str, float | None]
    train_samples: int
    eval_samples: int
    samples_per_second: float
    wire_bytes: int
    fp32_wire_bytes: int
    id_bytes: int
    int64_id_bytes: int
    world_size: int
    device: str
    data: str
    job: dict[str, Any]
    managed_tables: dict[str, dict[str, float]]

    def content(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "managed_tables" or value}


def write_json(content: dict[str, Any], path: Location) -> None:
    write_whole(path, json.dumps({"format_version": _FORMAT_VERSION, **content}, indent=2).encode() + b"\n")
