"""Uploads the table and launches the kernels, on the current stream of the wire's device, without waiting for it."""

import math
import operator
from contextlib import nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recplug.formats.blocks import RowMap
from recplug.kernels.checks import Work
from recplug.kernels.cuda import long_rows, programs
from recplug.kernels.cuda.schedule import WARPS, WIDEST_VECTOR, Launch, schedule, unit_values
from recplug.utils import arrays

# A fused multiply-add rounds once where the reference rounds twice, and libdevice would flush subnormals to zero.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False, "enable_reflect_ftz": False}


def pack(work: Work, wire: Tensor, row_map: RowMap | None) -> None:
    _run(programs.pack, work, wire, row_map)


def unpack(work: Work, wire: Tensor, row_map: RowMap | None, divisor: float) -> None:
    # The reciprocal of a power of two is exact, and a product costs a fraction of a correctly rounded quotient.
    mantissa, exponent = math.frexp(divisor)
    exact = mantissa == 0.5 and abs(exponent) < 126
    scale = np.float32(1 / divisor if exact else divisor)
    _run(programs.unpack, work, wire, row_map, scale_bits=int(scale.view(np.int32)), EXACT=exact)


def _constants(launch: Launch, wire_address: int) -> dict[str, int]:
    """What a kernel is compiled for."""
    wire_format, vector = launch.wire_format, launch.vector
    unit = unit_values(wire_format)
    if not wire_format.grouped:
        vector = math.gcd(vector, wire_address // wire_format.alignment)
    return {
        "KIND": wire_format.kind,
        "UNIT": unit,
        "CODE_BYTES": wire_format.row_bytes(unit) - 1 if wire_format.grouped else 0,
        "ELEMENTS": launch.elements,
        "VECTOR": vector,
        "BYTEWISE": wire_address % wire_format.alignment != 0,
        "MAPPED": launch.mapped,
        "DIVIDED": launch.divided,
    }


def _run(program: Any, work: Work, wire: Tensor, row_map: RowMap | None, **extra: Any) -> None:
    packing = program is programs.pack
    table, launches, mapped = schedule(work)
    if not launches:
        return
    # CPU tensors come here only under Triton's interpreter.
    with torch.cuda.device(wire.device) if wire.is_cuda else nullcontext():
        uploaded = arrays.on_device(table, wire.device)
        starts, members, divisors = (None,) * 3 if row_map is None else (tensor.contiguous() for tensor in row_map)
        member_count = 0 if members is None else members.numel()
        slots, widest = long_rows.slots_for(mapped, member_count), mapped.widest + -mapped.widest % WIDEST_VECTOR
        partials = wire.new_empty((mapped.blocks * slots, widest), dtype=torch.float32) if packing and slots else None
        row_arguments = starts, members, member_count, slots
        if packing:
            extra |= {"partials": partials, "widest": widest}

        def move_pieces() -> None:
            elements = reduce(operator.or_, (launch.elements for launch in launches if launch.mapped))
            vector = min(launch.vector for launch in launches if launch.mapped)
            long_rows.move_pieces[(mapped.blocks * slots,)](
                uploaded, mapped.start, *row_arguments, partials, widest, elements, vector, packing, **OPTIONS
            )

        if slots and packing:
            move_pieces()
        for launch in launches:
            keywords = _constants(launch, work.wire_address) | {"SPLIT": launch.mapped and slots > 0} | extra | OPTIONS
            program[(launch.tiles,)](uploaded, launch.start, wire, *row_arguments, divisors, **keywords)
        if slots and not packing:
            move_pieces()
