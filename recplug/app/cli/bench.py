"""`recplug bench`."""

import json
import os
from dataclasses import asdict
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recplug.app.cli.console import Nproc, Overrides, check_out_file, console, new_table, print_table, write_out_file
from recplug.errors import ConfigError
from recplug.shipped import find_config

if TYPE_CHECKING:
    from recplug.app.bench.run import BenchReport
    from recplug.app.bench.simulate import SimulatedReport


class BenchSection(StrEnum):
    codec = "codec"
    tbe = "tbe"
    backward = "backward"
    twa = "twa"
    embedding = "embedding"
    multi_hot = "multi-hot"
    small = "small"
    sequence = "sequence"
    weighted = "weighted"
    positions = "positions"
    managed = "managed"
    dlrm = "dlrm"
    top_k = "top-k"


_REFERENCE_ONLY = (BenchSection.multi_hot, BenchSection.small, BenchSection.sequence, BenchSection.top_k)


class Ids(StrEnum):
    zipf = "zipf"
    distinct = "distinct"


def bench(
    job_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="JOB", parser=find_config, help="A job config, whose model, data and sharding are timed."
        ),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The job's data. Without a job, a Criteo log to take ids from.")
    ] = None,
    only: Annotated[list[BenchSection] | None, typer.Option(help="Runs this section alone. Repeatable.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leaves out a contender, such as 'stock mx4'. Repeatable.")
    ] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Runs this contender alone, such as 'recplug default'. Repeatable."),
    ] = None,
    nproc: Nproc = None,
    simulate_ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Plays rank 0 of N in one process, and gives its host time and bytes by kind."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes; small has 20 for each.")] = 5,
    tables: Annotated[
        int | None, typer.Option(min=1, help="Tables, in place of 26; sequence and top-k have one.")
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option(
            min=1, help="Rows in a table, in place of 100,000, or 200,000 in sequence and a million in top-k."
        ),
    ] = None,
    dim: Annotated[
        int | None, typer.Option(min=1, help="Columns in a table, in place of 128, or 16 in small and 64 in top-k.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="Samples on a rank, in place of 2,048, or 256 in small, 64 in sequence and 16 in top-k."
        ),
    ] = None,
    ids: Annotated[Ids | None, typer.Option(help="How ids are drawn, in place of zipf.")] = None,
    bag_size: Annotated[
        int | None, typer.Option(min=1, help="Ids in a multi-hot bag or a sequence, in place of MLPerf's or 200.")
    ] = None,
    tune_malloc: Annotated[bool, typer.Option(help="Has malloc keep freed memory, for all contenders.")] = True,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also writes the results as JSON.")] = None,
    overrides: Overrides = None,
) -> None:
    """Time recplug beside stock TorchRec on this hardware. Without a job, it runs the reference workload."""
    shape = {"tables": tables, "rows": rows, "dim": dim, "batch_size": batch_size, "ids": ids and ids.value}
    shape["bag_size"] = bag_size
    given = {name: value for name, value in shape.items() if value is not None}
    if job_file and given:
        raise ConfigError(
            f"--{next(iter(given)).replace('_', '-')} is for the reference workload; change a job by --set"
        )
    if overrides and not job_file:
        raise ConfigError("--set changes a job, and none is given")
    if data and (tables or ids):
        raise ConfigError("--data gives the tables and their ids; leave out --tables and --ids")
    if job_file and (refused := [section for section in only or () if section in _REFERENCE_ONLY]):
        raise ConfigError(
            f"a job has tables and bags of its own, which the section `embedding` times; leave out --only {refused[0]}"
        )
    if simulate_ranks is not None and contender:
        raise ConfigError("a simulated world has one config, the job's or the empty one; leave out --contender")
    if simulate_ranks is not None and (nproc or "RANK" in os.environ):
        raise ConfigError("--simulate-ranks plays all ranks in one process; run it without --nproc or a launcher")
    if simulate_ranks is not None and bag_size:
        raise ConfigError("--bag-size is for the section multi-hot; to simulate bags, give a job with data.bag_sizes")
    check_out_file(out)

    import torch

    from recplug.app.bench.run import run_bench
    from recplug.app.bench.simulate import SECTIONS, simulate
    from recplug.app.bench.workload import Reference
    from recplug.app.dlrm.config import load_job
    from recplug.app.runner.run import run_on_ranks

    reference = Reference(data=data, given=tuple(given), **given)  # type: ignore[arg-type]
    source = load_job(job_file, overrides or (), data) if job_file else reference
    if not isinstance(source, Reference) and source.managed:
        raise ConfigError(f"recplug bench times plain tables only; remove `managed` from table {source.managed[0]!r}")
    offered = [section for section in BenchSection if not (job_file and section in _REFERENCE_ONLY)]
    sections = [section.value for section in offered if not only or section in only]
    report: BenchReport | SimulatedReport | None
    if simulate_ranks is not None:
        torch.set_num_threads(1)
        report = simulate(simulate_ranks, sections if only else SECTIONS, source, without or (), rounds, tune_malloc)
        _print_simulated(report)
    elif report := run_on_ranks(
        run_bench, (sections, source, without or (), rounds, tune_malloc, contender or ()), nproc
    ):
        _print(report)
    if report and out:
        write_out_file(out, json.dumps(asdict(report), indent=2) + "\n")


def _print_simulated(report: "SimulatedReport") -> None:
    console.print(f"Simulated: rank 0 of {report.simulated_ranks}, with no network, on one thread of {report.hardware}")
    for facts in (report.versions, report.workload, report.shardings):
        console.print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    kinds = [
        kind
        for kind in report.results[0].sent_bytes
        if kind != "other" or any(each.sent_bytes[kind] for each in report.results)
    ]
    sizes = (f">{kind.capitalize()} MB" for kind in (*kinds, "all"))
    table = new_table("Section", "Contender", ">Host ms", ">p10-p90 ms", *sizes)
    for result in report.results:
        timing, sent = result.timing, [result.sent_bytes[kind] for kind in kinds]
        times = f"{timing.median_ms:.2f}", f"{timing.p10_ms:.2f}-{timing.p90_ms:.2f}"
        table.add_row(result.section, result.name, *times, *(f"{size / 1e6:.3f}" for size in (*sent, sum(sent))))
    print_table(table)


def _print(report: "BenchReport") -> None:
    malloc = "tuned" if report.tuned_malloc else "as it was"
    console.print(f"{report.hardware}; {report.ranks} ranks of {report.threads_per_rank} thread(s); malloc {malloc}")
    console.print(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    workloads = [{"section": section} | facts for section, facts in report.section_workloads.items()]
    if any(result.section.split()[0] not in report.section_workloads for result in report.results):
        workloads.insert(0, report.workload)
    for facts in workloads:
        console.print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    table = new_table("Section", "Contender", ">Median ms", ">p10-p90 ms", ">Wire MB", ">Link MB", ">Peak MB", "Speed")
    for section, group in groupby(report.results, key=lambda result: result.section):
        results = list(group)
        for result in results:
            timing = result.timing
            ratios = [
                f"{other.timing.median_ms / timing.median_ms:.2f} x {other.name}"
                for other in results
                if other.baseline and not result.baseline
            ]
            sizes = result.wire_bytes, result.link_bytes, result.peak_bytes
            table.add_row(
                section if result is results[0] else "",
                result.name,
                f"{timing.median_ms:.2f}",
                f"{timing.p10_ms:.2f}-{timing.p90_ms:.2f}",
                *("" if size is None else f"{size / 1e6:.2f}" for size in sizes),
                ", ".join(ratios),
            )
        table.add_section()
    print_table(table)
