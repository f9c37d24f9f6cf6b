"""`recplug train`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from recplug.cli.console import console
from recplug.cli.options import DataPath, JobFile, Nproc, Overrides
from recplug.cli.progress import progress_bar

if TYPE_CHECKING:
    from recplug.jobs.config import Job
    from recplug.jobs.data.samples import Dataset
    from recplug.jobs.outputs import Summary


def train(
    job_file: JobFile = None,
    data: DataPath = None,
    nproc: Nproc = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where summary.json and TensorBoard logs go. By default new, under runs/."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Train and evaluate a DLRM. Starts its own ranks, or is one rank under torchrun or torchx."""
    from recplug.jobs.config import DEFAULT_JOB, load_job
    from recplug.jobs.data import load_dataset

    job_file = job_file or DEFAULT_JOB
    job = load_job(job_file, overrides or (), data)
    job.check_trainable()
    dataset = load_dataset(job.data)
    job.sharding.check_patterns(dataset.table_rows)

    # After the checks, so that a mistake is reported without the wait for torch.
    from recplug.jobs.outputs import make_run_folder
    from recplug.jobs.ranks import is_main_process, run_on_ranks

    out = out or Path("runs", f"{job_file.stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    if is_main_process():
        make_run_folder(out)
        console.print(f"Data: {dataset.description}")
        for note in dataset.notes:
            console.print(f"Note: {note}")
    if summary := run_on_ranks(_train_on_rank, (job, dataset, out), nproc):
        _print_summary(summary, out)


def _train_on_rank(job: "Job", dataset: "Dataset", out: Path) -> "Summary":
    from recplug.jobs.loop import run_job
    from recplug.jobs.ranks import is_main_process

    if not is_main_process():
        return run_job(job, dataset, out)
    with progress_bar() as show:
        return run_job(job, dataset, out, show)


def _print_summary(summary: "Summary", out: Path) -> None:
    wire = f"{summary.wire_bytes / 1e6:,.2f} MB"
    if 0 < summary.wire_bytes < summary.fp32_wire_bytes:
        wire += f", {summary.fp32_wire_bytes / summary.wire_bytes:.1f} times fewer than fp32"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_row("NE", f"{summary.ne:.4f}")
    table.add_row("AUC", f"{summary.auc:.4f}")
    for name, mean in summary.twa.items():
        table.add_row(f"TWA {name}", "no weight" if mean is None else f"{mean:.4f}")
    table.add_row("Samples", f"{summary.train_samples:,} trained, {summary.eval_samples:,} evaluated")
    table.add_row("Ranks", f"{summary.world_size} on {summary.device}")
    table.add_row("Speed", f"{summary.samples_per_second:,.0f} samples/s")
    table.add_row("Wire", wire)
    console.print(table)
    console.print(f"Wrote summary.json and TensorBoard logs to {out}")
