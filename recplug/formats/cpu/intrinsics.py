"""Numba intrinsics that convert rows between fp32 and a format. Addresses are int64, and nothing is checked.

Strides are in bytes. The choice of format is made outside the loop over rows, which matters when they are narrow.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recplug.formats.cpu.lanes import F32, I8, I32, Lanes, Variable, call
from recplug.formats.cpu.steps import (
    FLOATS,
    MX,
    FloatSteps,
    MxSteps,
    decode_group,
    encode_group,
    largest_bits,
    scale_byte,
)
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat

LINE_BYTES = 64
# The way from a group's values to its scale is one long chain of instructions, which several groups can share.
_GROUPS_AT_ONCE = 4
_TYPES = {"divisor": types.float32, "add": types.boolean}


def _callable_from_numba(emit: Callable[..., None]) -> Any:
    """An intrinsic with the parameters of `emit`, which are int64 unless `_TYPES` has their name."""
    parameters = inspect.signature(emit).parameters

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        emit(*(Lanes(builder, argument) for argument in arguments))
        return context.get_dummy_value()

    def type_call(context: Any, *arguments: Any) -> Any:
        return types.void(*(_TYPES.get(name, types.int64) for name in parameters)), generate

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    type_call.__signature__ = inspect.Signature([context, *parameters.values()])  # type: ignore[attr-defined]
    type_call.__name__ = emit.__name__
    return intrinsic(type_call)


def _dispatch(
    kind: Lanes, group: Lanes, floats: Callable[..., None], groups: Callable[..., None], *rest: Lanes
) -> None:
    """Calls the function for a format. Each is kept apart, so it has the registers to itself and compiles once."""
    builder = kind.builder
    for name in kind.cases({WireFormat(name).kind: name for name in FORMAT_NAMES}):
        if name in FLOATS:
            call(builder, f"recplug{floats.__name__}_{name}", partial(floats, FLOATS[name]), rest)
        else:
            for size in group.cases({size: size for size in GROUP_SIZES}):
                call(builder, f"recplug{groups.__name__}_{name}_{size}", partial(groups, MX[name], size), rest)


def _pieces(count: Lanes, size: int) -> Iterator[tuple[Lanes, int]]:
    """Covers `count % size` with one vector for each of its set bits; yields where each starts, and its lanes."""
    lanes = size // 2
    with (count & (size - 1)).differs(0).then():
        with (count & lanes).differs(0).then():
            yield count & -size, lanes
        if lanes > 1:
            yield from _pieces(count, lanes)


def _vectors(count: Lanes, size: int = 32) -> Iterator[tuple[Lanes, int]]:
    """As `_pieces`, for any count."""
    with (count // size).times() as index:
        yield index * size, size
    yield from _pieces(count, size)


def _put(address: Lanes, values: Lanes, divisor: Lanes, add: Lanes) -> None:
    result = Variable(values)
    with (divisor.differs(1.0) | add).then():
        with divisor.differs(1.0).then():
            result.set(values / divisor)
        with add.then():
            result.set(address.load(F32, values.count) + result.get())
    address.store(result.get())


def _code_bytes(steps: MxSteps, values: Any) -> Any:
    return (values * steps.code_bits + 7) // 8


def _prefetch(address: Lanes) -> None:
    builder = address.builder
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address.value, I8.as_pointer())
    builder.call(function, [pointer, I32(0), I32(3), I32(1)])  # for reading, into every level, as data


def _rows(rows: Lanes, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes) -> Iterator[tuple[Lanes, Lanes]]:
    """A loop that yields the addresses of a row as fp32 and as encoded."""
    with rows.times() as row:
        yield matrix + row * stride, wire + row * row_bytes


def _look_ahead(stride: Lanes, width: Lanes) -> Lanes:
    """The distance to the same columns in the row that is worth prefetching. The CPU does not foresee such strides."""
    return stride * width.like(4).where(width >= 64, 12)


def _touch(address: Lanes, lanes: int) -> None:
    """Prefetches a vector of fp32."""
    for start in range(0, lanes * 4, LINE_BYTES):
        _prefetch(address + start)


def _encode_floats(
    steps: FloatSteps, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    ahead = _look_ahead(stride, width)
    for source, target in _rows(rows, matrix, stride, wire, row_bytes):
        for start, lanes in _vectors(width):
            _touch(source + start * 4 + ahead, lanes)
            values = (source + start * 4).load(F32, lanes)
            (target + start * (steps.element.width // 8)).store(steps.encode(values))


def _decode_floats(
    steps: FloatSteps,
    wire: Lanes,
    row_bytes: Lanes,
    matrix: Lanes,
    stride: Lanes,
    rows: Lanes,
    width: Lanes,
    divisor: Lanes,
    add: Lanes,
) -> None:
    ahead = _look_ahead(stride, width)
    for target, source in _rows(rows, matrix, stride, wire, row_bytes):
        for start, lanes in _vectors(width):
            _touch(target + start * 4 + ahead, lanes)
            values = steps.decode((source + start * (steps.element.width // 8)).load(steps.element, lanes))
            _put(target + start * 4, values, divisor, add)


def _encode_groups(
    steps: MxSteps, size: int, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    ahead = _look_ahead(stride, width)
    groups, rest, group_bytes = width // size, width & (size - 1), _code_bytes(steps, size) + 1
    for source, target in _rows(rows, matrix, stride, wire, row_bytes):
        for first, batch in _vectors(groups, _GROUPS_AT_ONCE):
            _encode_whole_groups(steps, size, batch, source + first * (size * 4), target + first * group_bytes, ahead)
        with rest.differs(0).then():
            _touch(source + groups * (size * 4) + ahead, size)
            first, codes = source + groups * (size * 4), target + groups * group_bytes
            _encode_short_group(steps, size, first, rest, codes, target + row_bytes - 1)


def _encode_whole_groups(steps: MxSteps, size: int, count: int, source: Lanes, target: Lanes, ahead: Lanes) -> None:
    code_bytes = _code_bytes(steps, size)
    scales = scale_byte(steps, largest_bits(source.load(F32, count * size), count))
    for index in range(count):
        values, codes = source + index * size * 4, target + index * (code_bytes + 1)
        _touch(values + ahead, size)
        codes.store(encode_group(steps, values.load(F32, size), scales, index))
        (codes + code_bytes).store(scales.pick([index]).to(I8))


def _encode_short_group(steps: MxSteps, size: int, source: Lanes, count: Lanes, codes: Lanes, last_byte: Lanes) -> None:
    largest = Variable(Lanes(source.builder, ir.VectorType(I32, 1)(None)))
    for start, lanes in _pieces(count, size):
        largest.set(largest.get().at_least(largest_bits((source + start * 4).load(F32, lanes))))
    scale = scale_byte(steps, largest.get())
    for start, lanes in _pieces(count, size):
        values = (source + start * 4).load(F32, lanes)
        (codes + _code_bytes(steps, start)).store(encode_group(steps, values, scale))
    padding = codes + _code_bytes(steps, count)
    with padding.differs(last_byte).then():
        for start, lanes in _pieces(last_byte - padding, _code_bytes(steps, size)):
            (padding + start).store(Lanes(source.builder, ir.VectorType(I8, lanes)(None)))
    last_byte.store(scale.to(I8))


def _decode_groups(
    steps: MxSteps,
    size: int,
    wire: Lanes,
    row_bytes: Lanes,
    matrix: Lanes,
    stride: Lanes,
    rows: Lanes,
    width: Lanes,
    divisor: Lanes,
    add: Lanes,
) -> None:
    ahead = _look_ahead(stride, width)
    groups, rest, group_bytes = width // size, width & (size - 1), _code_bytes(steps, size) + 1
    for target, source in _rows(rows, matrix, stride, wire, row_bytes):
        with groups.times() as index:
            _touch(target + index * (size * 4) + ahead, size)
            codes = source + index * group_bytes
            scale = (codes + (group_bytes - 1)).load(I8).to(I32)
            values = decode_group(steps, codes.load(I8, group_bytes - 1), scale)
            _put(target + index * (size * 4), values, divisor, add)
        with rest.differs(0).then():
            _touch(target + groups * (size * 4) + ahead, size)
            scale = (source + row_bytes - 1).load(I8).to(I32)
            for start, lanes in _pieces(rest, size):
                codes = source + groups * group_bytes + _code_bytes(steps, start)
                values = decode_group(steps, codes.load(I8, _code_bytes(steps, lanes)), scale)
                _put(target + (groups * size + start) * 4, values.pick(list(range(lanes))), divisor, add)


@_callable_from_numba
def encode_rows(
    kind: Lanes, group: Lanes, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    """fp32 to a format."""
    _dispatch(kind, group, _encode_floats, _encode_groups, matrix, stride, wire, row_bytes, rows, width)


@_callable_from_numba
def decode_rows(
    kind: Lanes,
    group: Lanes,
    wire: Lanes,
    row_bytes: Lanes,
    matrix: Lanes,
    stride: Lanes,
    rows: Lanes,
    width: Lanes,
    divisor: Lanes,
    add: Lanes,
) -> None:
    """A format to fp32, which is divided and then written or added."""
    _dispatch(kind, group, _decode_floats, _decode_groups, wire, row_bytes, matrix, stride, rows, width, divisor, add)


@_callable_from_numba
def clear(address: Lanes, width: Lanes) -> None:
    """Writes a row of fp32 zeros."""
    builder = address.builder
    cgutils.memset(builder, builder.inttoptr(address.value, I8.as_pointer()), (width * 4).value, 0)


@_callable_from_numba
def prefetch(address: Lanes, size: Lanes) -> None:
    """Starts to load `size` bytes into the cache. It cannot fault, whatever the address."""
    with (((address & (LINE_BYTES - 1)) + size + (LINE_BYTES - 1)) // LINE_BYTES).times() as line:
        _prefetch(address + line * LINE_BYTES)
