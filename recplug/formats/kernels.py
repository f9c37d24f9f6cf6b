"""Pack and unpack, by the best kernel for the tensors' device. blocks.py describes the work list."""

from collections.abc import Sequence

from torch import Tensor

from recplug.formats import reference
from recplug.formats.blocks import Blocks, RowMap


def pack(matrices: Sequence[Tensor], blocks: Blocks, wire: Tensor, row_map: RowMap | None = None) -> None:
    """Encodes each block of `matrices` into its bytes of `wire`."""
    reference.pack(matrices, blocks, wire, row_map)


def unpack(
    wire: Tensor, blocks: Blocks, matrices: Sequence[Tensor], row_map: RowMap | None = None, divisor: float = 1.0
) -> None:
    """Decodes each block of `wire`, divides it by `divisor` in fp32, and writes or adds it to `matrices`."""
    reference.unpack(wire, blocks, matrices, row_map, divisor)
