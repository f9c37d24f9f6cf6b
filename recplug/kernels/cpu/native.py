"""Compiles a function with Numba on its first call, and keeps the machine code on disk.

Numba's own cache does not serve. It watches only the function's own file, it fails without a folder that it can write,
even one that is full of compiled kernels, and ranks that save two signatures at once can mix them up.
"""

import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize

from recplug.kernels.cpu import numba_compat
from recplug.utils.drafts import Draft

logger = logging.getLogger("recplug")

_PACKAGE = Path(__file__).parents[2]
# A kernel may take constants and intrinsics from its own folder and from these. The cache watches no other source.
_SHARED = [_PACKAGE / folder for folder in ("formats", "kernels", "kernels/cpu", "utils")]


def native(function: Callable[..., Any] | None = None, *, allocates: bool = False, **options: Any) -> Any:
    """`numba.njit`, without the GIL. One that makes no array compiles faster. A closure needs a name of its own."""
    if function is None:
        return partial(native, allocates=allocates, **options)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    return numba_compat.dispatcher(function, _DiskCache(function), allocates, options)


def address_of(function: Callable[..., Any], signature: Any) -> int:
    """Compiles a function now, for other native code to call as C would."""
    compiled = native(function, no_cfunc_wrapper=False)
    compiled.compile(signature)
    _called_by_address.append(compiled)
    (result,) = compiled.overloads.values()
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


_called_by_address: list[Any] = []


def _cache_folders() -> list[Path]:
    """Kernels are read from any of these, and written to the first that takes them."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen) / "recplug"]
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [_PACKAGE / "__pycache__" / "kernels", *([home / "recplug"] if home.is_absolute() else [])]


class _DiskCache:
    """A file for each kernel and signature, named after everything that its code depends on."""

    def __init__(self, function: Any) -> None:
        self._module, self._name = function.__module__, function.__qualname__
        # Now, at import: the files may have changed by the first call, and then no longer say what this code is.
        self._sources = [_digest(folder) for folder in (Path(function.__code__.co_filename).parent, *_SHARED)]
        self.cache_path = None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in _cache_folders():
            with suppress(OSError):
                content = (folder / name).read_bytes()
                if hashlib.sha256(content[32:]).digest() == content[:32]:  # or a crash has cut it short
                    return numba_compat.rebuilt(context, pickle.loads(content[32:]))
        _announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        name, content = self._file_name(signature, result.codegen), serialize.dumps(numba_compat.reduced(result))
        for folder in _cache_folders():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with Draft(folder / name) as draft:
                    draft.write_bytes(hashlib.sha256(content).digest() + content)
                return
            except OSError as error:
                problem = f"{folder}: {error.strerror}"
        if not unsaved:
            logger.warning(
                "recplug has no cache for its CPU kernels (%s), so every start compiles them again. Set "
                "NUMBA_CACHE_DIR to a folder that it can write, or run `recplug warm` when you build the image.",
                problem,
            )
        unsaved.append(problem)

    def _file_name(self, signature: Any, codegen: Any) -> str:
        arguments = tuple(map(str, getattr(signature, "args", signature)))
        key = (
            self._module,
            arguments,
            self._sources,
            codegen.magic_tuple(),
            numba.__version__,
            sys.implementation.cache_tag,
        )
        return f"{self._name.rpartition('.')[2]}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"


unsaved: list[str] = []  # for each kernel that no folder took, the reason


@cache
def _digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py*")))).hexdigest()


@cache
def _announce() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        sys.stderr.write("recplug is compiling its CPU kernels. This takes a few seconds, and later starts skip it.\n")
