"""Measures what encoding did to the blocks that a rank has just packed."""

from collections.abc import Sequence

import numpy as np
import torch

from recplug.formats import blocks as b
from recplug.formats.spec import WireFormat
from recplug.kernels.pack import pack, unpack
from recplug.utils.arrays import ints, on_device, starts_of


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
        rows, widths = blocks[:, b.ROWS], blocks[:, b.WIDTH]
        if not rows.any():
            return
        in_fp32, sizes = blocks.copy(), 4 * rows * widths
        in_fp32[:, b.KIND], in_fp32[:, b.ROW_BYTES] = WireFormat("fp32").kind, 4 * widths
        in_fp32[:, b.OFFSET] = starts_of(sizes)
        exact_wire = wire.new_empty(int(sizes.sum()))
        pack(matrices, in_fp32, exact_wire, row_map)

        errors, exact = values = wire.new_zeros((2, int(rows.sum()), int(widths.max())), dtype=torch.float32)
        unpack(wire, _stacked(blocks), [errors])
        unpack(exact_wire, _stacked(in_fp32), [exact])
        errors -= exact
        squares = torch.linalg.vector_norm(values, dim=2, dtype=torch.float64).square()
        label_of_row = on_device(np.repeat(ints(map(self._index.__getitem__, labels)), rows), wire.device)
        self.sums[:, int(backward)].index_add_(0, label_of_row, squares.T)


def _stacked(blocks: b.Blocks) -> b.Blocks:
    """The same wire rows, one block below another in a single matrix."""
    stacked = blocks.copy()
    stacked[:, [b.MATRIX, b.COLUMN, b.MAP, b.DIVISOR]] = 0, 0, b.NONE, b.NONE
    stacked[:, b.ROW] = starts_of(blocks[:, b.ROWS])
    return stacked
