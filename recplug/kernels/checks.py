"""Checks the arguments of pack and unpack, for every device. Kernels work on raw addresses and trust them."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recplug.formats.blocks import (
    COLUMN,
    DIVISOR,
    FIELDS,
    GROUP,
    KIND,
    MAP,
    MATRIX,
    NONE,
    OFFSET,
    ROW,
    ROW_BYTES,
    ROWS,
    WIDTH,
    Blocks,
    RowMap,
)
from recplug.formats.reference import FLOAT_DTYPES
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat
from recplug.utils import devices

# The columns of Work.matrices. ELEMENT is the kind of the float format that has the matrix's dtype.
ADDRESS, STRIDE_BYTES, ELEMENT, ELEMENT_BYTES, HEIGHT, LENGTH, MATRIX_FIELDS = range(7)

_ELEMENTS = {dtype: WireFormat(name).kind for name, dtype in FLOAT_DTYPES.items()}
# For each kind: the bits of a value, and the scale bytes of a group.
_SIZES = np.array([(each.row_bytes(8) - each.grouped, each.grouped) for each in map(WireFormat, FORMAT_NAMES)])
_SMALLEST_GROUP, _LARGEST_GROUP = min(GROUP_SIZES), max(GROUP_SIZES)  # and the powers of two between them
_NO_MAP = RowMap.empty(torch.device("cpu"))
_NO_MAP_ARRAYS = tuple(tensor.numpy() for tensor in _NO_MAP)

_PROBLEMS = (
    "",
    "names a matrix that was not given",
    "has an unknown KIND or GROUP",
    "has a negative size, or lies outside its matrix",
    "has ROW_BYTES that fit neither its width nor its padded width",
    "lies outside the wire",
    "starts at an OFFSET that is not aligned for its format",
    "has entries outside RowMap.divisors",
    "has entries outside RowMap.starts",
    "has RowMap.starts that decrease or point outside RowMap.members",
    "has RowMap.members outside its matrix",
)


class Work(NamedTuple):
    """Checked arguments, as plain arrays. Off the CPU, the row map's arrays are empty."""

    matrices: NDArray[np.int64]
    blocks: Blocks
    wire_address: int
    starts: NDArray[np.int64]
    members: NDArray[np.int64]
    divisors: NDArray[np.float32]


def check(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None, unpacking: bool) -> Work:
    """Raises a ValueError unless every block lies inside the tensors. Reads a row map's entries only on the CPU."""
    if wire.dtype != torch.uint8 or wire.dim() != 1 or not wire.is_contiguous():
        raise ValueError(f"the wire must be contiguous, 1-D and uint8, not {_describe(wire)}")
    if blocks.dtype != np.int64 or (blocks.shape[1:] != (FIELDS,) and blocks.shape != (0,)):
        raise ValueError(f"blocks must be int64 of shape [n, {FIELDS}], not {blocks.dtype} of shape {blocks.shape}")
    if not (blocks.flags.c_contiguous and blocks.flags.writeable):
        blocks = blocks.copy()  # Numba compiles anew for each layout, and for read-only arrays
    blocks = blocks.reshape(-1, FIELDS)
    device = wire.device
    table = np.array([_matrix_entry(matrix, device, unpacking) for matrix in matrices], np.int64)
    table = table.reshape(-1, MATRIX_FIELDS)

    arrays, lengths = _NO_MAP_ARRAYS, (0, 0)
    if row_map is not None:
        for name, tensor, model in zip(RowMap._fields, row_map, _NO_MAP, strict=True):
            if tensor.dtype != model.dtype or tensor.dim() != 1 or (tensor.device != device and tensor.numel()):
                raise ValueError(f"RowMap.{name} must be 1-D {model.dtype} on {device}, not {_describe(tensor)}")
        lengths = row_map.starts.numel(), row_map.divisors.numel()
        if devices.kernels_for(device) == "numba":
            arrays = tuple(tensor.contiguous().numpy(force=True) for tensor in row_map)

    index, problem = _first_problem(table, blocks, wire.numel(), *lengths, arrays[0], arrays[1])
    if problem:
        shapes = [tuple(matrix.shape) for matrix in matrices]
        raise ValueError(
            f"block {index} {_PROBLEMS[problem]}: {blocks[index].tolist()}, "
            f"with matrices of shapes {shapes} and a wire of {wire.numel()} bytes"
        )
    return Work(table, blocks, wire.data_ptr(), *arrays)


def _matrix_entry(matrix: Tensor, device: torch.device, written: bool) -> tuple[int, ...]:
    if matrix.dtype not in _ELEMENTS or matrix.dim() != 2 or matrix.device != device:
        raise ValueError(f"a matrix must be 2-D fp32, fp16 or bf16 on {device}, not {_describe(matrix)}")
    (height, length), (stride, column_stride), size = matrix.shape, matrix.stride(), matrix.element_size()
    if column_stride != 1 and length > 1 and height:
        raise ValueError(f"a matrix must have a column stride of 1, not {_describe(matrix)}")
    if written and stride < length and height > 1:
        raise ValueError(f"cannot unpack into a matrix whose rows overlap: {_describe(matrix)}")
    return matrix.data_ptr(), stride * size, _ELEMENTS[matrix.dtype], size, height, length


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"


def native_if_possible(function: Callable[..., Any]) -> Any:
    """The CUDA kernels need no Numba. Without it, their loops on the host run as they are written, far more slowly."""
    if find_spec("numba") is None:
        return function
    from recplug.kernels.cpu.native import native

    return native(function)


@native_if_possible
def _first_problem(
    matrices: Any,
    blocks: Any,
    wire_bytes: int,
    start_count: int,
    divisor_count: int,
    starts: Any,
    members: Any,
) -> tuple[int, int]:
    """The first bad block, and its place in `_PROBLEMS`. Comparisons subtract and divide, so that none overflows."""
    for index in range(len(blocks)):
        rows, width, kind, group = blocks[index, ROWS], blocks[index, WIDTH], blocks[index, KIND], blocks[index, GROUP]
        if rows == 0 or width == 0:
            continue
        if not 0 <= blocks[index, MATRIX] < len(matrices):
            return index, 1
        if not 0 <= kind < len(_SIZES) or not _SMALLEST_GROUP <= group <= _LARGEST_GROUP or group & (group - 1):
            return index, 2

        matrix, mapped, divided = blocks[index, MATRIX], blocks[index, MAP], blocks[index, DIVISOR]
        height = matrices[matrix, HEIGHT] - blocks[index, ROW]
        if (rows | width | blocks[index, ROW] | blocks[index, COLUMN]) < 0 or width > matrices[matrix, LENGTH] - blocks[
            index, COLUMN
        ]:
            return index, 3
        if height < (rows if mapped == NONE else 0):
            return index, 3

        bits, scales, row_bytes = (
            _SIZES[kind, 0],
            _SIZES[kind, 1] * ((width + group - 1) // group),
            blocks[index, ROW_BYTES],
        )
        padded_width = scales * group if scales else width
        if row_bytes != (width * bits + 7) // 8 + scales and row_bytes != padded_width * bits // 8 + scales:
            return index, 4
        if blocks[index, OFFSET] < 0 or rows > (wire_bytes - blocks[index, OFFSET]) // row_bytes:
            return index, 5
        if blocks[index, OFFSET] % ((bits + 7) // 8):
            return index, 6

        if divided != NONE and not 0 <= divided <= divisor_count - rows:
            return index, 7
        if mapped != NONE and not 0 <= mapped < start_count - rows:
            return index, 8
        if mapped != NONE and len(starts):
            # Unsigned indices, flags and no early exit let these two loops vectorise.
            signs = -1 if starts[mapped] < 0 or starts[mapped + rows] > len(members) else 0
            for row in range(mapped, mapped + rows):
                signs |= -1 if starts[np.uint64(row)] > starts[np.uint64(row + 1)] else 0
            if signs < 0:
                return index, 9
            for entry in range(starts[mapped], starts[mapped + rows]):
                signs |= -1 if members[np.uint64(entry)] >= height else members[np.uint64(entry)]
            if signs < 0:
                return index, 10
    return 0, 0
