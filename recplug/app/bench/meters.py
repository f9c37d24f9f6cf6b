"""What a benchmark measures, which is time, memory and network traffic, and the memory that it needs for that."""

import ctypes
import mmap
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.planner.types import Storage

from recplug.errors import ConfigError
from recplug.planning.costs import storage_for
from recplug.planning.memory import gather_limits, overflow

_WARM_UP_STEPS = 3
_STEPS_IN_A_TURN = 3
_BYTES_TO_DRAW_IDS = 32  # for each row of one table, on every rank
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's


@dataclass(frozen=True)
class Timing:
    p10_ms: float
    median_ms: float
    p90_ms: float


@dataclass(frozen=True)
class Result:
    section: str
    name: str
    timing: Timing
    baseline: bool = False  # whether the others of the section are compared with this one
    wire_bytes: int | None = None  # embeddings and their gradients in one step, over all ranks
    link_bytes: int | None = None  # all that the network interfaces sent in one step
    peak_bytes: int | None = None  # the memory that steps add to the model's, on one rank


def take_turns(
    steps: Mapping[str, Callable[[int], object]],
    rounds: int,
    device: torch.device,
    together: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Times contenders in turns, so that a noisy machine slows them all alike.

    Each step is called with a count, from which it picks its batch. With `together` all ranks start a turn at once,
    and a turn takes as long as its slowest rank.
    """
    for step in steps.values():
        for count in range(_WARM_UP_STEPS):
            step(count)
    seconds = torch.zeros(len(steps), rounds, dtype=torch.float64)
    for turn in range(rounds):
        for index, step in enumerate(steps.values()):
            first = _WARM_UP_STEPS + turn * (_STEPS_IN_A_TURN + 1)
            step(first)  # takes the caches back from the contender before
            if together:
                dist.barrier()
            start = _now(device, clock)
            for count in range(first + 1, first + 1 + _STEPS_IN_A_TURN):
                step(count)
            seconds[index, turn] = (_now(device, clock) - start) / _STEPS_IN_A_TURN
    if together:
        seconds = seconds.to(device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    quantiles = np.quantile(1000 * seconds.cpu().numpy(), [0.1, 0.5, 0.9], axis=1).T.tolist()
    return {name: Timing(*each) for name, each in zip(steps, quantiles, strict=True)}


def _now(device: torch.device, clock: Callable[[], float]) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock()


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that the work adds on any rank, including buffers it keeps and shared pages it touches."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return _over_ranks(torch.cuda.max_memory_allocated(device) - before, device, dist.ReduceOp.MAX)
    ctypes.CDLL(None).malloc_trim(0)  # or the work could reuse freed memory unseen
    _unmap_shared_pages()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    work()
    return _over_ranks(_status_bytes("VmHWM") - before, device, dist.ReduceOp.MAX)


def _unmap_shared_pages() -> None:
    """Takes shared memory out of the resident set, so that a page counts again when it is next touched.

    Its contents stay. Without this, only the first contender would pay for a buffer that several use.
    """
    for start, end in re.findall(r"(?m)^(\w+)-(\w+) ...s .* /memfd:", Path("/proc/self/maps").read_text()):
        address, size = int(start, 16), int(end, 16) - int(start, 16)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def link_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """What all hosts' network interfaces sent during the work, headers and any other program's traffic included.

    None where gloo's interface is not known: NCCL mostly bypasses the system's counters.
    """
    one_host = int(os.environ["LOCAL_WORLD_SIZE"]) == dist.get_world_size()
    interface = "lo" if one_host else os.environ.get("GLOO_SOCKET_IFNAME")
    dist.barrier()
    before = _sent(interface) if device.type == "cpu" else None
    dist.barrier()  # so that no rank starts before all have read their counters
    work()
    dist.barrier()
    after = _sent(interface)
    sent = after - before if before is not None and after is not None else None
    if _over_ranks(sent is None, device, dist.ReduceOp.MAX):
        return None
    return total(sent if sent and os.environ["LOCAL_RANK"] == "0" else 0, device)


def total(value: int, device: torch.device) -> int:
    return _over_ranks(value, device, dist.ReduceOp.SUM)


def _over_ranks(value: int, device: torch.device, operation: "dist.ReduceOp.RedOpType") -> int:
    tensor = torch.tensor(int(value), device=device)
    dist.all_reduce(tensor, operation)
    return int(tensor)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _sent(interface: str | None) -> int | None:
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    return None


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
    copies = dict.fromkeys(["embedding", "multi-hot", "small", "sequence", "dlrm", "top-k"], contenders)
    copies |= {"weighted": min(contenders, 3), "positions": min(contenders, 6), "managed": min(contenders, 6) + 1}
    copies["sequence"] += device.type == "cuda"  # there stock also runs with its own dedup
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
