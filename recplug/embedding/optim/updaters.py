"""The three ways to update a TBE's rows by a gradient, which have the same methods.

`NumbaUpdater` serves a `NumbaTbe`, and `FbgemmUpdater` an `FbgemmTbe`. `RoundingUpdater` serves one of FP16 tables that
FBGEMM would not round stochastically, without which a step below half the spacing of a weight would never move it.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

from recplug.embedding.lookup.tbe import BagGradient, FbgemmTbe, NumbaTbe, Tbe, TbeInput
from recplug.embedding.optim import gradients
from recplug.embedding.optim.arguments import SGD, name_of
from recplug.embedding.optim.gradients import RowGradient
from recplug.embedding.tables import TableSpec
from recplug.errors import ConfigError
from recplug.kernels import segments
from recplug.kernels.cpu.bag_sums import IndexedBags, step_rows
from recplug.kernels.optimizers import STATE, Settings, round_stochastically
from recplug.utils import compat, devices
from recplug.utils.arrays import ints, on_device
from recplug.utils.profiling import phase


def updater_for(tbe: Tbe) -> "NumbaUpdater | FbgemmUpdater":
    if isinstance(tbe, NumbaTbe):
        return NumbaUpdater(tbe)
    assert isinstance(tbe, FbgemmTbe)
    return RoundingUpdater(tbe) if tbe.is_rounded_here else FbgemmUpdater(tbe)


class NumbaUpdater:
    """Steps by recplug's kernel, which sums each row's gradient and updates the row in one pass."""

    def __init__(self, tbe: NumbaTbe) -> None:
        self._tbe = tbe
        self._name = name_of(tbe.settings.fused_params.get("optimizer", SGD))
        self._state: list[torch.Tensor] = []

    def allocate_state(self) -> None:
        """Adagrad's is the TBE's own. FBGEMM builds no Adam on CPU, so that state lies here."""
        tbe, kinds = self._tbe, STATE[self._name].values()
        shapes = [(int(tbe.row_bounds[-1]), *([] if per_row else [tbe.width])) for per_row in kinds]
        if "adagrad" in self._name:
            self._state = [tbe.module.momentum1_host.detach().view(shapes[0])]
        else:
            self._state = [torch.zeros(shape, dtype=torch.float32, device=tbe.device) for shape in shapes]

    def states(self) -> list[dict[str, torch.Tensor]]:
        """For each of the TBE's tables, its optimizer state."""
        parts = [each.split(np.diff(self._tbe.row_bounds).tolist()) for each in self._state]
        return [dict(zip(STATE[self._name], own, strict=True)) for own in zip(*parts, strict=True)]

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        """Takes one step of the optimizer, after `steps` earlier ones."""
        tbe = self._tbe
        if isinstance(gradient, RowGradient):
            rows, each = gradient.rows, torch.arange(len(gradient.rows) + 1, dtype=tbe.index_type)
            readers = IndexedBags(each[:-1], each, None, np.array([[0, len(rows), 0]]))
        else:
            with phase("sort", tbe):
                rows, readers = tbe.readers(gradient.bags)
        values = gradient.values.contiguous()
        seeds = _row_seeds(tbe, rows, steps) if tbe.is_rounded_here else None
        step_rows(self._name, readers, values, rows, tbe.weights, self._state, self._settings(lr, steps + 1), seeds)

    def _settings(self, lr: float, step: int) -> Settings:
        given = self._tbe.module.optimizer_args  # which follow `update_hyper_parameters`
        l2 = given.weight_decay * ("adam" not in self._name and given.weight_decay_mode == WeightDecayMode.L2.value)
        corrections = 1 - given.beta1**step, 1 - given.beta2**step
        width = self._tbe.shards[0].width
        return Settings(lr, given.eps, given.beta1, given.beta2, l2, given.weight_decay - l2, *corrections, width)


class FbgemmUpdater:
    """FBGEMM steps only in the backward of a lookup. So this uses a lookup's graph, or else looks the ids up again."""

    def __init__(self, tbe: FbgemmTbe) -> None:
        self._tbe = tbe
        self._scale = tbe.settings.gradient_scale
        # FBGEMM has global weight decay only in its pooled kernels.
        self._decays_globally = tbe.settings.fused_params.get("weight_decay_mode") == WeightDecayMode.DECOUPLE_GLOBAL

    def allocate_state(self) -> None:
        """The TBE has all of it."""

    def states(self) -> list[dict[str, torch.Tensor]]:
        """For each of the TBE's tables, its optimizer state."""
        return self._tbe.module.get_optimizer_state()

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        """Takes one step of the optimizer, after `steps` earlier ones."""
        if isinstance(gradient, RowGradient) and self._decays_globally:
            return self.update(self._as_bags(gradient), lr, steps)
        if isinstance(gradient, RowGradient):
            with self._as_sequence_tbe():
                return self.update(self._as_lookup(gradient), lr, steps)
        graph = gradient.graph
        if graph is None or graph.key != self._tbe.graph_key(lr, steps):
            if not len(gradient.bags.ids):
                return
            if self._tbe.prefetches:  # a second lookup would take the next batch's places in the cache
                raise ConfigError(
                    f"table {self._tbe.tables[0].name!r} has prefetch_pipeline, so it can only step once after each "
                    "forward, before the next, and at that forward's learning rate; turn prefetch_pipeline off"
                )
            _, graph = self._tbe.forward_to_train(gradient.bags, lr, steps)
        if graph:
            self._tbe.module.set_learning_rate(lr / self._scale)
            torch.autograd.backward(graph.edge, gradient.values if self._scale == 1 else gradient.values * self._scale)

    def _as_lookup(self, gradient: RowGradient) -> BagGradient:
        """The rows as the ids of their table's first feature."""
        tbe = self._tbe
        counts = np.diff(torch.searchsorted(gradient.rows, on_device(tbe.row_bounds, tbe.device)).cpu().numpy())
        ids = segments.shifted(gradient.rows, -tbe.row_bounds[:-1], counts)
        id_counts = np.zeros_like(tbe.table_of_feature)
        id_counts[np.searchsorted(tbe.table_of_feature, np.arange(len(counts)))] = counts
        return BagGradient(tbe.as_sequence(ids.to(tbe.index_type), id_counts), gradient.values)

    def _as_bags(self, gradient: RowGradient) -> BagGradient:
        """The rows as bags of one id. Empty bags bring every feature to one count."""
        tbe, (ids, *_, id_counts, _) = self._tbe, self._as_lookup(gradient).bags
        bag_counts = np.full_like(id_counts, max(id_counts.max(), 1))
        taken = torch.arange(bag_counts[0], device=tbe.device) < on_device(id_counts, tbe.device)[:, None]
        values = gradient.values.new_zeros(bag_counts[0], len(id_counts), tbe.width)
        values.transpose(0, 1)[taken] = gradient.values
        return BagGradient(
            TbeInput(ids, tbe.offsets_of(taken.flatten()), None, id_counts, bag_counts), values.flatten(1)
        )

    @contextmanager
    def _as_sequence_tbe(self) -> Iterator[None]:
        module = self._tbe.module
        before, module.pooling_mode = module.pooling_mode, PoolingMode.NONE
        try:
            yield
        finally:
            module.pooling_mode = before


class RoundingUpdater(FbgemmUpdater):
    """Has FBGEMM step an FP32 copy of the rows that were read, and rounds that back into the table."""

    def __init__(self, tbe: FbgemmTbe) -> None:
        super().__init__(tbe)
        self._in_fp32 = FbgemmUpdater(tbe)

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        tbe = self._tbe
        gradient = gradients.by_row(tbe, [gradient])
        rows, table = gradient.rows, compat.tbe_storage(tbe.module).data.view(-1, tbe.width)
        with compat.with_empty_fp32_weights(tbe.module):  # of which only the rows that were read are ever touched
            copy = compat.tbe_storage(tbe.module).data.view(-1, tbe.width)
            copy[rows] = table[rows].float()
            self._in_fp32.update(gradient, lr, steps)
        table[rows] = round_stochastically(copy[rows], _row_seeds(tbe, rows, steps))


def check_rounding(table: TableSpec, device: torch.device) -> None:
    """Refuses the few optimizers that `RoundingUpdater` cannot run on an FP32 copy of the rows that were read."""
    if table.own_kernel or not table.is_rounded_here(device):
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


def _row_seeds(tbe: Tbe, rows: torch.Tensor, steps: int) -> torch.Tensor:
    """[rows] int64: the seed of the first weight in each of these rows of the TBE's tables, laid end to end.

    A weight's random number is a hash of its table, its place in the whole table and the count of steps. So it is the
    same on every replica, after a resume and under any plan, and there is no generator to save.
    """
    firsts = ints(
        zlib.crc32(f"{table.name} {steps}".encode()) + (shard.row - int(start)) * table.dim + shard.column
        for table, shard, start in zip(tbe.tables, tbe.shards, tbe.row_bounds, strict=False)
    )
    per_table = ints([*tbe.row_bounds[1:], *firsts, *(table.dim for table in tbe.tables)])
    ends, first_seeds, dims = on_device(per_table, tbe.device).view(3, -1)
    tables = torch.bucketize(rows, ends, right=True)
    return first_seeds[tables] + rows * dims[tables]
