"""The arguments that several commands take."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from recplug.errors import ConfigError, InputError
from recplug.shipped import find_config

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
TrainedOn = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The original data of a ratings run of recplug 0.1.0, which has no vocabulary."),
]
ReadingOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Changes how files are read, as in data.separator=tab. Repeatable."
    ),
]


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
    target = out.resolve()  # a link to the file stays one
    draft = target.with_name(f".recplug-{os.getpid()}")
    try:
        if _is_stream(out):
            out.write_text(text)
        else:
            draft.write_text(text)
            draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def _is_stream(out: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which must not be replaced."""
    return out.exists() and not out.is_file()
