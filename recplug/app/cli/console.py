"""What the commands share: their console and its tables, their arguments, and the file that --out names."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from recplug.app.dlrm.outputs import Evaluation
from recplug.errors import ConfigError, InputError
from recplug.shipped import find_config
from recplug.utils.drafts import Draft

# Paths and names are the user's text: brackets in them are not markup, and a wrapped path cannot be copied.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


JobFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="JOB", parser=find_config, help="A job config: a file, or a shipped one's name. By default synthetic."
    ),
]
DataPath = Annotated[
    Path | None, typer.Option(metavar="PATH", help="The file, glob or folder to read, in place of data.path.")
]
ShardingFile = Annotated[
    Path | None,
    typer.Option(
        metavar="CONFIG",
        parser=find_config,
        help="A sharding config, as a file or a name like balanced. Its keys replace those of the job's own.",
    ),
]
OutFolder = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where the outputs go: a path or a URL. By default new, under runs/.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Removes an earlier run from the --out folder first.")]
Nproc = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Ranks to start. By default one per GPU, or 2 on CPU.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Changes a key of the job, as in train.epochs=2. Repeatable."),
]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL, as `recplug train` wrote it.")]
Step = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Takes the run's checkpoint of that step, in place of its best.")
]
TrainedOn = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The original data of a ratings run of recplug 0.1.0, which has no vocabulary."),
]
ReadingOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Changes how files are read, as in data.separator=tab, or train.batch_size, train.timeout_seconds or "
        "metrics.group_by. Repeatable.",
    ),
]


def new_table(*headings: str) -> Table:
    """A heading that starts with ">" aligns its column to the right."""
    columns = (Column(each.removeprefix(">"), justify="right" if each[0] == ">" else "left") for each in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def scores_table(scores: Evaluation, *more: str) -> Table:
    """The first rows of a summary, with `more` of the scores. There are none if nothing was evaluated."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    headings = {"ne": "NE", "auc": "AUC", "gauc": "Grouped AUC"} | {key: key.capitalize() for key in more}
    for key, heading in headings.items():
        if (mean := scores.means()[key]) is not None:
            own = (
                f"{name} {value:.4f}" for name, each in scores.tasks.items() if (value := vars(each)[key]) is not None
            )
            table.add_row(heading, f"{mean:.4f}" + f" ({', '.join(own)})" * (len(scores.tasks) > 1))
    for name, mean in scores.twa.items() if scores.tasks else ():
        table.add_row(f"TWA {name}", "no weight" if mean is None else f"{mean:.4f}")
    return table


def print_table(table: Table) -> None:
    """At its full width: squeezed into a narrow terminal or a log, it would lose digits."""
    table.width = console.measure(table, options=console.options.update(max_width=1000)).maximum
    console.print(table)


def check_out_file(out: Path | None) -> None:
    """Before the work, so that its result is not lost."""
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise ConfigError(f"--out {out}: name a file in a folder that exists")
    if out and not _is_stream(out):
        try:
            tempfile.TemporaryFile(dir=out.resolve().parent).close()
        except OSError as error:
            raise ConfigError(f"--out {out}: cannot write to its folder: {error.strerror}; choose another") from None


def write_out_file(out: Path, text: str) -> None:
    """The file has its old content or all of the new."""
    try:
        if _is_stream(out):
            out.write_text(text)
        else:
            with Draft(out.resolve()) as draft:  # a link to the file stays one
                draft.write_text(text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _is_stream(out: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which must not be replaced."""
    return out.exists() and not out.is_file()
