"""What a run produces: reports as it goes, and a summary at the end."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recplug.errors import ConfigError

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


def write_json(content: dict[str, Any], path: Path) -> None:
    # Renamed into place, so that whoever waits for the file never reads half of it.
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps({"format_version": _FORMAT_VERSION, **content}, indent=2) + "\n")
    draft.replace(path)


def make_run_folder(folder: Path) -> None:
    """Makes the folder if need be, and proves that it can be written before any time goes into training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"cannot write to the folder {folder}: {cause}; choose another with --out") from None
