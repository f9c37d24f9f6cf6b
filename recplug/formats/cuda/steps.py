"""Each format's encode and decode step, on a tile in registers.

Products, sums and `div_rn` are IEEE's on the device, subnormals included. bf16 is rounded in integers, as Triton's
interpreter would truncate it.
"""

import triton
import triton.language as tl

from recplug.formats.spec import WireFormat

FP32 = tl.constexpr(WireFormat("fp32").kind)
FP16 = tl.constexpr(WireFormat("fp16").kind)
MX4 = tl.constexpr(WireFormat("mx4").kind)


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def encode_floats(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """fp32 to the int32 or int16 bits of a float format, with the one NaN that the reference sends."""
    if KIND == FP32:
        bits = tl.where(values != values, 0x7FC00000, as_bits(values))
    elif KIND == FP16:
        bits = tl.where(values != values, 0x7E00, values.to(tl.float16).to(tl.int16, bitcast=True)).to(tl.int16)
    else:
        wide = tl.where(values != values, 0x7FC00000, as_bits(values))
        bits = ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(tl.int16)
    return bits


@triton.jit
def decode_floats(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == FP32:
        values = as_floats(bits)
    elif KIND == FP16:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = as_floats(bits.to(tl.int32) << 16)
    return values


@triton.jit
def encode_groups(values: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[groups, group_size] fp32 to words of codes, [groups, n], and the scale bytes, [groups, 1], both in int32."""
    # Magnitudes order as their bits do, with Inf and NaN on top.
    largest = tl.max(as_bits(values) & 0x7FFFFFFF, axis=1, keep_dims=True)
    finite = largest < 0x7F800000
    if KIND == MX4:
        codes, scales = _encode_mx4(values, tl.where(finite, largest, 0))
    else:
        codes, scales = _encode_mx8(values, tl.where(finite, largest, 0))
    BITS: tl.constexpr = 4 if KIND == MX4 else 8
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] * BITS // 32, 32 // BITS))
    words = tl.sum(codes << (BITS * tl.arange(0, 32 // BITS))[None, None, :], axis=2)
    return tl.where(finite, words, 0), tl.where(finite, scales, 255)


@triton.jit
def decode_groups(words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The inverse of `encode_groups`."""
    BITS: tl.constexpr = 4 if KIND == MX4 else 8
    codes = words[:, :, None] >> (BITS * tl.arange(0, 32 // BITS))[None, None, :]
    codes = tl.reshape(codes, (words.shape[0], words.shape[1] * 32 // BITS))
    values = _decode_mx4(codes) if KIND == MX4 else ((codes << 24) >> 24).to(tl.float32) * 0.015625
    # The top bit of the mantissa makes 2**-127 of scale 0, and NaN of scale 255.
    return values * as_floats((scales << 23) | tl.where((scales == 0) | (scales == 255), 1 << 22, 0))


@triton.jit
def _encode_mx4(values: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.minimum(tl.maximum(((largest + (2**21 - 1)) >> 23) - 2, 0), 252)
    scaled = tl.abs(values) * as_floats((254 - scales) << 23)
    # From 1 up, a code is the exponent and the first bit of the mantissa. Adding half of that bit rounds ties up.
    rounded = (as_bits(tl.minimum(tl.maximum(scaled, 1.0), 6.0)) - ((126 << 23) - (1 << 21))) >> 22
    codes = tl.where(scaled >= 0.75, rounded, (scaled >= 0.25).to(tl.int32)) | ((as_bits(values) >> 28) & 8)
    return codes, scales


@triton.jit
def _encode_mx8(values: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.minimum((largest + 2**16) >> 23, 254)
    scaled = values * as_floats(tl.maximum((254 - scales) << 23, 1 << 22))
    # At 1.5 * 2**17 fp32 has steps of 1/64, so the addition rounds, and leaves the code in the low bits.
    return tl.minimum(tl.maximum(as_bits(scaled + 196608.0) - 0x48400000, -127), 127) & 255, scales


@triton.jit
def _decode_mx4(codes: tl.tensor) -> tl.tensor:
    # At the foot of fp32's exponent, the three bits read as their magnitude times 2**-126, 0.5 being a subnormal.
    return as_floats(((codes & 7) << 22) | ((codes & 8) << 28)) * 2.0**126
