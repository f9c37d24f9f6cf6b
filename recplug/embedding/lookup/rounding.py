"""Stochastic rounding of FP16 tables, without which a step below half the spacing of a weight would never move it.

A weight's random number is a hash of its table, its place in the whole table and the count of steps. So it is the same
on every replica, after a resume and under any plan, and there is no generator to save.
"""

import zlib

import torch

from recplug.embedding.lookup import gradients
from recplug.embedding.lookup.cpu.reference import round_stochastically
from recplug.embedding.lookup.fbgemm_update import FbgemmUpdater
from recplug.embedding.lookup.gradients import BagGradient, RowGradient
from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.embedding.tables import TableSpec
from recplug.errors import ConfigError
from recplug.utils import compat, devices
from recplug.utils.arrays import ints, on_device


def is_rounded_here(table: TableSpec, device: torch.device) -> bool:
    """FBGEMM rounds stochastically only on CUDA, and there by each rank's own generator, so replicas would differ."""
    is_wanted = table.dtype == torch.float16 and table.fused_params.get("stochastic_rounding", True)
    return bool(is_wanted and not table.external and (table.replicated or devices.kernels_for(device) == "numba"))


def check_rounding(table: TableSpec, device: torch.device) -> None:
    """Refuses the few optimizers that `RoundingUpdater` cannot run on an FP32 copy of the rows that were read."""
    if table.own_kernel or not is_rounded_here(table, device):
        return
    params = table.fused_params
    kind, mode = (getattr(params.get(key), "name", "") for key in ("optimizer", "weight_decay_mode"))
    if kind.startswith(("EMAINPLACE", "ENSEMBLE")):
        cause = f"{kind.lower()}, which reads the whole table"
    elif devices.kernels_for(device) == "numba" and params.get("weight_decay") and mode in ("L2", "DECOUPLE"):
        cause = "weight decay in FBGEMM's backward on CPU"
    else:
        return
    raise ConfigError(
        f"table {table.name!r} is FP16, and cannot be rounded stochastically under {cause}, so it would lose small "
        "steps; choose another optimizer or kernel, or accept that with stochastic_rounding=False in fused_params"
    )


def row_seeds(tbe: Tbe, rows: torch.Tensor, steps: int) -> torch.Tensor:
    """[rows] int64: the seed of the first weight in each of these rows of the TBE's tables, laid end to end."""
    firsts = ints(
        zlib.crc32(f"{table.name} {steps}".encode()) + (shard.row - int(start)) * table.dim + shard.column
        for table, shard, start in zip(tbe.tables, tbe.shards, tbe.row_bounds, strict=False)
    )
    per_table = ints([*tbe.row_bounds[1:], *firsts, *(table.dim for table in tbe.tables)])
    ends, first_seeds, dims = on_device(per_table, tbe.device).view(3, -1)
    tables = torch.bucketize(rows, ends, right=True)
    return first_seeds[tables] + rows * dims[tables]


class RoundingUpdater(FbgemmUpdater):
    """Has FBGEMM step an FP32 copy of the rows that were read, and rounds that back into the table."""

    def __init__(self, tbe: Tbe) -> None:
        super().__init__(tbe)
        self._in_fp32 = FbgemmUpdater(tbe)

    def forward(self, bags: TbeInput, lr: float, steps: int) -> tuple[torch.Tensor, None]:
        return self._in_fp32.forward(bags, lr, steps)[0], None  # its graph would step the FP16 weights

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        tbe = self._tbe
        gradient = gradients.by_row(tbe, [gradient])
        rows, table = gradient.rows, compat.tbe_storage(tbe.module).data.view(-1, tbe.width)
        with compat.with_empty_fp32_weights(tbe.module):  # of which only the rows that were read are ever touched
            copy = compat.tbe_storage(tbe.module).data.view(-1, tbe.width)
            copy[rows] = table[rows].float()
            self._in_fp32.update(gradient, lr, steps)
        table[rows] = round_stochastically(copy[rows], row_seeds(tbe, rows, steps))
