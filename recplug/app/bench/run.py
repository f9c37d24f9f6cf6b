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

from recplug.app.bench import parts, retrieval, steps
from recplug.app.bench.contenders import check_stock_mx4, contender_names
from recplug.app.bench.meters import Result, check_memory, keep_freed_memory
from recplug.app.bench.workload import OWN_SHAPES, Reference, sequence_workload, workload_of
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
    "small": steps.bench_small,
    "sequence": steps.bench_sequence,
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
    section_workloads: dict[str, dict[str, Any]]  # of the sections that do not run `workload`
    format_version: int = 1


def run_bench(
    sections: Sequence[str],
    source: Reference | Job,
    without: Sequence[str],
    rounds: int,
    tune_malloc: bool = False,
    chosen: Sequence[str] = (),
) -> BenchReport:
    if tune_malloc:
        keep_freed_memory()
    device, ranks = rank_device(), dist.get_world_size()
    names, own = contender_names(isinstance(source, Job), without, chosen), {}
    if isinstance(source, Reference):  # first, since making up its ids takes memory for every row
        _check_reference(source, [each for each in sections if each not in OWN_SHAPES], len(names), device)
        for section in filter(OWN_SHAPES.__contains__, sections):
            shaped = source.for_section(section)
            _check_reference(shaped, [section], len(names), device)
            own[section] = (sequence_workload if section == "sequence" else workload_of)(shaped, ranks)
    workload = workload_of(source, ranks)
    check_stock_mx4(names, workload)
    if isinstance(source, Job):
        rows = sum(workload.dataset.table_rows.values())
        check_memory(sections, len(names), rows, source.model.embedding_dim, device)
    results = []
    for section in sections:
        if section in _ON_ALL_RANKS:
            results += _ON_ALL_RANKS[section](names, own.get(section, workload), rounds, device)
        elif section == "top-k":
            results += retrieval.bench_top_k(own[section], rounds, device)
        elif dist.get_rank() == 0:
            results += _ON_ONE_RANK[section](workload, rounds, device)
        gc.collect()  # the section's tables
        dist.barrier()
    threads, described = torch.get_num_threads(), {section: each.describe() for section, each in own.items()}
    return BenchReport(
        hardware(device), ranks, threads, versions(), workload.describe(), results, tune_malloc, described
    )


def _check_reference(source: Reference, sections: Sequence[str], contenders: int, device: torch.device) -> None:
    drawn_rows = 0 if source.data else source.rows
    if "top-k" in sections:  # every rank's baseline holds the table, and a score for each row and query
        contenders = 1 + dist.get_world_size() * (1 + -(-source.batch_size // source.dim))
    check_memory(sections, contenders, source.tables * source.rows, source.dim, device, drawn_rows)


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
