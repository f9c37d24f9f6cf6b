"""A benchmark's memory: how malloc treats it, and whether there is enough."""

import ctypes
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torchrec.distributed.planner.types import Storage

from recplug.errors import ConfigError
from recplug.planning.costs import storage_for
from recplug.planning.memory import overflow
from recplug.planning.memory_limits import gather_limits

_BYTES_TO_DRAW_IDS = 32  # for each row of one table, on every rank
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's


def keep_freed_memory() -> None:
    """As `MALLOC_MMAP_MAX_=0` and a huge `MALLOC_TRIM_THRESHOLD_`, so that no contender faults its pages in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    if not (mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1)):
        raise ConfigError("this system's malloc cannot be tuned; add --no-tune-malloc")


def check_memory(
    sections: Sequence[str], contenders: int, rows: int, dim: int, device: torch.device, drawn_rows: int = 0
) -> None:
    """Refuses tables that cannot fit. The planner sees one contender, and a section holds them all at once.

    `rows` is of all tables, and `drawn_rows` of one for which ids are yet to be made up. Every rank calls this.
    """
    ranks = dist.get_world_size()
    copy = 4 * rows * (dim + 1)  # with row-wise Adagrad's state
    copies = {"embedding": contenders, "multi-hot": contenders, "dlrm": contenders, "weighted": min(contenders, 2)}
    copies |= dict.fromkeys(["positions", "managed"], min(contenders, 5))
    steps = {"drawing ids": [Storage(hbm=0, ddr=_BYTES_TO_DRAW_IDS * drawn_rows)] * ranks}
    for section in sections:
        # These sections have half of the tables twice, on rank 0.
        sizes = (
            [copy] + [0] * (ranks - 1)
            if section in ("tbe", "backward")
            else [copies.get(section, 0) * copy // ranks] * ranks
        )
        steps[f"section {section}"] = [storage_for(device.type, "fused", size) for size in sizes]
    limits = gather_limits(device)
    for step, needed in reversed(steps.items()):
        if problem := overflow(needed, limits):
            raise ConfigError(f"{step} {problem}; use fewer rows, or leave out contenders by --without")
