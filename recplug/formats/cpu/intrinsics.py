"""Numba intrinsics that convert rows between fp32 and a format. Addresses are int64, and nothing is checked.

Strides are in bytes. Each format has an encoder and a decoder of its own, which compile only if a config uses them, and
which the loops call by address.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from recplug.formats.cpu.emit import (
    LINE_BYTES,
    call_address,
    callable_from_numba,
    pieces,
    prefetch_bytes,
    prefetch_line,
    signature_of,
    vectors,
)
from recplug.formats.cpu.lanes import F32, I8, I32, Lanes, Variable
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
from recplug.utils.native import address_of

# The way from a group's values to its scale is one long chain of instructions, which several groups can share.
_GROUPS_AT_ONCE = 4


def _put(address: Lanes, values: Lanes, divisor: Lanes, add: Lanes) -> None:
    result = Variable(values)
    with (divisor.differs(1.0) | add.differs(0)).then():
        with divisor.differs(1.0).then():
            result.set(values / divisor)
        with add.differs(0).then():
            result.set(address.load(F32, values.count) + result.get())
    address.store(result.get())


def _code_bytes(steps: MxSteps, values: Any) -> Any:
    return (values * steps.code_bits + 7) // 8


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
        prefetch_line(address + start)


def _encode_floats(
    steps: FloatSteps, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    ahead = _look_ahead(stride, width)
    for source, target in _rows(rows, matrix, stride, wire, row_bytes):
        for start, lanes in vectors(width):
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
        for start, lanes in vectors(width):
            _touch(target + start * 4 + ahead, lanes)
            values = steps.decode((source + start * (steps.element.width // 8)).load(steps.element, lanes))
            _put(target + start * 4, values, divisor, add)


def _encode_groups(
    steps: MxSteps, size: int, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    ahead = _look_ahead(stride, width)
    groups, rest, group_bytes = width // size, width & (size - 1), _code_bytes(steps, size) + 1
    for source, target in _rows(rows, matrix, stride, wire, row_bytes):
        for first, batch in vectors(groups, _GROUPS_AT_ONCE):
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
    for start, lanes in pieces(count, size):
        largest.set(largest.get().at_least(largest_bits((source + start * 4).load(F32, lanes))))
    scale = scale_byte(steps, largest.get())
    for start, lanes in pieces(count, size):
        values = (source + start * 4).load(F32, lanes)
        (codes + _code_bytes(steps, start)).store(encode_group(steps, values, scale))
    padding = codes + _code_bytes(steps, count)
    with padding.differs(last_byte).then():
        for start, lanes in pieces(last_byte - padding, _code_bytes(steps, size)):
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
            for start, lanes in pieces(rest, size):
                codes = source + groups * group_bytes + _code_bytes(steps, start)
                values = decode_group(steps, codes.load(I8, _code_bytes(steps, lanes)), scale)
                _put(target + (groups * size + start) * 4, values.pick(list(range(lanes))), divisor, add)


@cache
def encoder(name: str, group: int) -> int:
    """The address of the function that `encode_rows` calls for a format."""
    emit = partial(_encode_groups, MX[name], group) if name in MX else partial(_encode_floats, FLOATS[name])
    body = callable_from_numba(emit)

    def encode(matrix: int, stride: int, wire: int, row_bytes: int, rows: int, width: int) -> None:
        body(matrix, stride, wire, row_bytes, rows, width)

    encode.__qualname__ += f"_{name}_{group}"
    return address_of(encode, signature_of(emit))


@cache
def decoder(name: str, group: int) -> int:
    """The address of the function that `decode_rows` calls for a format."""
    emit = partial(_decode_groups, MX[name], group) if name in MX else partial(_decode_floats, FLOATS[name])
    body = callable_from_numba(emit)

    def decode(
        wire: int, row_bytes: int, matrix: int, stride: int, rows: int, width: int, divisor: float, add: int
    ) -> None:
        body(wire, row_bytes, matrix, stride, rows, width, divisor, add)

    decode.__qualname__ += f"_{name}_{group}"
    return address_of(decode, signature_of(emit))


@callable_from_numba
def encode_rows(
    function: Lanes, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
) -> None:
    """fp32 to a format."""
    call_address(function, matrix, stride, wire, row_bytes, rows, width)


@callable_from_numba
def decode_rows(
    function: Lanes,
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
    call_address(function, wire, row_bytes, matrix, stride, rows, width, divisor, add)


@callable_from_numba
def clear(address: Lanes, width: Lanes) -> None:
    """Writes a row of fp32 zeros."""
    builder = address.builder
    cgutils.memset(builder, builder.inttoptr(address.value, I8.as_pointer()), (width * 4).value, 0)


prefetch = callable_from_numba(prefetch_bytes)
