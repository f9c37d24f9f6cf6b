"""What the commands that train do before their first step: some of it alone, and the rest on all ranks."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.store import Location, locate
from recplug.cli.console import console
from recplug.errors import ConfigError
from recplug.runner.errors import JobError

if TYPE_CHECKING:
    from recplug.data.dataset import Dataset
    from recplug.data.sources import Source
    from recplug.dlrm.config import Job

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Start:
    command: str
    job: "Job"
    source: "Source"
    name: str
    launch_id: str | None
    out: Location | None
    overwrite: bool

    @contextmanager
    def on_rank(self) -> Iterator[tuple["Dataset", Location, WriterLock]]:
        """A collective, which checks the data and claims the run's folder. Rank 0 holds its lock until the end."""
        from recplug.data.scan import ReaderGroup
        from recplug.data.sources import load_dataset
        from recplug.dlrm import run_folder
        from recplug.utils import distributed

        def claim() -> None:
            run_folder.claim(out, run, self.overwrite)
            console.print(f"Data: {dataset.description}")
            for note in dataset.notes:
                console.print(f"Note: {note}")

        with ExitStack() as held:
            lock = self._lock(self.out, held) if self.out else None  # before the data is checked, which may take long
            group = ReaderGroup(distributed.own_rank(), distributed.world_size(), distributed.gather)
            dataset = load_dataset(self.source, group, _progress_lines(silent=group.rank > 0))
            run = run_folder.identity(self.job, dataset, self.command)
            out = self.out or distributed.from_rank_0(Path("runs", f"{self.name}-{self._tag(run)}"))
            lock = lock or self._lock(out, held)
            try:
                distributed.on_rank_0(claim)
                yield dataset, out, lock
            except OSError as error:
                raise JobError(f"the run in {out} cannot go on: {error}") from None

    def _lock(self, out: Location, held: ExitStack) -> WriterLock:
        from recplug.dlrm import run_folder
        from recplug.utils import distributed

        lock = WriterLock(out)
        held.callback(lock.release)
        distributed.on_rank_0(lambda: run_folder.acquire(lock, out))
        if self.command == "train" and self.job.train.checkpoint_every:
            distributed.all_or_none(lambda: run_folder.check_shared(out))
        return lock

    def _tag(self, run: dict[str, Any]) -> str:
        if self.launch_id:  # a launcher's restart has to find the folder again
            return f"{zlib.crc32(repr((self.launch_id, run)).encode()):08x}"
        return time.strftime("%Y%m%d-%H%M%S")


def prepare(
    command: str,
    job_file: Path | None,
    data: Path | None,
    sharding: Path | None,
    overrides: list[str] | None,
    out: str | None,
    overwrite: bool,
) -> Start:
    from recplug.data.sources import open_source
    from recplug.dlrm.job_file import DEFAULT_JOB, load_job

    folder = None if out is None else locate(out)
    job_file = job_file or DEFAULT_JOB
    job = load_job(job_file, overrides or (), data, sharding)
    job.check_trainable()
    source = open_source(job.data)
    job.sharding.check_patterns(source.table_rows)

    # After the checks, so that a mistake is reported without the wait for torch.
    from recplug.dlrm import run_folder
    from recplug.dlrm.tables import check_table_names
    from recplug.runner.environment import is_main_process, launch_id

    check_table_names(source.table_rows)
    if overwrite and launch_id():
        raise ConfigError("--overwrite would also wipe the run at each of the launcher's restarts; use another --out")
    if folder and is_main_process():  # before the wait for the ranks
        run_folder.make(folder)
    return Start(command, job, source, job_file.stem, launch_id(), folder, overwrite)


def _progress_lines(silent: bool) -> Callable[[float], None]:
    last = time.monotonic()

    def show(share: float) -> None:
        nonlocal last
        if not silent and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            console.print(f"Checking the data: {share:.0%}")
            last = time.monotonic()

    return show
