"""Runs a function on every rank: on local ranks started here, or as one of those that torchrun started."""

import logging
import math
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from recplug.app.runner.environment import is_main_process, under_launcher
from recplug.app.runner.errors import EXPLAINED_ERRORS, JobError, RankCrash, RankDied, RankFroze, explaining_shortages
from recplug.errors import ConfigError
from recplug.utils.devices import own_gpu
from recplug.utils.log_filters import hide_routine_warnings

Result = TypeVar("Result")

_DEFAULT_CPU_RANKS = 2
_POLL_SECONDS = 0.02
# The launcher names only one rank that has ended. So a rank that has lost a peer stays until it has seen that one.
_LINGER_SECONDS = 5
# Of the timeout, the share for which a rank waits on the others. The rest is for ending them all.
_WAITING_SHARE = 0.75
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error|has ended, or|(?P<late>[Tt]imed out|Application timeout)"
)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGBUS)
_FEWER_RANKS = "use fewer ranks, or set CUDA_VISIBLE_DEVICES='' to run on CPU"


def run_on_ranks(
    function: Callable[..., Result], args: Sequence[Any] = (), nproc: int | None = None, timeout_seconds: float = 1800
) -> Result | None:
    """Calls `function(*args)` on each rank of a new process group, and returns rank 0's result.

    Starts `nproc` local ranks: by default one per GPU, or two on CPU. The call and its result must pickle. A rank's
    ConfigError, InputError or JobError is raised here as it is, and any other failure as a JobError.
    Under torchrun this process is one of the ranks, and all but rank 0 get None.
    If a rank dies or freezes, the others give up within `timeout_seconds`.
    """
    if not under_launcher():
        if nproc is None:
            nproc = torch.cuda.device_count() if torch.cuda.is_available() else _DEFAULT_CPU_RANKS
        _check_gpus(nproc)
        return _start_ranks(function, args, nproc, timeout_seconds)
    started = int(os.environ["LOCAL_WORLD_SIZE"])
    if nproc not in (None, started):
        raise ConfigError(f"--nproc is {nproc}, but the launcher started {started} on this node; leave --nproc out")
    if torch.cuda.device_count() != 1:  # a scheduler may show each rank only its own; see _refuse_shared_gpus
        _check_gpus(started)
    hide_routine_warnings()
    with process_group(timeout_seconds):
        result = function(*args)
    return result if is_main_process() else None


def _check_gpus(nproc: int) -> None:
    if torch.cuda.is_available() and nproc > (gpus := torch.cuda.device_count()):
        raise ConfigError(f"{nproc} ranks need a GPU each, and this node has {gpus}; {_FEWER_RANKS}")


@contextmanager
def process_group(timeout_seconds: float) -> Iterator[None]:
    """This rank's process group, from the launcher's environment. A lost peer becomes a JobError."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
    timeout = timedelta(seconds=_WAITING_SHARE * timeout_seconds)
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        store = fresh_store(store, rank, world_size, timeout)
        device = own_gpu() if torch.cuda.is_available() else None
        if device:
            torch.cuda.set_device(device)
            _refuse_shared_gpus(store, rank, world_size, device)
        backend = "nccl" if device else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=device
        )
        with explaining_shortages():
            yield
        # Skipped after a failure, when the other ranks may never arrive. The launcher ends them.
        dist.barrier()
    except RuntimeError as error:
        if isinstance(error, JobError) or not (lost := _LOST_PEER.search(str(error))):
            raise
        who = f"rank {os.environ['RANK']}"
        if lost["late"]:
            raise RankFroze(
                f"{who} waited {timeout.total_seconds():g} s for another rank, which seems frozen; "
                "if it is only slow, raise train.timeout_seconds"
            ) from None
        raise RankDied(f"{who} lost its connection to another rank, which has died") from None
    dist.destroy_process_group()


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """A part of the store that only this attempt's ranks use, since torchrun's has the last attempt's addresses.

    Each node counts its own restarts, so that count cannot name the attempt. Rank 0 makes a name up, and gives it to
    whoever asks. What a rank of an earlier attempt asked is answered too, and harms nothing.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"recplug/asks/{rank}", own)
        name = store.get(f"recplug/answers/{own}").decode()
        store.set(f"recplug/joined/{name}/{rank}", "")
        return dist.PrefixStore(name, store)
    deadline = time.monotonic() + timeout.total_seconds()
    for peer in range(1, world_size):
        while not store.check([f"recplug/joined/{own}/{peer}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"timed out waiting for rank {peer}")
            store.set(f"recplug/answers/{store.get(f'recplug/asks/{peer}').decode()}", own)
            time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(own, store)


def _refuse_shared_gpus(store: dist.Store, rank: int, world_size: int, device: torch.device) -> None:
    """Ranks that each see one GPU all call it cuda:0, whether or not it is the same one."""
    store.set(f"recplug/gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    owners: dict[bytes, int] = {}
    for peer, gpu in enumerate(store.multi_get([f"recplug/gpu/{peer}" for peer in range(world_size)])):
        if owners.setdefault(gpu, peer) != peer:
            raise ConfigError(f"ranks {owners[gpu]} and {peer} need a GPU each, and have the same one; {_FEWER_RANKS}")


def _start_ranks(function: Callable[..., Result], args: Sequence[Any], nproc: int, timeout_seconds: float) -> Result:
    """The built-in launcher: starts ranks on this machine, and reports the first cause of their failure once."""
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
        if isinstance(error, RankDied):
            time.sleep(_LINGER_SECONDS)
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
