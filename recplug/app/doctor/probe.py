"""Tries the imports in a process of its own, which reports before each, so that a crash has a culprit."""

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_MARK = "recplug-probe "
_IMPORTS = (
    "torch",
    "fbgemm_gpu",
    "torchrec",
    "torchrec.metrics.metric_module",
    "recplug.sharding",
    "recplug.app.dlrm.loop",
    "recplug.app.data.sources",
    "recplug.app.dlrm.compare",
)


@dataclass(frozen=True)
class Imports:
    failed: str | None = None  # the first of torch, fbgemm_gpu, torchrec and recplug that does not import
    error: str = ""
    lacks: str | None = None  # the module that it did not find
    driver: bool = False  # NVIDIA's
    cpu_torch: bool = False
    gpus: int = 0
    triton_problem: str | None = None  # looked for only where there is a GPU

    @property
    def check_name(self) -> str:
        return "one-rank check" if self.gpus == 1 else "two-rank check"


def try_imports(timeout_seconds: float = 600) -> Imports:
    outcome = run_module(__name__, timeout_seconds)
    found: dict[str, Any] = {"failed": "recplug", "error": outcome.failure or "it ended Python"}
    for line in outcome.output.splitlines():
        if line.startswith(_MARK):
            found |= json.loads(line.removeprefix(_MARK))
    return Imports(**found)


@dataclass(frozen=True)
class Outcome:
    output: str
    failure: str | None  # how it ended, unless well


def run_module(module: str, timeout_seconds: float, environment: Mapping[str, str] | None = None) -> Outcome:
    """Runs it in a process of its own, which may crash or hang without taking this one along."""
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


def _tell(**facts: Any) -> None:
    print(f"\n{_MARK}{json.dumps(facts)}", flush=True)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _main() -> None:
    _tell(driver=_has_driver())
    for name in _IMPORTS:
        _tell(failed=name.partition(".")[0])
        try:
            module = importlib.import_module(name)
            if module.__file__ is None:
                raise ImportError(f"the folder of {name} has no __init__.py")
            if name == "torch":
                _tell(cpu_torch=module.version.cuda is None, gpus=module.cuda.device_count())
        except Exception as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            lacks = error.name if isinstance(error, ModuleNotFoundError) else None
            _tell(error=f"{type(error).__name__}: {error}{cause}", lacks=lacks)
            sys.exit(1)
    if sys.modules["torch"].cuda.device_count():
        _tell(triton_problem=importlib.import_module("recplug.utils.devices").triton_problem())
    _tell(failed=None, error="")


if __name__ == "__main__":
    _main()
