"""Commands in a process of their own, without the seconds that it and each of its ranks would spend on imports.

The process comes from the fork server, which has imported TorchRec, and the launchers fork their ranks from it.
A test of what happens at import, or of a fresh interpreter, needs `run_command`.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import recplug
from recplug.app.runner import run
from tests.ranks import TIMEOUT_SECONDS


class Forked:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    def ranks(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return sorted(int(pid) for task in tasks for pid in task.read_text().split())

    def wait(self):
        self.process.join(TIMEOUT_SECONDS)
        output, errors = ((self._folder / name).read_text() for name in ("stdout", "stderr"))
        assert not self.process.is_alive(), f"it has not ended: {output}{errors}"
        return subprocess.CompletedProcess((), self.process.exitcode, output, errors)


@contextmanager
def forked(function, *args):
    """Starts a module-level function. If it still runs when the block ends, it is killed with its ranks."""
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("forkserver").Process(
            target=_main, args=(function, args, Path(folder), dict(os.environ))
        )
        process.start()
        job = Forked(process, Path(folder))
        try:
            yield job
        finally:
            if process.is_alive():
                for pid in (*job.ranks(), process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            process.join()


def run_forked(*arguments):
    """As `subprocess.run` of `recplug` with these arguments."""
    with forked(command, *arguments) as job:
        return job.wait()


def command(*arguments):
    sys.argv = ["recplug", *map(str, arguments)]
    runpy.run_module("recplug", run_name="__main__")


def under_torchrun(options, *arguments):
    from torch.distributed.run import main

    main([*options, "--start-method=fork", "--run-path", f"{recplug.__path__[0]}/__main__.py", *arguments])


def _main(function, args, folder, environment):
    for stream, name in ((1, "stdout"), (2, "stderr")):
        with (folder / name).open("w") as file:
            os.dup2(file.fileno(), stream)
    os.environ.clear()
    os.environ.update(environment, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    # A spawned rank would not have its launcher's handler.
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    with mock.patch.object(run, "LaunchConfig", partial(run.LaunchConfig, start_method="fork")):
        function(*args)
