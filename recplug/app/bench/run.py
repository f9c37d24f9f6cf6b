"""Runs the chosen sections on one rank of a process group."""

import gc
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from recplug.app.bench import parts, steps
from recplug.app.bench.contenders import built_in_contenders, contender_names
from recplug.app.bench.meters import Result, check_memory, keep_freed_memory
from recplug.app.bench.workload import Reference, workload_of
from recplug.app.dlrm.config import Job
from recplug.app.runner.environment import rank_device

_ON_ONE_RANK = {
    "codec": parts.bench_codec,
    "tbe": parts.bench_tbe,
    "backward": parts.bench_backward,
    "twa": parts.bench_twa,
}
_ON_ALL_RANKS = {
    "embedding": steps.bench_embedding,
    "multi-hot": steps.bench_multi_hot,
    "weighted": steps.bench_weighted,
    "positions": steps.bench_positions,
    "managed": steps.bench_managed,
    "dlrm": steps.bench_dlrm,
}


@dataclass(frozen=True)
class BenchReport:
    hardware: str
    ranks: int
    threads_per_rank: int
    versions: dict[str, str]
    workload: dict[str, Any]
    results: list[Result]
    tuned_malloc: bool
    format_version: int = 1


def run_bench(
    sections: Sequence[str], source: Reference | Job, without: Sequence[str], rounds: int, tune_malloc: bool = False
) -> BenchReport:
    if tune_malloc:
        keep_freed_memory()
    device, ranks = rank_device(), dist.get_world_size()
    if isinstance(source, Reference):  # first, since making up its ids takes memory for every row
        rows, drawn_rows = source.tables * source.rows, 0 if source.data else source.rows
        check_memory(sections, built_in_contenders(without), rows, source.dim, device, drawn_rows)
    workload = workload_of(source, ranks)
    names = contender_names(workload, without)
    if isinstance(source, Job):
        rows = sum(workload.dataset.table_rows.values())
        check_memory(sections, len(names), rows, source.model.embedding_dim, device)
    results = []
    for section in sections:
        if section in _ON_ALL_RANKS:
            results += _ON_ALL_RANKS[section](names, workload, rounds, device)
        elif dist.get_rank() == 0:
            results += _ON_ONE_RANK[section](workload, rounds, device)
        gc.collect()  # the section's tables
        dist.barrier()
    return BenchReport(
        hardware(device), ranks, torch.get_num_threads(), versions(), workload.describe(), results, tune_malloc
    )


def versions() -> dict[str, str]:
    imported = {name: str(import_module(name).__version__) for name in ("torch", "fbgemm_gpu", "numba")}
    return imported | {name: version(name) for name in ("torchrec", "recplug")}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
