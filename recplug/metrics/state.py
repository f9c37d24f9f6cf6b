"""TWA's entries in a state dict. docs/metrics.md describes the format."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from recplug.metrics.computation import TWAComputation

logger = logging.getLogger("recplug")

VERSION = 1
ALL_RANKS = -1
TASK_PREFIX = "task:"
_FIELDS = 6  # the lifetime sum and weight, the window's sum and weight, the window's samples, and whose they are


def _key(name: str) -> str:
    """torch reads a dot in a key as a step into a submodule."""
    return TASK_PREFIX + name.replace("%", "%25").replace(".", "%2E")


def save(computations: Sequence[TWAComputation], rank: int) -> dict[str, Tensor]:
    entries = {"version": torch.tensor(VERSION)}
    for each in computations:
        facts = [torch.full_like(each.totals[:1], fact) for fact in (each.window.samples, rank)]
        columns = torch.cat([each.totals, each.window_totals, *facts]).T.contiguous()
        entries |= {_key(name): column.clone() for name, column in zip(each.names, columns, strict=True)}
    return entries


def problem_in(saved: Mapping[str, Tensor]) -> str | None:
    if "version" in saved and int(saved["version"]) != VERSION:
        return f"has format version {int(saved['version'])}, and this recplug reads {VERSION}; upgrade recplug"
    for key, entry in saved.items():
        if key.startswith(TASK_PREFIX) and (entry.shape != (_FIELDS,) or entry.dtype != torch.float64):
            return f"has {entry.dtype} of shape {list(entry.shape)} under {key!r}, not {_FIELDS} float64 values"
    return None


def load(computations: Sequence[TWAComputation], saved: Mapping[str, Tensor], rank: int) -> None:
    """A task that `saved` lacks keeps its sums."""
    saved = save(computations, rank) | dict(saved)
    savers = set()
    for each in computations:
        fields = torch.stack([saved[_key(name)].cpu() for name in each.names], dim=1)
        savers |= set(fields[5].int().tolist())
        if rank > 0:  # or the sums over all ranks would count once for each rank
            fields[:5, fields[5] == ALL_RANKS] = 0
        each.restore(fields[:2], fields[2:4], int(fields[4].max()))
    if others := savers - {rank, ALL_RANKS}:
        logger.warning(
            "Rank %d loads TWA sums that cover rank %d alone. Call sync() before saving one state for all ranks.",
            rank,
            min(others),
        )
