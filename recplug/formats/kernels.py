"""Pack and unpack, by the best kernel for the tensors' device. blocks.py describes the work list.

Kernels are imported on first use, so that the CPU needs no Triton and CUDA no Numba.
"""

from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from recplug.formats import reference
from recplug.formats.blocks import Blocks, RowMap
from recplug.formats.checks import check
from recplug.utils import devices


def pack(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None = None) -> None:
    """Encodes each block of `matrices` into its bytes of `wire`, and leaves the other bytes as they are."""
    work = check(matrices, blocks, wire, row_map, unpacking=False)
    kernels = devices.kernels_for(wire.device)
    if kernels == "numba":
        from recplug.formats.cpu import launch

        launch.run(work, True, 1.0, owners=(wire, *matrices))
    elif kernels == "triton":
        _triton_kernels().pack(work, wire, row_map)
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
        from recplug.formats.cpu import launch

        launch.run(work, False, float(divisor), owners=(wire, *matrices))
    elif kernels == "triton":
        _triton_kernels().unpack(work, wire, row_map, float(divisor))
    else:
        reference.unpack(wire, blocks, matrices, row_map, divisor)


def _triton_kernels() -> ModuleType:
    from recplug.formats.cuda import launch

    return launch
