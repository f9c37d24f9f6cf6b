"""`recplug bench`."""

import json
from dataclasses import asdict
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recplug.cli.console import console, new_table, print_table
from recplug.cli.options import Nproc, check_out_file
from recplug.errors import ConfigError

if TYPE_CHECKING:
    from recplug.jobs.bench.run import Report


class Section(StrEnum):
    codec = "codec"
    tbe = "tbe"
    twa = "twa"
    embedding = "embedding"
    weighted = "weighted"


def bench(
    only: Annotated[list[Section] | None, typer.Option(help="Runs this section alone. Repeatable.")] = None,
    nproc: Nproc = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 10,
    tables: Annotated[int, typer.Option(min=1, help="Tables.")] = 26,
    rows: Annotated[int, typer.Option(min=1, help="Rows in a table.")] = 100_000,
    dim: Annotated[int, typer.Option(min=4, help="Columns in a table.")] = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples on a rank in a step.")] = 2048,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also writes the results as JSON.")] = None,
) -> None:
    """Time recplug beside stock TorchRec on this hardware. The defaults are the reference workload."""
    if dim % 4 or batch_size * dim % 32:
        raise ConfigError("stock TorchRec needs --dim to be a multiple of 4, and --dim times --batch-size one of 32")
    check_out_file(out)

    from recplug.jobs.bench.run import run_bench
    from recplug.jobs.bench.workload import Workload
    from recplug.jobs.ranks import run_on_ranks

    sections = [section.value for section in Section if not only or section in only]
    if report := run_on_ranks(run_bench, (sections, Workload(tables, rows, dim, batch_size), rounds), nproc):
        _print(report)
        if out:
            out.write_text(json.dumps(asdict(report), indent=2) + "\n")


def _print(report: "Report") -> None:
    console.print(f"{report.hardware}; {report.ranks} ranks of {report.threads_per_rank} thread(s)")
    console.print(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    table = new_table("Section", "Contender", ">Median ms", ">p10-p90 ms", ">Wire MB", "Speed")
    for section, group in groupby(report.results, key=lambda result: result.section):
        results = list(group)
        for result in results:
            timing = result.timing
            ratios = [
                f"{other.timing.median_ms / timing.median_ms:.2f} x {other.name}"
                for other in results
                if other.baseline and not result.baseline
            ]
            table.add_row(
                section if result is results[0] else "",
                result.name,
                f"{timing.median_ms:.2f}",
                f"{timing.p10_ms:.2f}-{timing.p90_ms:.2f}",
                "" if result.wire_bytes is None else f"{result.wire_bytes / 1e6:.2f}",
                "\n".join(ratios),
            )
        table.add_section()
    print_table(table)
