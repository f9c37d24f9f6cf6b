"""What the commands that train do before their first step: some of it alone, and the rest on all ranks."""

import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recplug.app.cli.progress import checking_together, print_data
from recplug.app.runner.errors import JobError
from recplug.checkpoint.lock import WriterLock
from recplug.checkpoint.store import Location, Url, locate
from recplug.errors import ConfigError

if TYPE_CHECKING:
    from recplug.app.data.dataset import Dataset
    from recplug.app.data.log import Log
    from recplug.app.data.sources import Source
    from recplug.app.dlrm.config import Job
    from recplug.app.dlrm.trained import TrainedRun


@dataclass(frozen=True)
class Start:
    command: str
    job: "Job"
    source: "Source"
    validation: "Log | None"
    parent: "TrainedRun | None"  # that of --init-from
    name: str
    launch_id: str | None
    out: Location | None
    overwrite: bool

    @contextmanager
    def on_rank(self) -> Iterator[tuple["Dataset", Location, WriterLock]]:
        """A collective, which checks the data and claims the run's folder. Rank 0 holds its lock until the end."""
        from recplug.app.data.sources import load_dataset
        from recplug.app.dlrm import run_folder
        from recplug.app.dlrm.model import check_dense_layers_fit
        from recplug.app.dlrm.scores import check_groups_fit
        from recplug.utils import distributed

        with ExitStack() as held:
            lock = self._lock(self.out, held) if self.out else None  # before the data is checked, which may take long
            dataset = load_dataset(self.source, *checking_together(), self.validation)
            check_dense_layers_fit(self.job, dataset)
            check_groups_fit(self.job, len(dataset.held_out(self.job.data.eval_fraction)[1]))
            run = run_folder.identity(self.job, dataset, self.command, self.parent.tag if self.parent else None)
            out = self.out or distributed.from_rank_0(Path("runs", f"{self.name}-{self._tag(run)}"))
            lock = lock or self._lock(out, held)
            try:
                distributed.on_rank_0(lambda: run_folder.claim(out, run, self.overwrite, self.job, dataset.vocabulary))
                print_data(dataset, f"Starting from: {self.parent}" if self.parent else None)
                yield dataset, out, lock
            except OSError as error:
                raise JobError(f"the run in {out} cannot go on: {error}") from None

    def _lock(self, out: Location, held: ExitStack) -> WriterLock:
        from recplug.app.dlrm import run_folder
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
    init_from: str | None = None,
    trained_on: Path | None = None,
    step: int | None = None,
) -> Start:
    from recplug.app.data.sources import open_source, open_validation
    from recplug.app.dlrm.config import DEFAULT_JOB, load_job
    from recplug.app.dlrm.trained import open_parent

    folder = None if out is None else locate(out)
    job_file = job_file or DEFAULT_JOB
    job = load_job(job_file, overrides or (), data, sharding)
    job.check_trainable()
    if command == "compare" and not job.data.has_held_out_rows:
        raise ConfigError("a comparison needs rows to evaluate; set data.eval_fraction or data.eval_path")
    if trained_on and init_from is None:
        raise ConfigError("--trained-on names the data of the run that --init-from names; give both, or neither")
    if step and init_from is None:
        raise ConfigError("--step names a checkpoint of the run that --init-from names; give that too")
    parent = None if init_from is None else open_parent(init_from, trained_on, step, job, folder, overwrite)
    for each in (folder, parent and parent.folder):
        if isinstance(each, Url):
            each.limit_silence(job.train.timeout_seconds)
    source = open_source(job.data, parent.vocabulary if parent else None, job.metrics.group_by)
    validation = open_validation(job.data, source, job.metrics.group_by)
    job.sharding.check_patterns(source.table_rows)
    if parent:
        parent.check_same_optimizers(job, source.table_rows)

    # After the checks, so that a mistake is reported without the wait for torch.
    from recplug.app.dlrm import run_folder
    from recplug.app.dlrm.tables import check_table_names
    from recplug.app.runner.environment import is_main_process, launch_id

    check_table_names(source.table_rows)
    if overwrite and launch_id():
        raise ConfigError("--overwrite would also wipe the run at each of the launcher's restarts; use another --out")
    if folder and is_main_process():  # before the wait for the ranks
        run_folder.make(folder)
    return Start(command, job, source, validation, parent, job_file.stem, launch_id(), folder, overwrite)
