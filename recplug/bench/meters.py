"""Memory and network traffic, as the system counts them."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that the work adds on any rank, buffers that it keeps included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return _over_ranks(torch.cuda.max_memory_allocated(device) - before, device, dist.ReduceOp.MAX)
    ctypes.CDLL(None).malloc_trim(0)  # or the work could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    work()
    return _over_ranks(_status_bytes("VmHWM") - before, device, dist.ReduceOp.MAX)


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
