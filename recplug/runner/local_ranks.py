"""The built-in launcher: starts ranks on this machine, and reports the first cause of their failure once."""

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from recplug.runner.environment import is_main_process
from recplug.runner.errors import EXPLAINED_ERRORS, JobError, RankCrash, RankDied, RankFroze
from recplug.runner.process_group import process_group
from recplug.utils.log_filters import hide_routine_warnings

Result = TypeVar("Result")

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGBUS)


def start_ranks(function: Callable[..., Result], args: Sequence[Any], nproc: int, timeout_seconds: float) -> Result:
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
    hide_routine_warnings()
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
        kind = RankCrash if -failure.exitcode in _CRASHES else JobError
        return kind(f"rank {rank} was killed by {failure.signal_name()}")
    return reported or RankCrash(f"rank {rank} exited with status {failure.exitcode}")
