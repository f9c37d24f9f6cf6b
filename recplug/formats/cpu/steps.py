"""Each format's arithmetic on one vector of values. reference.py defines the results."""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from recplug.formats.cpu.lanes import F32, I8, I16, I32, Lanes

_INF_BITS = 0x7F800000
_NAN_BITS = 0x7FC00000
_NAN_SCALE = 255
_FP16_REBIAS = (127 - 15) << 23


class FloatSteps(NamedTuple):
    element: ir.IntType
    encode: Callable[[Lanes], Lanes]  # fp32 to elements
    decode: Callable[[Lanes], Lanes]


class MxSteps(NamedTuple):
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
MX = {"mx4": MxSteps(4, _scale_mx4, _encode_mx4, _decode_mx4), "mx8": MxSteps(8, _scale_mx8, _encode_mx8, _decode_mx8)}


def largest_bits(values: Lanes, groups: int = 1) -> Lanes:
    """The bits of each group's largest magnitude. Magnitudes order as their bits do, with Inf and NaN on top."""
    bits = values.view(I32) & 0x7FFFFFFF
    while bits.count > groups:
        half = bits.count // groups // 2
        lower = [lane for lane in range(bits.count) if not lane & half]
        bits = bits.pick(lower).at_least(bits.pick([lane + half for lane in lower]))
    return bits


def scale_byte(steps: MxSteps, largest: Lanes) -> Lanes:
    return largest.like(_NAN_SCALE).where(largest >= _INF_BITS, steps.scale(largest))


def encode_group(steps: MxSteps, values: Lanes, scales: Lanes, index: int = 0) -> Lanes:
    """The code bytes of values in the group whose scale byte is lane `index` of `scales`."""
    inverses = ((scales.like(254) - scales) << 23).at_least(1 << 22).view(F32)  # 2**-127 is a subnormal
    code_bytes = steps.encode(values * inverses.pick([index] * values.count))
    finite = scales.like(-1).where(scales.differs(_NAN_SCALE), 0).view(I8)
    return code_bytes & finite.pick([4 * index] * code_bytes.count)


def decode_group(steps: MxSteps, code_bytes: Lanes, scale: Lanes) -> Lanes:
    # Scale byte 0, which every all-zero group has, is the subnormal 2**-127, and many CPUs multiply by a subnormal
    # in microcode. Halved values times 2**-126 are the same.
    factor = (scale.at_least(1) << 23).where(scale.differs(_NAN_SCALE), _NAN_BITS).view(F32)
    return steps.decode(code_bytes, scale.differs(0)) * factor
