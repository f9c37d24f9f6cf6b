"""The command line. Commands import torch only once they run, so that `--help` is quick and works without it."""

import sys

import typer

from recplug.cli.bench import bench
from recplug.cli.compare import compare
from recplug.cli.plan import plan
from recplug.cli.train import train
from recplug.jobs.errors import EXPLAINED_ERRORS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(train)
app.command()(plan)
app.command()(compare)
app.command()(bench)


@app.callback()
def _group() -> None:
    """Train sharded embeddings with TorchRec, faster and with fewer bytes on the wire."""


def main() -> None:
    try:
        app(prog_name="recplug")
    except EXPLAINED_ERRORS as error:
        # One write, so that the messages of ranks under torchrun do not interleave.
        sys.stderr.write(f"error: {error}\n")
        sys.exit(1)
