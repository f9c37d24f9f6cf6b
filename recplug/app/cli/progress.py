"""What a command shows while it works: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import filesize
from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from recplug.app.cli.console import console
from recplug.app.dlrm.outputs import Report

if TYPE_CHECKING:
    from recplug.app.data.dataset import Dataset
    from recplug.app.data.log import ReaderGroup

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
    from recplug.app.data.log import ReaderGroup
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


class _TrainingBar(Progress):
    """The figures go below the bar, since beside it a narrow terminal would cut them off."""

    lines: tuple[str, ...] = ()

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(line, no_wrap=False, overflow="fold") for line in self.lines)


@contextmanager
def progress_bar() -> Iterator[Callable[[Report], None]]:
    """Gives a function that shows the training loop's reports."""
    columns = "Training", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = _TrainingBar(*columns, console=console, disable=not console.is_interactive)
    task = bar.add_task("", total=None)
    bad_ids = 0  # of all reports, or one in a report that is never shown would be missed

    def show(report: Report) -> None:
        nonlocal bad_ids
        heading = f"Step {report.step}/{report.total_steps}  {report.phase}"
        scores = [f"{name} {value:.4f}" for name, value in report.values.items()]
        found = int(report.watched.get("bad_ids", 0))
        if report.phase != "train":
            console.print(heading, *scores, *([f"bad ids {found:,}"] if found else []), sep="  ")
            return
        bad_ids += found
        learning = "  ".join([*scores, *_learning(report.watched)])
        bar.lines = learning, "  ".join([*_speed(report.watched), f"bad ids {bad_ids:,}"])
        part_before = bar.tasks[0].completed * _LINES_IN_A_LOG // report.total_steps
        bar.update(task, completed=report.step, total=report.total_steps)
        if bar.disable and report.step * _LINES_IN_A_LOG // report.total_steps > part_before:
            console.print(heading, "\n  ".join(bar.lines), sep="  ")

    with bar:
        # Rich hides the cursor, and a rank that is ended by a signal would leave it hidden.
        console.show_cursor(True)
        yield show


def _learning(watched: dict[str, float]) -> list[str]:
    rates = f"lr {watched['lr/dense']:.3g}"
    if tables := sorted({rate for name, rate in watched.items() if name.startswith("lr/tables")}):
        rates += f", tables {tables[0]:.3g}" + (f" to {tables[-1]:.3g}" if len(tables) > 1 else "")
    return [f"calibration {watched['calibration']:.3f}", rates]


def _speed(watched: dict[str, float]) -> list[str]:
    waits = (f"{cause} {watched[key]:.0%}" for cause in ("data", "ranks") if (key := f"waiting/{cause}") in watched)
    return [
        f"{watched['samples_per_second']:,.0f} samples/s",
        f"wait: {', '.join(waits)}",
        f"wire {filesize.decimal(round(watched['wire_bytes_per_step']))}/step",
    ]
