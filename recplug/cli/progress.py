"""Training progress: a bar on a terminal, and plain lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from recplug.cli.console import console

if TYPE_CHECKING:
    from recplug.dlrm.outputs import Report

_LINES_IN_A_LOG = 5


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
