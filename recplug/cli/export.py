"""`recplug export`."""

from pathlib import Path
from typing import Annotated

import typer

from recplug.cli.console import console
from recplug.cli.options import ReadingOverrides, RunFolder, TrainedOn
from recplug.errors import ConfigError, did_you_mean, quote


def export(
    folder: RunFolder,
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or an earlier export to replace.")],
    vectors: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Also writes a table's vectors as Parquet. Repeatable.")
    ] = None,
    trained_on: TrainedOn = None,
    overrides: ReadingOverrides = None,
) -> None:
    """Write a run's model as files that load with torch alone."""
    from recplug.checkpoint.store import locate
    from recplug.data.features import features_of
    from recplug.dlrm.export.folder import check_export_folder
    from recplug.dlrm.trained import open_run

    if not isinstance(target := locate(out), Path):
        raise ConfigError(f"--out {target}: an export goes into a local folder, which you can then copy there")
    check_export_folder(target)
    run = open_run(folder, overrides or (), trained_on)
    features = features_of(run.job.data, run.vocabulary)
    for name in vectors or ():
        if name not in features.tables:
            raise ConfigError(f"--vectors: the run has no table {quote(name)}; {did_you_mean(name, features.tables)}")

    from recplug.dlrm.export.write import write_export

    console.print(f"Model: {run}")
    write_export(run, features, target, vectors or ())
    console.print(f"Wrote {', '.join(sorted(path.name for path in target.iterdir()))} to {target}")
