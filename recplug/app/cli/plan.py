"""`recplug plan`."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import yaml
from rich.filesize import decimal

from recplug.app.cli.console import (
    DataPath,
    JobFile,
    Overrides,
    ShardingFile,
    check_out_file,
    console,
    new_table,
    print_table,
    write_out_file,
)

if TYPE_CHECKING:
    from recplug.planning.report import PlanReport


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def plan(
    job_file: JobFile = None,
    world_size: Annotated[int, typer.Option(metavar="N", min=1, help="The ranks to plan for.")] = 2,
    device: Annotated[Device | None, typer.Option(help="The device to plan for. By default this machine's.")] = None,
    data: DataPath = None,
    sharding: ShardingFile = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Writes the plan as a sharding config.")] = None,
    overrides: Overrides = None,
) -> None:
    """Show where a job's tables go, and each rank's lookups, memory and wire bytes. Allocates no table."""
    from recplug.app.dlrm.config import DEFAULT_JOB, load_job

    job = load_job(job_file or DEFAULT_JOB, overrides or (), data, sharding)
    check_out_file(out)

    import torch

    from recplug.app.dlrm.model import plan_job

    device = device or (Device.cuda if torch.cuda.is_available() else Device.cpu)
    report = plan_job(job, world_size, device.value)
    console.print(
        f"{world_size} {device.value} rank(s) on {report.hosts} host(s), {job.train.batch_size:,} samples a step"
    )
    _print(report)
    if out:
        text = yaml.safe_dump(report.as_config(), sort_keys=False, default_flow_style=None, width=120)
        write_out_file(out, f"# A plan for {world_size} ranks.\n{text}")
        console.print(f"Wrote {out}")


def _print(report: "PlanReport") -> None:
    tables = new_table(
        "Table",
        ">Rows",
        ">Dim",
        "Sharding",
        "Ranks",
        "Placed by",
        "Formats",
        "Ids",
        "Kernel",
        ">Memory",
        ">Wire a step",
    )
    for each in report.tables:
        table = each.table
        tables.add_row(
            table.name,
            f"{table.rows:,}",
            str(table.dim),
            table.sharding,
            _spans(each.ranks) or "all",
            each.placed_by,
            "replica" if table.replicated else f"{table.forward.name}, {table.backward.name}",
            f"{each.index_type.name}: {each.index_type.reason}",
            f"{each.compute_kernel} {table.kernel.name}: {table.kernel.reason}",
            decimal(int(each.memory_bytes.sum())),
            decimal(int(each.wire_bytes.sum())),
        )
    print_table(tables)
    _print_measurements(report)
    ranks = new_table("Rank", ">Lookups a step", ">Memory", ">Wire bytes a step")
    lookups, memory, wire = report.lookups, report.memory_bytes, report.wire_bytes
    for rank in range(len(memory)):
        ranks.add_row(str(rank), f"{lookups[rank]:,}", decimal(int(memory[rank])), f"{wire[rank]:,}")
    ranks.add_row("all", f"{lookups.sum():,}", decimal(int(memory.sum())), f"{wire.sum():,}")
    print_table(ranks)


def _print_measurements(report: "PlanReport") -> None:
    from recplug.embedding.tables import even_heights

    if not any(each.traffic for each in report.tables):
        console.print("No data was measured, so a bag counts as its table's pooling_factor, or else as one id.")
        return
    count = len(report.lookups)
    measured = new_table(
        "Measured", ">Ids a bag", ">Distinct bags", ">Rows a batch", f">Ids in busiest 1/{count} of rows"
    )
    for each in report.tables:
        if traffic := each.traffic:
            declared = report.config.table(each.table.name).pooling_factor
            is_overruled = declared not in (None, traffic.ids_per_bag)
            measured.add_row(
                each.table.name,
                f"{traffic.ids_per_bag:g}" + (f" (planned as {declared:g})" if is_overruled else ""),
                f"{traffic.distinct_bags:.0%}",
                f"{traffic.batch_rows:,.0f}",
                f"{traffic.shares(even_heights(each.table.rows, count)).max():.0%}",
            )
    print_table(measured)


def _spans(ranks: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
