"""Numba intrinsics that convert rows between fp32 and a format. Addresses are int64, and nothing is checked.

Strides are in bytes. Each format has an encoder and a decoder of its own, which compile only if a config uses them, and
which the loops call by address. formats/reference.py defines the results.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from recplug.kernels.cpu.lanes import (
    F32,
    I8,
    I16,
    I32,
    LINE_BYTES,
    Lanes,
    Variable,
    call_address,
    callable_from_numba,
    pieces,
    prefetch_bytes,
    prefetch_line,
    signature_of,
    vectors,
)
from recplug.kernels.cpu.native import address_of

_INF_BITS = 0x7F800000
_NAN_BITS = 0x7FC00000
_NAN_SCALE = 255
_FP16_REBIAS = (127 - 15) << 23
# The way from a group's values to its scale is one long chain of instructions, which several groups can share.
_GROUPS_AT_ONCE = 4


@cache
def encoder(name: str, group: int) -> int:
    """The address of the function that `encode_rows` calls for a format."""
    emit = partial(_encode_groups, _MX[name], group) if name in _MX else partial(_encode_floats, FLOATS[name])
    body = callable_from_numba(emit)

    def encode(matrix: int, stride: int, wire: int, row_bytes: int, rows: int, width: int) -> None:
        body(matrix, stride, wire, row_bytes, rows, width)

    encode.__qualname__ += f"_{name}_{group}"
    return address_of(encode, signature_of(emit))


@cache
def decoder(name: str, group: int) -> int:
    """The address of the function that `decode_rows` calls for a format."""
    emit = partial(_decode_groups, _MX[name], group) if name in _MX else partial(_decode_floats, FLOATS[name])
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


@callable_from_numba
def copy_row(source: Lanes, target: Lanes, width: Lanes, ahead: Lanes) -> None:
    """fp32, without a call, which would take longer than a narrow row. It prefetches `ahead` bytes past the target."""
    for start, lanes in vectors(width):
        _touch(target + start * 4 + ahead, lanes)
        (target + start * 4).store((source + start * 4).load(F32, lanes))


@callable_from_numba
def stream_row(source: Lanes, target: Lanes, width: Lanes) -> None:
    """Copies whole cache lines of fp32 past the caches, and so never reads the target. `end_streams` has to follow."""
    with (width * 4 // LINE_BYTES).times() as line:
        (target + line * LINE_BYTES).stream((source + line * LINE_BYTES).load(F32, LINE_BYTES // 4))


@callable_from_numba
def end_streams(any_value: Lanes) -> None:
    any_value.builder.fence("seq_cst")


@callable_from_numba
def add_row(source: Lanes, target: Lanes, width: Lanes) -> None:
    for start, lanes in vectors(width):
        (target + start * 4).store((target + start * 4).load(F32, lanes) + (source + start * 4).load(F32, lanes))


prefetch = callable_from_numba(prefetch_bytes)


class FloatSteps(NamedTuple):
    element: ir.IntType
    encode: Callable[[Lanes], Lanes]  # fp32 to elements
    decode: Callable[[Lanes], Lanes]


class _MxSteps(NamedTuple):
    code_bits: int
    scale: Callable[[Lanes], Lanes]  # the bits of a group's largest magnitude, if finite, to its scale byte
    encode: Callable[[Lanes], Lanes]  # fp32 values, already divided by the scale, to code bytes
    decode: Callable[[Lanes, Lanes], Lanes]  # code bytes to fp32 values, which are halved unless a condition holds


def _encode_fp32(values: Lanes) -> Lanes:
    bits = values.view(I32)
    return bits.like(_NAN_BITS).where(values.differs(values), bits)


def _encode_fp16(values: Lanes) -> Lanes:
    # On a CPU without fp16 instructions, LLVM's own casts call library functions that Numba lacks, and crash.
    bits = _encode_fp32(values)
    magnitude = bits & 0x7FFFFFFF
    normal = ((magnitude - _FP16_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13).at_most(0x7C00)
    # Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) & 0x7FF
    half = normal.where(magnitude >= _FP16_REBIAS + (1 << 23), subnormal)
    return (half.like(0x7E00).where(values.differs(values), half) | (bits >> 16) & 0x8000).to(I16)


def _decode_fp16(halves: Lanes) -> Lanes:
    bits = halves.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + bits.like(2 * _FP16_REBIAS).where(magnitude >= 0x7C00, _FP16_REBIAS)
    subnormal = ((magnitude | 0x3F000000).view(F32) - 0.5).view(I32)
    return (normal.where(magnitude >= 0x400, subnormal) | (bits & 0x8000) << 16).view(F32)


def _encode_bf16(values: Lanes) -> Lanes:
    bits = _encode_fp32(values)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)


def _scale_mx4(largest: Lanes) -> Lanes:
    return (((largest + (2**21 - 1)) >> 23) - 2).at_least(0).at_most(252)


def _encode_mx4(scaled: Lanes) -> Lanes:
    # Ties round away from zero, so the low half of a float never changes its code, and lanes can be half as wide.
    top = (scaled.view(I32) >> 16).to(I16)
    magnitude = top & 0x7FFF
    # From 0.875 up, a code is the exponent and one mantissa bit. Below, the steps are at 0.25 and 0.75.
    normal = (magnitude - (0x3F00 - 0x20)) >> 6
    small = (magnitude >= 0x3E80).to(I16) + (magnitude >= 0x3F40).to(I16)
    codes = normal.at_least(small).at_most(7) | (top >> 12) & 8
    pairs = (codes.pick([0, 1]) if codes.count == 1 else codes).view(I32)
    return (pairs | pairs >> 12).to(I8)


def _decode_mx4(code_bytes: Lanes, whole: Lanes) -> Lanes:
    pairs = code_bytes.to(I32)
    codes = (pairs | pairs << 12).view(I16)
    magnitude = codes & 7
    smallest = Lanes(codes.builder, I16(0x3F00)).where(whole, 0x3E80)  # 0.5 or 0.25, as bf16
    top = ((magnitude << 6).where(magnitude >= 2, 0) + smallest).where(magnitude >= 1, 0) | (codes & 8) << 12
    zero = top.count
    return top.pick([lane for value in range(top.count) for lane in (zero, value)]).view(F32)


def _scale_mx8(largest: Lanes) -> Lanes:
    return ((largest + 2**16) >> 23).at_most(254)


def _encode_mx8(scaled: Lanes) -> Lanes:
    # At 1.5 * 2**17 fp32 has steps of 1/64, so the addition rounds, and leaves the code in the low bits.
    return ((scaled + 196608.0).view(I32) - 0x48400000).at_least(-127).at_most(127).to(I8)


def _decode_mx8(code_bytes: Lanes, whole: Lanes) -> Lanes:
    # The same float, or the one half its size, with the code plus 128 in its low bits.
    base = Lanes(code_bytes.builder, I32(0x48400000)).where(whole, 0x47C00000)
    return (((code_bytes + -128).to(I32)) | base).view(F32) - (base + 128).view(F32)


FLOATS = {
    "fp32": FloatSteps(I32, _encode_fp32, lambda bits: bits.view(F32)),
    "fp16": FloatSteps(I16, _encode_fp16, _decode_fp16),
    "bf16": FloatSteps(I16, _encode_bf16, lambda bits: (bits.to(I32) << 16).view(F32)),
}
_MX = {
    "mx4": _MxSteps(4, _scale_mx4, _encode_mx4, _decode_mx4),
    "mx8": _MxSteps(8, _scale_mx8, _encode_mx8, _decode_mx8),
}


def _largest_bits(values: Lanes, groups: int = 1) -> Lanes:
    """The bits of each group's largest magnitude. Magnitudes order as their bits do, with Inf and NaN on top."""
    bits = values.view(I32) & 0x7FFFFFFF
    while bits.count > groups:
        half = bits.count // groups // 2
        lower = [lane for lane in range(bits.count) if not lane & half]
        bits = bits.pick(lower).at_least(bits.pick([lane + half for lane in lower]))
    return bits


def _scale_byte(steps: _MxSteps, largest: Lanes) -> Lanes:
    return largest.like(_NAN_SCALE).where(largest >= _INF_BITS, steps.scale(largest))


def _encode_group(steps: _MxSteps, values: Lanes, scales: Lanes, index: int = 0) -> Lanes:
    """The code bytes of values in the group whose scale byte is lane `index` of `scales`."""
    inverses = ((scales.like(254) - scales) << 23).at_least(1 << 22).view(F32)  # 2**-127 is a subnormal
    code_bytes = steps.encode(values * inverses.pick([index] * values.count))
    finite = scales.like(-1).where(scales.differs(_NAN_SCALE), 0).view(I8)
    return code_bytes & finite.pick([4 * index] * code_bytes.count)


def _decode_group(steps: _MxSteps, code_bytes: Lanes, scale: Lanes) -> Lanes:
    # Scale byte 0, which every all-zero group has, is the subnormal 2**-127, and many CPUs multiply by a subnormal
    # in microcode. Halved values times 2**-126 are the same.
    factor = (scale.at_least(1) << 23).where(scale.differs(_NAN_SCALE), _NAN_BITS).view(F32)
    return steps.decode(code_bytes, scale.differs(0)) * factor


def _put(address: Lanes, values: Lanes, divisor: Lanes, add: Lanes) -> None:
    result = Variable(values)
    with (divisor.differs(1.0) | add.differs(0)).then():
        with divisor.differs(1.0).then():
            result.set(values / divisor)
        with add.differs(0).then():
            result.set(address.load(F32, values.count) + result.get())
    address.store(result.get())


def _code_bytes(steps: _MxSteps, values: Any) -> Any:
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
    steps: _MxSteps, size: int, matrix: Lanes, stride: Lanes, wire: Lanes, row_bytes: Lanes, rows: Lanes, width: Lanes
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


def _encode_whole_groups(steps: _MxSteps, size: int, count: int, source: Lanes, target: Lanes, ahead: Lanes) -> None:
    code_bytes = _code_bytes(steps, size)
    scales = _scale_byte(steps, _largest_bits(source.load(F32, count * size), count))
    for index in range(count):
        values, codes = source + index * size * 4, target + index * (code_bytes + 1)
        _touch(values + ahead, size)
        codes.store(_encode_group(steps, values.load(F32, size), scales, index))
        (codes + code_bytes).store(scales.pick([index]).to(I8))


def _encode_short_group(
    steps: _MxSteps, size: int, source: Lanes, count: Lanes, codes: Lanes, last_byte: Lanes
) -> None:
    largest = Variable(Lanes(source.builder, ir.VectorType(I32, 1)(None)))
    for start, lanes in pieces(count, size):
        largest.set(largest.get().at_least(_largest_bits((source + start * 4).load(F32, lanes))))
    scale = _scale_byte(steps, largest.get())
    for start, lanes in pieces(count, size):
        values = (source + start * 4).load(F32, lanes)
        (codes + _code_bytes(steps, start)).store(_encode_group(steps, values, scale))
    padding = codes + _code_bytes(steps, count)
    with padding.differs(last_byte).then():
        for start, lanes in pieces(last_byte - padding, _code_bytes(steps, size)):
            (padding + start).store(Lanes(source.builder, ir.VectorType(I8, lanes)(None)))
    last_byte.store(scale.to(I8))


def _decode_groups(
    steps: _MxSteps,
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
            values = _decode_group(steps, codes.load(I8, group_bytes - 1), scale)
            _put(target + index * (size * 4), values, divisor, add)
        with rest.differs(0).then():
            _touch(target + groups * (size * 4) + ahead, size)
            scale = (source + row_bytes - 1).load(I8).to(I32)
            for start, lanes in pieces(rest, size):
                codes = source + groups * group_bytes + _code_bytes(steps, start)
                values = _decode_group(steps, codes.load(I8, _code_bytes(steps, lanes)), scale)
                _put(target + (groups * size + start) * 4, values.pick(list(range(lanes))), divisor, add)
