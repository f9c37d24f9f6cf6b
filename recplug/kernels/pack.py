"""Pack and unpack by the best kernel for the tensors' device, and `encode` and `decode` for one tensor.

formats/blocks.py describes the work list, and formats/reference.py is the reference in plain torch. Kernels are
imported on first use, so that the CPU needs no Triton and CUDA no Numba.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recplug.errors import InputError
from recplug.formats import reference
from recplug.formats.blocks import Blocks, RowMap, block, work_list
from recplug.formats.reference import FLOAT_DTYPES
from recplug.formats.spec import WireFormat
from recplug.kernels.checks import check
from recplug.utils import devices


def pack(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None = None) -> None:
    """Encodes each block of `matrices` into its bytes of `wire`, and leaves the other bytes as they are."""
    work = check(matrices, blocks, wire, row_map, unpacking=False)
    kernels = devices.kernels_for(wire.device)
    if kernels == "numba":
        from recplug.kernels.cpu import pack as cpu

        cpu.run(work, True, 1.0, owners=(wire, *matrices))
    elif kernels == "triton":
        from recplug.kernels.cuda import pack as cuda

        cuda.run(work, True, 1.0, wire, row_map)
    else:
        reference.pack(matrices, blocks, wire, row_map)


def unpack(
    wire: Tensor, blocks: Blocks, matrices: Sequence[Tensor], row_map: RowMap | None = None, divisor: float = 1.0
) -> None:
    """Decodes each block of `wire`, and writes it to `matrices`.

    Values are divided in fp32, first by their row's divisor and then by `divisor`. No two wire rows may stand for
    the same part of a matrix.
    """
    work = check(matrices, blocks, wire, row_map, unpacking=True)
    kernels = devices.kernels_for(wire.device)
    if kernels == "numba":
        from recplug.kernels.cpu import pack as cpu

        cpu.run(work, False, float(divisor), owners=(wire, *matrices))
    elif kernels == "triton":
        from recplug.kernels.cuda import pack as cuda

        cuda.run(work, False, float(divisor), wire, row_map)
    else:
        reference.unpack(wire, blocks, matrices, row_map, divisor)


def encode(x: Tensor, format: str, group_size: int = 32) -> Tensor:
    """Encodes a tensor along its last dimension. An MX format pads each row to whole groups. It carries no gradient.

    Args:
        x: [..., width] fp32, fp16 or bf16.
        format: `fp32`, `fp16`, `bf16`, `mx8` or `mx4`.
        group_size: The values that share a scale in an MX format: 8, 16 or 32.

    Returns:
        [..., bytes] uint8.

    Raises:
        ConfigError: For an unknown format or group size.
        InputError: For a tensor of another dtype, or with no dimension.

    Example:
        assert recplug.encode(torch.randn(4096, 100), "mx4").shape == (4096, 68)
    """
    wire_format = WireFormat(format, group_size)
    _check_tensor("encode", x, tuple(FLOAT_DTYPES.values()))
    *leading, width = x.shape
    rows, row_bytes = math.prod(leading), wire_format.padded_row_bytes(width)
    matrix = x.detach().reshape(rows, width)
    if matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    wire = torch.empty(rows * row_bytes, dtype=torch.uint8, device=x.device)
    pack([matrix], work_list([block(wire_format, rows, width, padded=True)]), wire)
    return wire.view(*leading, row_bytes)


def decode(q: Tensor, format: str, width: int, group_size: int = 32) -> Tensor:
    """Decodes what `encode` returned.

    Args:
        q: [..., bytes] uint8.
        format: The format that it was encoded in.
        width: The number of values in a row, without the padding.
        group_size: The group size that it was encoded with.

    Returns:
        [..., width] fp32.

    Raises:
        ConfigError: For an unknown format or group size.
        InputError: If the rows have another number of bytes than the arguments imply.

    Example:
        x = torch.tensor([[1.0, -3.0, 0.4]])
        assert recplug.decode(recplug.encode(x, "mx4"), "mx4", 3).tolist() == [[1.0, -3.0, 0.5]]
    """
    wire_format = WireFormat(format, group_size)
    _check_tensor("decode", q, (torch.uint8,))
    if isinstance(width, bool) or not isinstance(width, int | np.integer) or width < 0:
        raise InputError(f"decode: width must be the number of values in a row, not {width!r}")
    width, (*leading, row_bytes) = int(width), q.shape
    if row_bytes != (expected := wire_format.padded_row_bytes(width)):
        groups = f" in groups of {group_size}" if wire_format.grouped else ""
        raise InputError(
            f"decode: a row of {width} {format} values{groups} takes {expected} bytes, but the rows have {row_bytes}; "
            "pass the format, width and group_size that they were encoded with"
        )
    rows = math.prod(leading)
    matrix = torch.empty(rows, width, dtype=torch.float32, device=q.device)
    unpack(q.contiguous().view(-1), work_list([block(wire_format, rows, width, padded=True)]), [matrix])
    return matrix.view(*leading, width)


def _check_tensor(caller: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{caller} takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{caller} takes a tensor of {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise InputError(f"{caller} takes a dense tensor, not {tensor.layout}")
    if tensor.dim() == 0:
        raise InputError(f"{caller} works on the last dimension, and this tensor has none")
