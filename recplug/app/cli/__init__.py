"""The command line. Commands import torch only once they run, so that `--help` is quick and works without it."""

import sys

import typer

from recplug.app.cli.bench import bench
from recplug.app.cli.doctor import InstallError, doctor, guarded, warm
from recplug.app.cli.plan import plan
from recplug.app.cli.score import evaluate, export, predict
from recplug.app.cli.train import compare, train
from recplug.app.runner.errors import EXPLAINED_ERRORS, explaining_shortages
from recplug.utils.log_filters import hide_import_warnings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(guarded(train))
app.command("eval")(guarded(evaluate))
app.command()(guarded(predict))
app.command()(guarded(export))
app.command()(guarded(plan))
app.command()(guarded(compare))
app.command()(guarded(bench))
app.command()(guarded(warm))
app.command()(doctor)


@app.callback()
def _group() -> None:
    """Train sharded embeddings with TorchRec, faster and with fewer bytes on the wire."""


def main() -> None:
    hide_import_warnings()
    try:
        with explaining_shortages():
            app(prog_name="recplug")
    except (*EXPLAINED_ERRORS, InstallError) as error:
        # One write, so that the messages of ranks under torchrun do not interleave.
        sys.stderr.write(f"error: {error}\n")
        sys.exit(1)
