"""Measures what encoding did to the blocks that a rank has just packed."""

from collections.abc import Sequence

import torch

from recplug.formats import blocks as b
from recplug.formats.kernels import pack, unpack
from recplug.formats.spec import WireFormat


class ErrorMeter:
    """For each label and direction, `sums` has the squares of the errors and of the exact values."""

    def __init__(self, labels: Sequence[str], device: torch.device) -> None:
        self._index = {label: index for index, label in enumerate(labels)}
        self.sums = torch.zeros(len(labels), 2, 2, dtype=torch.float64, device=device)

    def add(
        self,
        matrices: Sequence[torch.Tensor],
        blocks: b.Blocks,
        labels: Sequence[str],
        wire: torch.Tensor,
        row_map: b.RowMap | None,
        backward: bool,
    ) -> None:
        for block, label in zip(blocks, labels, strict=True):
            exact, arrived = wire.new_empty((2, block[b.ROWS], block[b.WIDTH]), dtype=torch.float32)
            in_fp32, alone = block[None].copy(), block[None].copy()
            in_fp32[:, [b.KIND, b.OFFSET, b.ROW_BYTES]] = WireFormat("fp32").kind, 0, 4 * block[b.WIDTH]
            pack(matrices, in_fp32, exact.flatten().view(torch.uint8), row_map)
            alone[:, [b.MATRIX, b.ROW, b.COLUMN, b.ADD, b.MAP, b.DIVISOR]] = 0, 0, 0, 0, b.NONE, b.NONE
            unpack(wire, alone, [arrived])
            values = torch.stack([arrived.double() - exact, exact.double()])
            self.sums[self._index[label], int(backward)] += values.square().sum(dim=(1, 2))
