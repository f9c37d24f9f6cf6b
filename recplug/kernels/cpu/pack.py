"""Chooses the native loop for a pack or unpack, compiles the formats that its blocks use, and runs it."""

from functools import cache, partial

import numpy as np
import torch

from recplug.formats.blocks import NONE, WIDTH
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat
from recplug.kernels.checks import HEIGHT, LENGTH, Work
from recplug.kernels.cpu import formats, loops, row_order
from recplug.kernels.cpu.lanes import LINE_BYTES
from recplug.kernels.cpu.threads import run_shares
from recplug.utils.arrays import Ints
from recplug.utils.buffers import BufferPool

_FITS_IN_CACHE = 2**18  # values; the order in which so few are read does not matter
_CPU = torch.device("cpu")
_sums = BufferPool(capacity=1)


def run(work: Work, packing: bool, divisor: float, owners: object) -> None:
    matrices, blocks, wire = work[:3]
    values, widest, on_wire, in_matrices, plain, side_by_side = loops.survey(matrices, blocks)
    if not values:
        return
    codecs = _codecs(on_wire, in_matrices) if packing else _codecs(in_matrices, on_wire)
    height, length = matrices[0, HEIGHT], matrices[0, LENGTH]
    kept = NONE
    # Blocks that share their columns would make a schedule that is mostly empty.
    gains = (not plain or (values > _FITS_IN_CACHE and widest < length)) and blocks[:, WIDTH].sum() <= length
    if side_by_side and gains and height * len(blocks) * widest < row_order.MOST_VALUES:
        schedule = np.full((height, len(blocks)), NONE, np.int64)
        kept = row_order.fill_schedule(blocks, work.starts, work.members, schedule)
    if kept != NONE and packing:
        sums = _sums.empty((kept,), torch.float32, _CPU)
        run_shares(
            partial(row_order.pack, matrices, blocks, wire, schedule, codecs, sums.data_ptr()), values, (owners, sums)
        )
    elif kept != NONE:
        run_shares(partial(row_order.unpack, matrices, blocks, wire, schedule, codecs, divisor), values, owners)
    elif plain:
        direction = loops.ENCODE if packing else loops.DECODE
        run_shares(partial(loops.move_plain, matrices, blocks, wire, codecs, direction, divisor), values, owners)
    else:

        def share(part: int, parts: int) -> None:
            memory = np.empty(4 * widest + LINE_BYTES, np.uint8)
            scratch = (memory.ctypes.data + LINE_BYTES - 1) & -LINE_BYTES
            if packing:
                loops.pack(*work, codecs, scratch, part, parts)
            else:
                loops.unpack(*work, codecs, scratch, divisor, part, parts)

        run_shares(share, values, owners)


@cache
def _codecs(encoded: int, decoded: int) -> Ints:
    """The address of the encoder and of the decoder of each format whose bit is set. Sums need fp32's decoder."""
    table = np.zeros((2, loops.CODECS), np.int64)
    for name in FORMAT_NAMES:
        for size in GROUP_SIZES:
            wire_format = WireFormat(name, size)
            place, group = loops.codec_of(wire_format.kind, size), size * wire_format.grouped
            if encoded >> place & 1:
                table[loops.ENCODE, place] = formats.encoder(name, group)
            if decoded >> place & 1 or place == loops.FP32_CODEC:
                table[loops.DECODE, place] = formats.decoder(name, group)
    return table
