"""Runs a function on every rank: on local ranks started here, or as one of those that torchrun started."""

import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from recplug.errors import ConfigError
from recplug.jobs.errors import EXPLAINED_ERRORS, JobError, RankCrash, RankDied, RankFroze
from recplug.jobs.group import process_group

Result = TypeVar("Result")

_DEFAULT_CPU_RANKS = 2


def run_on_ranks(
    function: Callable[..., Result], args: Sequence[Any] = (), nproc: int | None = None, timeout_seconds: float = 1800
) -> Result | None:
    """Calls `function(*args)` on each rank of a new process group, and returns rank 0's result.

    Starts `nproc` local ranks: by default one per GPU, or two on CPU. The call and its result must pickle. A rank's
    ConfigError, InputError or JobError is raised here as it is, and any other failure as a JobError.
    Under torchrun this process is one of the ranks, and all but rank 0 get None.
    If a rank dies or freezes, the others give up within `timeout_seconds`.
    """
    if not _under_launcher():
        return _start_ranks(function, args, nproc, timeout_seconds)
    started = int(os.environ["LOCAL_WORLD_SIZE"])
    if nproc not in (None, started):
        raise ConfigError(f"--nproc is {nproc}, but the launcher started {started} on this node; leave --nproc out")
    _check_gpus(started)
    _quiet_torchrec()
    with process_group(timeout_seconds):
        result = function(*args)
    return result if is_main_process() else None


def is_main_process() -> bool:
    """Whether this process speaks for the job: it is rank 0, or it will start the ranks."""
    return not _under_launcher() or os.environ["RANK"] == "0"


def launch_id() -> str | None:
    """Under a launcher, a name that all ranks have alike, and that its restarts keep."""
    return os.environ.get("TORCHELASTIC_RUN_ID", "none") if _under_launcher() else None


def rank_device() -> torch.device:
    """The device of this rank of the current process group."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _under_launcher() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))


def _check_gpus(nproc: int) -> None:
    if torch.cuda.is_available() and nproc > (gpus := torch.cuda.device_count()):
        raise ConfigError(
            f"{nproc} ranks need a GPU each, and this node has {gpus}; "
            "use fewer ranks, or set CUDA_VISIBLE_DEVICES='' to run on CPU"
        )


def _quiet_torchrec() -> None:
    """TorchRec and FBGEMM log routine events as warnings. LOGLEVEL, which torchrun also reads, brings them back."""
    if os.environ.get("LOGLEVEL", "").upper() not in ("INFO", "DEBUG"):
        for name in ("torchrec", "fbgemm_gpu", "torch.fx._symbolic_trace"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"torchrec\.")


def _start_ranks(
    function: Callable[..., Result], args: Sequence[Any], nproc: int | None, timeout_seconds: float
) -> Result:
    if nproc is None:
        nproc = torch.cuda.device_count() if torch.cuda.is_available() else _DEFAULT_CPU_RANKS
    _check_gpus(nproc)
    with tempfile.TemporaryDirectory(prefix="recplug-") as name, _launcher_contained():
        folder = Path(name)
        # Through a file, because the launcher expands `$` in its arguments, and feeds large ones to one rank at a time.
        with (folder / "call").open("wb") as file:
            pickle.dump((function, args, timeout_seconds), file, pickle.HIGHEST_PROTOCOL)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            shutdown_timeout=math.ceil(timeout_seconds),  # time to save a checkpoint
            logs_specs=DefaultLogsSpecs(name),
        )
        try:
            with _ending_frozen_ranks(folder):
                return pickle.loads(elastic_launch(config, _rank_main)(folder)[0])
        except ChildFailedError as error:
            raise _first_cause(folder, error) from None
        except SignalException as stop:
            if isinstance(reported := _reported(folder), JobError) and not isinstance(reported, RankDied):
                raise reported from None
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise JobError(f"stopped by {stop.sigval.name}") from None


@contextmanager
def _launcher_contained() -> Iterator[None]:
    """The launcher logs a failure several times over, with its own tracebacks, and leaves signal handlers behind."""
    logging.disable(logging.ERROR)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _rank_main(folder: Path) -> bytes:
    # Ctrl-C reaches every rank, and Python's handler would print a traceback for each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _quiet_torchrec()
    try:
        with (folder / "call").open("rb") as file:
            function, args, timeout_seconds = pickle.load(file)
        with process_group(timeout_seconds):
            result = function(*args)
        # Pickled here, or torch would send a tensor as shared memory that ends with this process.
        return pickle.dumps(result if is_main_process() else None)
    except EXPLAINED_ERRORS as error:
        _report(folder, error)
    except Exception:
        _report(folder, RankCrash(f"rank {os.environ['RANK']} failed:\n{traceback.format_exc().rstrip()}"))
    sys.exit(1)


def _report(folder: Path, error: Exception) -> None:
    """Keeps the first rank's error: later ones are mostly lost connections to that rank."""
    draft = folder / f"error-{os.getpid()}"
    draft.write_bytes(pickle.dumps(error))
    with suppress(FileExistsError):
        (folder / "error").hardlink_to(draft)


def _reported(folder: Path) -> Exception | None:
    return pickle.loads((folder / "error").read_bytes()) if (folder / "error").exists() else None


@contextmanager
def _ending_frozen_ranks(folder: Path) -> Iterator[None]:
    """The launcher would wait half a minute for a frozen rank to answer its SIGTERM."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            if isinstance(_reported(folder), RankFroze):
                for rank in multiprocessing.active_children():
                    rank.kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _first_cause(folder: Path, error: ChildFailedError) -> Exception:
    rank, failure = error.get_first_failure()
    reported = _reported(folder)
    # A killed rank reports nothing, and its peers may report the lost connection before the launcher ends them.
    if failure.exitcode < 0 and (reported is None or isinstance(reported, RankCrash | RankDied)):
        return JobError(f"rank {rank} was killed by {failure.signal_name()}")
    return reported or JobError(f"rank {rank} exited with status {failure.exitcode}")
