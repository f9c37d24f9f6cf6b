"""Real ranks for tests: processes that live across tests."""

import contextlib
import datetime
import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait
from unittest.mock import patch

TIMEOUT_SECONDS = int(os.environ.get("RECPLUG_TEST_TIMEOUT", 180))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def _serve(rank, world_size, backend, store, pipe):
    import torch
    import torch.distributed as dist

    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.triton_tools import speed_up_the_interpreter

        speed_up_the_interpreter()
    torch.set_num_threads(1)
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), LOCAL_RANK=str(rank))
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world_size, timeout=timeout)
    while True:
        request = pipe.recv_bytes()
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class RankGroup:
    def __init__(self, world_size, backend, interpreted=False):
        # The fork server is past reading TRITON_INTERPRET. And if its import of TorchRec has asked for a device, its
        # forks cannot use CUDA.
        context = multiprocessing.get_context("spawn") if interpreted or backend != "gloo" else _context
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            store = f"{self.folder.name}/store"
            process = context.Process(target=_serve, args=(rank, world_size, backend, store, theirs), daemon=True)
            with patch.dict(os.environ, TRITON_INTERPRET="1") if interpreted else contextlib.nullcontext():
                process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, function, args, kwargs, timeout=TIMEOUT_SECONDS):
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results = {}
        while len(results) < len(self.pipes):
            ready = wait([pipe for rank, pipe in enumerate(self.pipes) if rank not in results], timeout)
            assert ready, f"ranks hung; only {sorted(results)} returned"
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    passed, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {rank} died") from None
                assert passed, f"rank {rank} failed:\n{results[rank]}"
        return [results[rank] for rank in range(len(self.pipes))]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_groups = {}


def on_ranks(world_size, function, *args, backend="gloo", interpreted=False, **kwargs):
    """Calls a module-level function on every rank of a process group, and returns the results by rank.

    Ranks that are `interpreted` run Triton's kernels on CPU tensors.
    """
    key = world_size, backend, interpreted
    if key not in _groups:
        _groups[key] = RankGroup(*key)
    try:
        return _groups[key].call(function, args, kwargs)
    except BaseException:
        _groups.pop(key).close()  # the other ranks may be stuck in a collective
        raise


def close_ranks(world_size=None):
    for key in [key for key in _groups if world_size in (None, key[0])]:
        _groups.pop(key).close()


@contextlib.contextmanager
def logged_warnings():
    """Gives the list of what recplug warns of inside, since pytest's caplog does not reach a rank."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("recplug").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("recplug").removeHandler(handler)
