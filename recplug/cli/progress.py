"""What a command shows while it works: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from recplug.cli.console import console

if TYPE_CHECKING:
    from recplug.data.dataset import Dataset
    from recplug.data.scan import ReaderGroup
    from recplug.dlrm.outputs import Report

_LINES_IN_A_LOG = 5
_SECONDS_BETWEEN_LINES = 10


def progress_lines(work: str) -> Callable[[float], None]:
    """Gives a function that takes the share of the work that is done. Only rank 0 prints."""
    from recplug.utils.distributed import own_rank

    last = time.monotonic()

    def show(share: float) -> None:
        nonlocal last
        if own_rank() == 0 and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            console.print(f"{work}: {share:.0%}")
            last = time.monotonic()

    return show


def checking_together() -> tuple["ReaderGroup", Callable[[float], None]]:
    """The arguments with which all ranks check a log."""
    from recplug.data.scan import ReaderGroup
    from recplug.utils.distributed import gather, own_rank, world_size

    return ReaderGroup(own_rank(), world_size(), gather), progress_lines("Checking the data")


def print_data(dataset: "Dataset", last_line: str | None) -> None:
    from recplug.utils.distributed import own_rank

    if own_rank() == 0:
        for heading, each in (("Data", dataset), ("Held out", dataset.validation)):
            if each:
                console.print(f"{heading}: {each.description}", *(f"Note: {note}" for note in each.notes), sep="\n")
        if last_line:
            console.print(last_line)


@contextmanager
def progress_bar() -> Iterator[Callable[["Report"], None]]:
    """Gives a function that shows the training loop's reports."""
    columns = (
        "Training",
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(),
    )
    bar = Progress(*columns, console=console, disable=not console.is_interactive)
    task = bar.add_task("", total=None)

    def show(report: "Report") -> None:
        values = "  ".join(f"{name} {value:.4f}" for name, value in report.values.items())
        line = f"Step {report.step}/{report.total_steps}  {report.phase}  {values}"
        if report.phase != "train":
            console.print(line.rstrip())
            return
        part_before = bar.tasks[0].completed * _LINES_IN_A_LOG // report.total_steps
        bar.update(task, completed=report.step, total=report.total_steps, description=values)
        if bar.disable and report.step * _LINES_IN_A_LOG // report.total_steps > part_before:
            console.print(line)

    with bar:
        # Rich hides the cursor, and a rank that is ended by a signal would leave it hidden.
        console.show_cursor(True)
        yield show
