"""The commands that train: `recplug train` and `recplug compare`."""

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from recplug.app.cli.console import (
    DataPath,
    JobFile,
    Nproc,
    OutFolder,
    Overrides,
    Overwrite,
    ShardingFile,
    Step,
    TrainedOn,
    console,
    scores_table,
)
from recplug.app.cli.progress import progress_bar
from recplug.app.cli.start import Start, prepare
from recplug.app.dlrm.outputs import PLOT_FILE, SEEDS_TO_ADVISE, SUMMARY_FILE, Comparison, Summary
from recplug.checkpoint.store import Location
from recplug.errors import ConfigError

if TYPE_CHECKING:
    from recplug.app.dlrm.compare import Pair


# The exit status of a comparison. 1 is an error, and 2 a mistake on the command line.
_STATUS = {"within": 0, "over": 3, "undecided": 4}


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
    step: Step = None,
) -> None:
    """Train and evaluate a DLRM. Starts its own ranks, or is one rank under torchrun or torchx."""
    start = prepare("train", job_file, data, sharding, overrides, out, overwrite, init_from, trained_on, step)

    from recplug.app.runner.run import run_on_ranks

    if result := run_on_ranks(_train_on_rank, (start,), nproc, start.job.train.timeout_seconds):
        _print_summary(*result)


def _train_on_rank(start: Start) -> tuple[Summary, Location]:
    from recplug.app.dlrm.loop import run_job
    from recplug.app.runner.environment import is_main_process

    with start.on_rank() as (dataset, out, lock), progress_bar() if is_main_process() else nullcontext() as show:
        return run_job(start.job, dataset, out, show, lock, start.parent), out


def _print_summary(summary: Summary, out: Location) -> None:
    table = scores_table(summary.scores)
    for name, stats in summary.managed_tables.items():
        occupancy = f"{stats['ids']:,} of {stats['capacity']:,} rows in use"
        table.add_row(f"Table {name}", f"{occupancy}, {stats['evictions']:,} evictions")
    table.add_row("Samples", f"{summary.train_samples:,} trained, {summary.scores.eval_samples:,} evaluated")
    table.add_row("Ranks", f"{summary.world_size} on {summary.device}")
    table.add_row("Speed", f"{summary.samples_per_second:,.0f} samples/s")
    table.add_row("Wire", _wire(summary))
    console.print(table)
    for note in summary.notes:
        console.print(f"Note: {note}")
    console.print(f"Wrote summary.json and TensorBoard logs to {out}")


def _wire(summary: Summary) -> str:
    """All that was sent, against fp32 and int64 without dedup, and the parts that are not 0."""
    parts = {"embeddings": summary.wire_bytes, "ids": summary.id_bytes + summary.weight_bytes}
    parts |= {"replicas": summary.replica_bytes, "dense": summary.dense_bytes}
    plain = summary.fp32_wire_bytes + summary.int64_id_bytes + summary.fp32_dense_bytes
    plain += summary.weight_bytes + summary.replica_bytes
    text = f"{summary.total_bytes / 1e6:,.2f} MB"
    if 0 < summary.total_bytes < plain:
        text += f", {plain / summary.total_bytes:.1f} times fewer"
    listed = ", ".join(f"{name} {size / 1e6:,.2f}" for name, size in parts.items() if size)
    return f"{text} ({listed})" if listed else text


def compare(
    job_file: JobFile = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=2, help="Pairs of runs, from train.seed up.")] = 8,
    budget: Annotated[float, typer.Option(metavar="PERCENT", min=0, help="The gap in NE that is acceptable.")] = 0.02,
    data: DataPath = None,
    sharding: ShardingFile = None,
    nproc: Nproc = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
    overrides: Overrides = None,
) -> None:
    """Measure what a job's wire formats cost in NE. Exits with 0 within the budget, 3 over it, and 4 if undecided."""
    if not math.isfinite(budget):
        raise ConfigError(f"--budget must be a number, not {budget}")
    start = prepare("compare", job_file, data, sharding, overrides, out, overwrite)

    from recplug.app.runner.run import run_on_ranks

    if result := run_on_ranks(_compare_on_rank, (start, seeds, budget), nproc, start.job.train.timeout_seconds):
        comparison, folder = result
        _print_comparison(comparison)
        console.print(f"Wrote {SUMMARY_FILE} and {PLOT_FILE} to {folder}")
        raise typer.Exit(_STATUS[comparison.verdict])


def _compare_on_rank(start: Start, seeds: int, budget: float) -> tuple[Comparison, Location]:
    from recplug.app.dlrm.compare import summarize, train_pairs, write
    from recplug.utils import distributed

    def show(pair: "Pair") -> None:
        scores = f"NE {pair.job.summary.ne:.5f}, in fp32 {pair.fp32.summary.ne:.5f}"
        console.print(f"Seed {pair.seed}: {scores}, gap {pair.ne_gap_percent:+.4f}%")

    with start.on_rank() as (dataset, out, _):
        distributed.on_rank_0(lambda: (out / SUMMARY_FILE).unlink(missing_ok=True))  # an earlier verdict
        pairs = train_pairs(start.job, dataset, seeds, out, show)
        comparison = summarize(pairs, budget)
        distributed.on_rank_0(lambda: write(comparison, pairs, out))
        return comparison, out


def _print_comparison(result: Comparison) -> None:
    console.print(
        "NE gap   {:+.4f}%, 95% interval {:+.4f}% to {:+.4f}%".format(result.ne_gap_percent, *result.ne_gap_interval)
    )
    console.print("AUC gap  {:+.5f}, 95% interval {:+.5f} to {:+.5f}".format(result.auc_gap, *result.auc_gap_interval))
    if result.wire_bytes:
        fewer = result.fp32_wire_bytes / result.wire_bytes
        console.print(
            f"Wire     {result.wire_bytes / 1e6:,.1f} MB of embeddings a run, {fewer:.1f} times fewer than fp32"
        )
    saved = 1 - result.fp32_samples_per_second / result.samples_per_second
    console.print(f"Time     {abs(saved):.0%} {'less' if saved >= 0 else 'more'} than fp32")
    budget = f"the budget of {result.budget_percent:g}%"
    if result.verdict != "undecided":
        console.print(f"Verdict  {result.verdict} {budget}")
    else:
        console.print(f"Verdict  undecided against {budget}. {_advice(result)}")


def _advice(result: Comparison) -> str:
    seeds = len(result.seeds)
    if result.more_seeds_interval:
        fewest, most = (seeds + each for each in result.more_seeds_interval)
        return (
            f"If the true gap is 0, a comparison of {fewest:,} to {most:,} seeds shows it within, 4 times in 5. "
            "The nearer the gap is to the budget, the more it takes."
        )
    if seeds < SEEDS_TO_ADVISE:
        return f"{seeds} seeds are too few to say how many it takes; that needs {SEEDS_TO_ADVISE}."
    return "The gap may be too near the budget for any number of seeds to tell."
