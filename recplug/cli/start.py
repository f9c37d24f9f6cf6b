"""What the commands that train do before their ranks start."""

import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from recplug.cli.console import console
from recplug.errors import ConfigError

if TYPE_CHECKING:
    from recplug.jobs.config import Job
    from recplug.jobs.data.samples import Dataset


def start_job(
    command: str,
    job_file: Path | None,
    data: Path | None,
    sharding: Path | None,
    overrides: list[str] | None,
    out: Path | None,
    overwrite: bool,
) -> tuple["Job", "Dataset", Path]:
    from recplug.jobs.data import load_dataset
    from recplug.jobs.job_file import DEFAULT_JOB, load_job

    job_file = job_file or DEFAULT_JOB
    job = load_job(job_file, overrides or (), data, sharding)
    job.check_trainable()
    dataset = load_dataset(job.data)
    job.sharding.check_patterns(dataset.table_rows)

    # After the checks, so that a mistake is reported without the wait for torch.
    from recplug.jobs import run_folder
    from recplug.jobs.outputs import make_run_folder
    from recplug.jobs.ranks import is_main_process, launch_id

    if overwrite and launch_id():
        raise ConfigError("--overwrite would also wipe the run at each of the launcher's restarts; use another --out")
    run = run_folder.identity(job, dataset, command)
    # A launcher's restart has to find the folder again, on every node.
    tag = f"{zlib.crc32(repr((launch_id(), run)).encode()):08x}" if launch_id() else time.strftime("%Y%m%d-%H%M%S")
    out = out or Path("runs", f"{job_file.stem}-{tag}")
    if is_main_process():
        make_run_folder(out)
        run_folder.claim(out, run, overwrite)
        console.print(f"Data: {dataset.description}")
        for note in dataset.notes:
            console.print(f"Note: {note}")
    return job, dataset, out
