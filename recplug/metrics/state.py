"""TWA's entries in a state dict. docs/metrics.md describes the format."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from recplug.metrics.computation import TWAComputation

VERSION = 1
_FIELDS = 5  # the lifetime sum and weight, the window's sum and weight, and the window's samples


def keys(computations: Sequence[TWAComputation]) -> list[str]:
    return ["version", "all_ranks", *(f"tasks.{name}" for each in computations for name in each.names)]


def save(computations: Sequence[TWAComputation], all_ranks: bool) -> dict[str, Tensor]:
    entries = [torch.tensor(VERSION), torch.tensor(all_ranks)]
    for each in computations:
        samples = torch.full_like(each.totals[:1], each.window.samples)
        entries += [column.clone() for column in torch.cat([each.totals, each.window_totals, samples]).T.contiguous()]
    return dict(zip(keys(computations), entries, strict=True))


def problem_in(saved: Mapping[str, Tensor]) -> str | None:
    if "version" in saved and int(saved["version"]) != VERSION:
        return f"has format version {int(saved['version'])}, and this recplug reads {VERSION}; upgrade recplug"
    for key, entry in saved.items():
        if key.startswith("tasks.") and (entry.shape != (_FIELDS,) or entry.dtype != torch.float64):
            return f"has {entry.dtype} of shape {list(entry.shape)} under {key!r}, not {_FIELDS} float64 values"
    return None


def load(computations: Sequence[TWAComputation], saved: Mapping[str, Tensor], rank: int) -> None:
    """A task that `saved` lacks keeps its sums."""
    saved = save(computations, all_ranks=False) | dict(saved)
    for each in computations:
        fields = torch.stack([saved[f"tasks.{name}"].cpu() for name in each.names], dim=1)
        if saved["all_ranks"] and rank > 0:  # or the sums over all ranks would count once for each rank
            fields.zero_()
        each.restore(fields[:2], fields[2:4], int(fields[4].max()))
