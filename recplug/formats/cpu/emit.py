"""From code that emits instructions on `Lanes` to something that Python or Numba can call."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recplug.formats.cpu.lanes import I8, I32, Lanes

LINE_BYTES = 64
_TYPES = {"divisor": types.float32}


def signature_of(emit: Callable[..., None]) -> Any:
    """Its parameters are int64, unless `_TYPES` has their name."""
    return types.void(*(_TYPES.get(name, types.int64) for name in inspect.signature(emit).parameters))


def callable_from_numba(emit: Callable[..., None]) -> Any:
    """An intrinsic with the parameters of `emit`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        emit(*(Lanes(builder, argument) for argument in arguments))
        return context.get_dummy_value()

    def type_call(context: Any, *arguments: Any) -> Any:
        return signature_of(emit), generate

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    type_call.__signature__ = inspect.Signature([context, *inspect.signature(emit).parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(type_call)


def call_address(address: Lanes, *arguments: Lanes) -> None:
    builder, signature = address.builder, ir.FunctionType(ir.VoidType(), [each.value.type for each in arguments])
    builder.call(builder.inttoptr(address.value, signature.as_pointer()), [each.value for each in arguments])


def pieces(count: Lanes, size: int, smallest: int = 1) -> Iterator[tuple[Lanes, int]]:
    """Covers `count % size` with one vector for each of its set bits; yields where each starts, and its lanes."""
    lanes = size // 2
    with (count & (size - 1)).differs(0).then():
        with (count & lanes).differs(0).then():
            yield count & -size, lanes
        if lanes > smallest:
            yield from pieces(count, lanes, smallest)


def vectors(count: Lanes, size: int = 32, smallest: int = 1) -> Iterator[tuple[Lanes, int]]:
    """As `pieces`, for any count that is a multiple of `smallest`."""
    with (count // size).times() as index:
        yield index * size, size
    yield from pieces(count, size, smallest)


def prefetch_line(address: Lanes) -> None:
    """Into L2 and not L1, which can wait for fewer lines at once."""
    builder = address.builder
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address.value, I8.as_pointer())
    builder.call(function, [pointer, I32(0), I32(1), I32(1)])  # for reading, as data


def prefetch_bytes(address: Lanes, size: Lanes) -> None:
    """Starts to load `size` bytes into the cache. It cannot fault, whatever the address."""
    with (((address & (LINE_BYTES - 1)) + size + (LINE_BYTES - 1)) // LINE_BYTES).times() as line:
        prefetch_line(address + line * LINE_BYTES)
