"""Runs a part of the check in other processes, so that a crash or a hang ends only the case that caused it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from recplug.utils import devices
from tests.ranks import RankGroup

OUT_OF_TIME = "the time limit was reached; --minutes raises it"


@dataclass
class Part:
    title: str
    passed: dict = field(default_factory=dict)  # what each case returned
    failed: dict = field(default_factory=dict)  # each case's error
    note: str = ""
    seconds: float = 0.0


def _on_rank(case, device):
    if device == "cpu":
        devices.kernels_for = lambda device: "triton"
        warnings.simplefilter(
            "ignore", RuntimeWarning
        )  # NumPy's, of the overflows that the interpreter is meant to have
    assert devices.kernels_for(torch.device(device)) == "triton"
    result = case(device)
    if device == "cuda":
        torch.cuda.synchronize()  # so that a kernel's fault is laid on its own case
    return result


def run_cases(title, cases, device, deadline, ranks=1, backend="gloo", groups=1):
    """The groups take cases from one queue. A fault spoils a CUDA context, so a group that has failed is replaced."""
    part, waiting, start = Part(title), deque(cases.items()), time.monotonic()

    def serve(_):
        group = None
        with suppress(IndexError):
            while True:
                name, case = waiting.popleft()
                try:
                    assert time.monotonic() < deadline
                    group = group or RankGroup(ranks, backend)
                    part.passed[name] = group.call(_on_rank, (case, device), {}, deadline - time.monotonic())[0]
                except Exception as error:
                    part.failed[name] = str(error) if time.monotonic() < deadline else OUT_OF_TIME
                    group = group and group.close()
                print(f"{title}: {name} {'FAILED' if name in part.failed else 'passed'}", file=sys.stderr)
        if group:
            group.close()

    with ThreadPoolExecutor(groups) as threads:
        list(threads.map(serve, range(groups)))
    part.seconds = time.monotonic() - start
    return part


def run_module(title, arguments, deadline):
    """`python -m`. The part has one case, whose result is the output."""
    part, start = Part(title), time.monotonic()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"COLUMNS": "120"}
    print(f"{title}: running", file=sys.stderr)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=log, env=environment, start_new_session=True)
        try:
            ending = (code := process.wait(deadline - start)) and f"exit status {code}"
        except subprocess.TimeoutExpired:
            ending = OUT_OF_TIME
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the ranks that it has started
            process.wait()
        output.seek(0), log.seek(0)
        name = " ".join(arguments[:2])
        if ending:
            part.failed[name] = f"{log.read()}{output.read()}\n{ending}"
        else:
            part.passed[name] = output.read().strip()
    part.seconds = time.monotonic() - start
    return part
