"""Tries the imports in a process of its own, which reports before each, so that a crash has a culprit."""

import ctypes
import importlib
import json
import sys
from dataclasses import dataclass
from typing import Any

from recplug.doctor.child import run_module

_MARK = "recplug-probe "
_IMPORTS = (
    "torch",
    "fbgemm_gpu",
    "torchrec",
    "torchrec.metrics.metric_module",
    "recplug.planning.shard",
    "recplug.dlrm.loop",
    "recplug.data.sources",
    "recplug.dlrm.compare.results",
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
