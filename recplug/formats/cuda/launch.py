"""Uploads the tables and launches the kernels, on the current stream of the wire's device, without waiting for it."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recplug.formats.blocks import RowMap
from recplug.formats.checks import ADDRESS, ELEMENT, ELEMENT_BYTES, STRIDE_BYTES, Work
from recplug.formats.cuda import programs
from recplug.formats.cuda.schedule import WARPS, Launch, schedule, unit_values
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


def _constants(launch: Launch, matrices: list[list[int]], wire_address: int) -> dict[str, int]:
    """What a kernel is compiled for. `matrices` holds the rows of `Work.matrices`."""
    wire_format, used = launch.wire_format, [matrices[index] for index in launch.matrices]
    elements = {entry[ELEMENT] for entry in used}
    unit = unit_values(wire_format)
    vector = math.gcd(
        launch.vector, *((entry[ADDRESS] | entry[STRIDE_BYTES]) // entry[ELEMENT_BYTES] for entry in used)
    )
    if not wire_format.grouped:
        vector = math.gcd(vector, wire_address // wire_format.alignment)
    return {
        "KIND": wire_format.kind,
        "UNIT": unit,
        "CODE_BYTES": wire_format.row_bytes(unit) - 1 if wire_format.grouped else 0,
        "ELEMENTS": sum(1 << element for element in elements),
        "VECTOR": vector,
        "BYTEWISE": wire_address % wire_format.alignment != 0,
        "MAPPED": launch.mapped,
        "DIVIDED": launch.divided,
    }


def _run(program: Any, work: Work, wire: Tensor, row_map: RowMap | None, **extra: int) -> None:
    unpacking = program is programs.unpack
    table, launches = schedule(work.blocks, unpacking)
    if not launches:
        return
    # CPU tensors come here only under Triton's interpreter.
    with torch.cuda.device(wire.device) if wire.is_cuda else nullcontext():
        uploaded = arrays.on_device(np.concatenate([work.matrices.ravel(), table]), wire.device)
        starts, members, divisors = (None,) * 3 if row_map is None else (tensor.contiguous() for tensor in row_map)
        row_arguments = starts, members, 0 if members is None else members.numel(), divisors
        matrices = work.matrices.tolist()
        for launch in launches:
            keywords = _constants(launch, matrices, work.wire_address) | extra | OPTIONS
            if unpacking:
                keywords |= {"CHAINED": launch.chained, "CONTINUED": launch.continued}
            program[(launch.tiles,)](uploaded, work.matrices.size + launch.start, wire, *row_arguments, **keywords)
