"""Loads and stores of a tile, in a matrix and on the wire, with each format's encoding and decoding in registers.

`rows` is [units, 1] int64. Columns are a 64-bit scalar, `first_column`, plus 32-bit offsets from it, which keeps the
arithmetic for each value narrow. `VECTOR` is the number of values to which all accesses are aligned: the compiler
cannot see that in an address from a table, and moves single values unless it is told.

Products, sums and `div_rn` are IEEE's on the device, subnormals included. bf16 is rounded in integers, as Triton's
interpreter would truncate it.
"""

import triton
import triton.language as tl

from recplug.formats import blocks
from recplug.formats.reference import FLOAT_DTYPES
from recplug.formats.spec import WireFormat
from recplug.kernels import checks

FP32 = tl.constexpr(WireFormat("fp32").kind)
FP16 = tl.constexpr(WireFormat("fp16").kind)
MX4 = tl.constexpr(WireFormat("mx4").kind)
# The float formats have the lowest kinds.
_FLOAT_KINDS = tl.constexpr(len(FLOAT_DTYPES))
_MATRIX, _ROW, _COLUMN = map(tl.constexpr, (blocks.MATRIX, blocks.ROW, blocks.COLUMN))
_ADDRESS, _STRIDE_BYTES, _ELEMENT = map(tl.constexpr, (checks.ADDRESS, checks.STRIDE_BYTES, checks.ELEMENT))
_HEIGHT, _MATRIX_FIELDS = map(tl.constexpr, (checks.HEIGHT, checks.MATRIX_FIELDS))


@triton.jit
def multiple(number: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`number` itself, in a form that shows the compiler its factor."""
    return number // VECTOR * VECTOR


@triton.jit
def locate_matrix(
    table: tl.tensor, block: tl.tensor, first_column: tl.tensor, ELEMENTS: tl.constexpr, VECTOR: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The address of `first_column` in the block's ROW, the stride in values, the rows left, and the dtype."""
    entry = table + tl.load(block + _MATRIX) * _MATRIX_FIELDS
    # A lone bit, 1, 2 or 4, halves to its kind. The masks of that dtype then fold away.
    element = tl.load(entry + _ELEMENT) if ELEMENTS & (ELEMENTS - 1) else ELEMENTS // 2
    size_shift = tl.where(element == FP32, 2, 1)
    row, stride_bytes = tl.load(block + _ROW), tl.load(entry + _STRIDE_BYTES)
    address = tl.load(entry + _ADDRESS) + row * stride_bytes + ((tl.load(block + _COLUMN) + first_column) << size_shift)
    return address, multiple(stride_bytes >> size_shift, VECTOR), tl.load(entry + _HEIGHT) - row, element


@triton.jit
def _typed(address: tl.tensor, KIND: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    if KIND == FP32:
        pointer = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 4 * VECTOR)
    else:
        pointer = tl.multiple_of(address.to(tl.pointer_type(tl.int16)), 2 * VECTOR)
    return pointer


@triton.jit
def load_matrix(
    address: tl.tensor,
    element: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """`element` is the kind of this matrix's dtype, and `ELEMENTS` has a bit for each kind that it may be."""
    values = tl.zeros(offsets.shape, tl.float32)
    for kind in tl.static_range(_FLOAT_KINDS):
        if (ELEMENTS >> kind) & 1:
            bits = tl.load(_typed(address, kind, VECTOR) + offsets, mask & (element == kind), other=0)
            values = tl.where(element == kind, _decode_floats(bits, kind), values)
    return values


@triton.jit
def store_matrix(
    address: tl.tensor,
    element: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    ELEMENTS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    # Masks choose the dtype, because Triton 3.7's layout pass fails on stores in branches inside a loop.
    for kind in tl.static_range(_FLOAT_KINDS):
        if (ELEMENTS >> kind) & 1:
            bits = _as_bits(values) if kind == FP32 else _encode_floats(values, kind)
            tl.store(_typed(address, kind, VECTOR) + offsets, bits, mask & (element == kind))


@triton.jit
def load_wire_floats(
    start: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    BYTEWISE: tl.constexpr,
) -> tl.tensor:
    """`BYTEWISE` is for a wire that starts inside a float, where a wider access would fault."""
    if BYTEWISE:
        SIZE: tl.constexpr = 4 if KIND == FP32 else 2
        bits = tl.zeros(offsets.shape, tl.int32)
        for byte in tl.static_range(SIZE):
            bits |= tl.load(start + offsets * SIZE + byte, mask, other=0).to(tl.int32) << (8 * byte)
        if KIND != FP32:
            bits = bits.to(tl.int16)
    else:
        bits = tl.load(_typed(start, KIND, VECTOR) + offsets, mask, other=0)
    return _decode_floats(bits, KIND)


@triton.jit
def store_wire_floats(
    start: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
    VECTOR: tl.constexpr,
    BYTEWISE: tl.constexpr,
) -> None:
    bits = _encode_floats(values, KIND)
    if BYTEWISE:
        SIZE: tl.constexpr = 4 if KIND == FP32 else 2
        for byte in tl.static_range(SIZE):
            tl.store(start + offsets * SIZE + byte, (bits >> (8 * byte)).to(tl.uint8), mask)
    else:
        tl.store(_typed(start, KIND, VECTOR) + offsets, bits, mask)


@triton.jit
def _group_bytes(
    start: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    first_unit: tl.tensor,
    units: tl.tensor,
    CODE_BYTES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's first byte, and how many code bytes come before its scale: fewer in a short last group."""
    skipped = first_unit * (CODE_BYTES + 1)
    left = tl.minimum(row_bytes - 1 - skipped, 2**30).to(tl.int32)
    firsts = units * (CODE_BYTES + 1)
    return start + skipped + rows * row_bytes + firsts, tl.minimum(left - firsts, CODE_BYTES)


@triton.jit
def _words_at(addresses: tl.tensor) -> tl.tensor:
    return addresses.to(tl.pointer_type(tl.uint32))


@triton.jit
def _joined(low: tl.tensor, high: tl.tensor, skipped: tl.tensor) -> tl.tensor:
    """The word that starts `skipped` bytes, 0 to 3, into two consecutive words."""
    return (((high.to(tl.uint64) << 32) | low) >> (8 * skipped).to(tl.uint64)).to(tl.uint32)


@triton.jit
def load_wire_groups(
    start: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    first_unit: tl.tensor,
    units: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    CODE_BYTES: tl.constexpr,
) -> tl.tensor:
    """A group may start at any byte, so this reads the aligned words that hold its codes, and shifts them together."""
    groups, sent = _group_bytes(start, row_bytes, rows, first_unit, units, CODE_BYTES)
    skipped = groups.to(tl.int64).to(tl.int32) & 3
    words, index = _words_at(groups - skipped), tl.arange(0, CODE_BYTES // 4)[None, :]
    low = tl.load(words + index, live & (4 * index < skipped + sent), other=0)
    high = tl.load(words + index + 1, live & (4 * index + 4 < skipped + sent), other=0)
    scales = tl.load(groups + sent, live, other=0)
    return _decode_groups(_joined(low, high, skipped).to(tl.int32), scales.to(tl.int32), KIND)


@triton.jit
def store_wire_groups(
    start: tl.tensor,
    row_bytes: tl.tensor,
    rows: tl.tensor,
    first_unit: tl.tensor,
    units: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    CODE_BYTES: tl.constexpr,
) -> None:
    """Writes the aligned words that lie inside a group's codes whole. The rest are shared with its neighbours."""
    WORDS: tl.constexpr = CODE_BYTES // 4
    codes, scales = _encode_groups(values, KIND)
    codes = codes.to(tl.uint32)
    groups, sent = _group_bytes(start, row_bytes, rows, first_unit, units, CODE_BYTES)
    head = -groups.to(tl.int64).to(tl.int32) & 3  # the bytes before the first aligned word
    index = tl.broadcast_to(tl.arange(0, WORDS)[None, :], codes.shape)
    following = tl.gather(codes, (index + 1) % WORDS, 1)
    tl.store(_words_at(groups + head) + index, _joined(codes, following, head), live & (head + 4 * index + 4 <= sent))
    # Up to three bytes at the head, up to three at the tail, and the scale.
    tail = head + (tl.maximum(sent - head, 0) & -4)
    edge = tl.arange(0, 8)[None, :]
    places = tl.where(edge < 4, edge, tail + edge - 4)
    found = tl.gather(codes, (places >> 2) % WORDS, 1) >> (8 * (places & 3)).to(tl.uint32)
    is_edge = (places <= sent) & ((edge >= 4) | (edge < head))
    tl.store(groups + places, tl.where(places == sent, scales, found).to(tl.uint8), live & is_edge)


@triton.jit
def _as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def as_floats(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _encode_floats(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """fp32 to the int32 or int16 bits of a float format, with the one NaN that the reference sends."""
    if KIND == FP32:
        bits = tl.where(values != values, 0x7FC00000, _as_bits(values))
    elif KIND == FP16:
        bits = tl.where(values != values, 0x7E00, values.to(tl.float16).to(tl.int16, bitcast=True)).to(tl.int16)
    else:
        wide = tl.where(values != values, 0x7FC00000, _as_bits(values))
        bits = ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(tl.int16)
    return bits


@triton.jit
def _decode_floats(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == FP32:
        values = as_floats(bits)
    elif KIND == FP16:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = as_floats(bits.to(tl.int32) << 16)
    return values


@triton.jit
def _encode_groups(values: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[groups, group_size] fp32 to words of codes, [groups, n], and the scale bytes, [groups, 1], both in int32."""
    # Magnitudes order as their bits do, with Inf and NaN on top.
    largest = tl.max(_as_bits(values) & 0x7FFFFFFF, axis=1, keep_dims=True)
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
def _decode_groups(words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The inverse of `_encode_groups`."""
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
    rounded = (_as_bits(tl.minimum(tl.maximum(scaled, 1.0), 6.0)) - ((126 << 23) - (1 << 21))) >> 22
    codes = tl.where(scaled >= 0.75, rounded, (scaled >= 0.25).to(tl.int32)) | ((_as_bits(values) >> 28) & 8)
    return codes, scales


@triton.jit
def _encode_mx8(values: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.minimum((largest + 2**16) >> 23, 254)
    scaled = values * as_floats(tl.maximum((254 - scales) << 23, 1 << 22))
    # At 1.5 * 2**17 fp32 has steps of 1/64, so the addition rounds, and leaves the code in the low bits.
    return tl.minimum(tl.maximum(_as_bits(scaled + 196608.0) - 0x48400000, -127), 127) & 255, scales


@triton.jit
def _decode_mx4(codes: tl.tensor) -> tl.tensor:
    # At the foot of fp32's exponent, the three bits read as their magnitude times 2**-126, 0.5 being a subnormal.
    return as_floats(((codes & 7) << 22) | ((codes & 8) << 28)) * 2.0**126
