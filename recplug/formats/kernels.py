"""Pack and unpack, by the best kernel for the tensors' device. blocks.py describes the work list.

Kernels are imported on first use, so that the CPU needs no Triton and CUDA no Numba.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from recplug.formats import reference
from recplug.formats.blocks import Blocks, RowMap
from recplug.formats.checks import check


def pack(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None = None) -> None:
    """Encodes each block of `matrices` into its bytes of `wire`, and leaves the other bytes as they are."""
    work = check(matrices, blocks, wire, row_map, unpacking=False)
    if wire.is_cpu:
        from recplug.formats.cpu import launch

        launch.run(work, True, 1.0, owners=(wire, *matrices))
    elif wire.is_cuda:
        _triton_kernels().pack(work, wire, row_map)
    else:
        reference.pack(matrices, blocks, wire, row_map)


def unpack(
    wire: Tensor, blocks: Blocks, matrices: Sequence[Tensor], row_map: RowMap | None = None, divisor: float = 1.0
) -> None:
    """Decodes each block of `wire`, and writes or adds it to `matrices`.

    Values are divided in fp32, first by their row's divisor and then by `divisor`. Apart from a block that adds, no
    two wire rows may stand for the same part of a matrix.
    """
    work = check(matrices, blocks, wire, row_map, unpacking=True)
    if wire.is_cpu:
        from recplug.formats.cpu import launch

        launch.run(work, False, float(divisor), owners=(wire, *matrices))
    elif wire.is_cuda:
        _triton_kernels().unpack(work, wire, row_map, float(divisor))
    else:
        reference.unpack(wire, blocks, matrices, row_map, divisor)


def _triton_kernels() -> ModuleType:
    try:
        import recplug.formats.cuda.launch as launch
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ModuleNotFoundError(
            "recplug packs CUDA tensors with Triton, which is not installed. It comes with torch's CUDA build for "
            f"Linux, so `pip install torch=={torch.__version__.partition('+')[0]} triton` adds the version that fits",
            name="triton",
        ) from error
    return launch
