"""Runs a module in a process of its own, which may crash or hang without taking this one along."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    output: str
    failure: str | None  # how it ended, unless well


def run_module(module: str, timeout_seconds: float, environment: Mapping[str, str] | None = None) -> Outcome:
    # It finds the modules that this process finds, and is no rank of a launcher that started this process.
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})}
    variables.pop("RANK", None)
    command = [sys.executable, "-P", "-m", module]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        ) as child,
    ):
        try:
            failure = _describe(child.wait(timeout_seconds))
        except subprocess.TimeoutExpired:
            failure = f"it did not finish in {timeout_seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        return Outcome(log.read(), failure)


def _describe(status: int) -> str | None:
    if status < 0:
        return f"Python crashed ({signal.strsignal(-status)})"
    return f"Python exited with status {status}" if status else None
