"""The commands that use a trained run: `recplug eval`, `recplug predict` and `recplug export`."""

from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recplug.app.cli.console import (
    Nproc,
    ReadingOverrides,
    RunFolder,
    Step,
    TrainedOn,
    check_out_file,
    console,
    scores_table,
    write_out_file,
)
from recplug.app.cli.progress import checking_together, print_data, progress_lines
from recplug.errors import ConfigError, InputError, did_you_mean, quote

if TYPE_CHECKING:
    from recplug.app.data.dataset import Dataset
    from recplug.app.data.log import Log
    from recplug.app.data.sources import Source
    from recplug.app.dlrm.outputs import Evaluation
    from recplug.app.dlrm.trained import TrainedRun

_ROWS = "A file, glob or folder, with the columns of the run's data."


class Dtype(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


def evaluate(
    folder: RunFolder,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help=f"{_ROWS} By default its held-out rows.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also writes the scores there, as JSON.")] = None,
    trained_on: TrainedOn = None,
    nproc: Nproc = None,
    overrides: ReadingOverrides = None,
    step: Step = None,
) -> None:
    """Score a run's model on labelled rows."""
    from recplug.app.data.sources import open_log, open_source
    from recplug.app.dlrm.outputs import as_json
    from recplug.app.dlrm.trained import open_run

    check_out_file(out)
    run = open_run(folder, overrides or (), trained_on, step)
    config, group_by = run.job.data, run.job.metrics.group_by
    _spare_inputs(out, run, data, trained_on, config.path, config.eval_path)
    if path := data or config.eval_path:
        source: Source = open_log(path, config, run.vocabulary, group_by=group_by)
    elif config.eval_fraction and (config.source == "synthetic" or trained_on or config.path):
        source = open_source(config.model_copy(update={"path": trained_on or config.path}), run.vocabulary, group_by)
    else:
        raise ConfigError(f"{run.folder} names no held-out rows; give --data PATH")

    from recplug.app.runner.run import run_on_ranks

    arguments = run, source, bool(path), not data
    if scores := run_on_ranks(_evaluate_on_rank, arguments, nproc, run.job.train.timeout_seconds):
        table = scores_table(scores, "loss", "calibration")
        table.add_row("Samples", f"{scores.eval_samples:,}")
        console.print(table)
        if out:
            write_out_file(out, as_json({**scores.content(), "step": run.step, "checkpoint": str(run.checkpoint)}))


def _evaluate_on_rank(run: "TrainedRun", source: "Source", every_row: bool, held_out: bool) -> "Evaluation":
    from recplug.app.data.log import Log
    from recplug.app.data.sources import load_dataset, load_validation
    from recplug.app.dlrm.evaluation import evaluate_rows
    from recplug.app.dlrm.migrations import check_held_out
    from recplug.app.dlrm.model import load_model
    from recplug.app.dlrm.scores import check_groups_fit
    from recplug.app.dlrm.step import Stepper
    from recplug.utils import distributed

    if every_row and isinstance(source, Log):
        dataset: Dataset = load_validation(source, *checking_together())
        rows = range(dataset.stats.count)
        if held_out:
            files = dataset.files.values()
            distributed.on_rank_0(partial(check_held_out, run.checkpoint, run.job.data, run.vocabulary, files))
    else:
        dataset = load_dataset(source, *checking_together())
        run.check_samples(dataset.stats.checksum, run.job.data.path)
        rows = dataset.split(run.job.data.eval_fraction)[1]
    check_groups_fit(run.job, len(rows))
    print_data(dataset, f"Model: {run}")
    stepper = Stepper(load_model(run.job, dataset, run.checkpoint), run.job.train)
    return evaluate_rows(stepper, run.job, dataset, rows)


def predict(
    folder: RunFolder,
    data: Annotated[Path, typer.Option(metavar="PATH", help=f"{_ROWS} It needs no label.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .parquet or .csv file to write.")],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copies a column of the data to the file. Repeatable.")
    ] = None,
    trained_on: TrainedOn = None,
    nproc: Nproc = None,
    overrides: ReadingOverrides = None,
    step: Step = None,
) -> None:
    """Write a run's prediction for each row, in the rows' order."""
    from recplug.app.data.sources import open_log
    from recplug.app.dlrm.prediction_file import check_prediction_file
    from recplug.app.dlrm.trained import open_run

    check_out_file(out)
    run, kept = open_run(folder, overrides or (), trained_on, step), tuple(dict.fromkeys(keep or ()))
    log = open_log(data, run.job.data, run.vocabulary, labelled=False, keep=kept)
    check_prediction_file(out, kept, run.job.data.for_each_label("prediction"))
    _spare_inputs(out, run, data, trained_on)

    from recplug.app.runner.run import run_on_ranks

    if count := run_on_ranks(_predict_on_rank, (run, log, out), nproc, run.job.train.timeout_seconds):
        console.print(f"Wrote {count:,} prediction{'s' * (count > 1)} to {out}")


def _predict_on_rank(run: "TrainedRun", source: "Log", out: Path) -> int:
    from recplug.app.data.log import scan
    from recplug.app.dlrm.evaluation import predictions
    from recplug.app.dlrm.model import load_model
    from recplug.app.dlrm.prediction_file import PredictionFile
    from recplug.app.runner.errors import cleaning_up
    from recplug.utils import distributed

    log = scan(source, *checking_together())
    print_data(log, f"Model: {run}")
    model = load_model(run.job, log, run.checkpoint)
    names = run.job.data.for_each_label("prediction")
    file, show, done = PredictionFile(out, len(names)), progress_lines("Predicting"), 0
    with cleaning_up(file.discard):
        for tables in predictions(model, log, run.job.train.batch_size, names):
            distributed.all_or_none(partial(file.add, tables))
            show((done := done + sum(map(len, tables))) / log.stats.count)
        distributed.on_rank_0(file.finish)
    return done


def export(
    folder: RunFolder,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier export to replace.")],
    vectors: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Also writes a table's vectors as Parquet. Repeatable.")
    ] = None,
    trained_on: TrainedOn = None,
    overrides: ReadingOverrides = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the tables. int8 has a scale for each row.")] = Dtype.fp32,
    step: Step = None,
) -> None:
    """Write a run's model as files that load with torch alone."""
    from recplug.app.data.features import features_of
    from recplug.app.dlrm.export_folder import check_export_folder
    from recplug.app.dlrm.trained import open_run
    from recplug.checkpoint.store import locate

    if not isinstance(target := locate(out), Path):
        raise ConfigError(f"--out {target}: an export goes into a local folder, which you can then copy there")
    check_export_folder(target)
    run = open_run(folder, overrides or (), trained_on, step)
    features = features_of(run.job.data, run.vocabulary)
    for name in vectors or ():
        if name not in features.own_tables:
            raise ConfigError(
                f"--vectors: the run has no table {quote(name)}; {did_you_mean(name, features.own_tables)}"
            )

    from recplug.app.dlrm.export import write_export

    console.print(f"Model: {run}")
    write_export(run, features, target, vectors or (), dtype.value)
    console.print(f"Wrote {', '.join(sorted(path.name for path in target.iterdir()))} to {target}")


def _spare_inputs(out: Path | None, run: "TrainedRun", *data: Path | None) -> None:
    """Refuses an --out that would replace data, or a file of the run."""
    from recplug.app.data.files.reader import find_files
    from recplug.app.data.sources import expanded
    from recplug.app.dlrm.run_folder import OUTPUTS

    if not (out and out.exists()):
        return
    own = [run.folder / name for name in OUTPUTS] if isinstance(run.folder, Path) else []
    for path in (*own, *map(expanded, filter(None, data))):
        with suppress(InputError):  # it names no file
            if any(each.exists() and out.samefile(each) for each in find_files(path)[0]):
                raise ConfigError(f"--out {out} would replace a file of the data or of the run; choose another")
