"""Every private name of Numba that recplug touches. It stands apart from compat.py, which imports torch."""

import gc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numba
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock

# For a helper that only other kernels call, and that makes no array.
BARE = {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}


def dispatcher(function: Callable[..., Any], cache: Any, allocates: bool, options: Mapping[str, Any]) -> Any:
    """A jitted function with this cache. Unless it allocates, it counts no references to its arrays."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("recplug's CPU kernels exist only compiled; unset NUMBA_DISABLE_JIT")
    compiled = numba.njit(_nrt=allocates, **options)(function)
    compiled._cache, compiled.compile = cache, partial(_without_collections, compiled.compile)
    return compiled


@global_compiler_lock
def _without_collections(compile_for: Callable[[Any], Any], signature: Any) -> Any:
    """Numba makes so many objects that Python would walk all of torch's several times, for a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return compile_for(signature)
    finally:
        if was_enabled:
            gc.enable()


def reduced(result: CompileResult) -> Any:
    return result._reduce()


def rebuilt(context: Any, content: Any) -> CompileResult:
    return CompileResult._rebuild(context, *content)
