"""`recplug train`."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from recplug.checkpoint.store import Location
from recplug.cli.console import console, scores_table
from recplug.cli.options import DataPath, JobFile, Nproc, OutFolder, Overrides, Overwrite, ShardingFile, TrainedOn
from recplug.cli.progress import progress_bar
from recplug.cli.start import Start, prepare

if TYPE_CHECKING:
    from recplug.dlrm.outputs import Summary


def train(
    job_file: JobFile = None,
    data: DataPath = None,
    sharding: ShardingFile = None,
    nproc: Nproc = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
    overrides: Overrides = None,
    init_from: Annotated[
        str | None, typer.Option(metavar="RUN", help="Starts from the weights and optimizer state of another run.")
    ] = None,
    trained_on: TrainedOn = None,
) -> None:
    """Train and evaluate a DLRM. Starts its own ranks, or is one rank under torchrun or torchx."""
    start = prepare("train", job_file, data, sharding, overrides, out, overwrite, init_from, trained_on)

    from recplug.runner.run import run_on_ranks

    if result := run_on_ranks(_train_on_rank, (start,), nproc, start.job.train.timeout_seconds):
        _print_summary(*result)


def _train_on_rank(start: Start) -> tuple["Summary", Location]:
    from recplug.dlrm.loop import run_job
    from recplug.runner.environment import is_main_process

    with start.on_rank() as (dataset, out, lock), progress_bar() if is_main_process() else nullcontext() as show:
        return run_job(start.job, dataset, out, show, lock, start.parent.checkpoint if start.parent else None), out


def _print_summary(summary: "Summary", out: Location) -> None:
    wire = f"{summary.wire_bytes / 1e6:,.2f} MB"
    if 0 < summary.wire_bytes < summary.fp32_wire_bytes:
        wire += f", {summary.fp32_wire_bytes / summary.wire_bytes:.1f} times fewer than fp32"
    table = scores_table(summary.ne, summary.auc, summary.twa)
    for name, stats in summary.managed_tables.items():
        occupancy = f"{stats['ids']:,} of {stats['capacity']:,} rows in use"
        table.add_row(f"Table {name}", f"{occupancy}, {stats['evictions']:,} evictions")
    table.add_row("Samples", f"{summary.train_samples:,} trained, {summary.eval_samples:,} evaluated")
    table.add_row("Ranks", f"{summary.world_size} on {summary.device}")
    table.add_row("Speed", f"{summary.samples_per_second:,.0f} samples/s")
    table.add_row("Wire", wire)
    console.print(table)
    console.print(f"Wrote summary.json and TensorBoard logs to {out}")
