"""The command line. Commands import torch only once they run, so that `--help` is quick and works without it."""

import sys

import typer

from recplug.cli.bench import bench
from recplug.cli.compare import compare
from recplug.cli.doctor import doctor
from recplug.cli.export import export
from recplug.cli.plan import plan
from recplug.cli.score import evaluate, predict
from recplug.cli.train import train
from recplug.cli.warm import warm
from recplug.doctor.guard import InstallError, guarded
from recplug.runner.errors import EXPLAINED_ERRORS, explaining_shortages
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
