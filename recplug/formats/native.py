"""Compiles a function with Numba, once for each version of its sources."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

_FOLDER = Path(__file__).parent
_SOURCES = [_FOLDER / "blocks.py", _FOLDER / "checks.py", _FOLDER / "spec.py", *sorted(_FOLDER.glob("cpu/*.py"))]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def native(function: Callable[..., Any]) -> Any:
    # Numba's cache watches only the function's own file, and would serve old code after a change to an intrinsic or a
    # constant in another. It names its entries after the function.
    function.__qualname__ += f"_{_DIGEST}"
    return njit(nogil=True, cache=True, error_model="numpy")(function)
