"""Updates a TBE's rows by FBGEMM's own fused backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.autograd.graph import GradientEdge, get_gradient_edge

from recplug.embedding.lookup.gradients import BagGradient, RowGradient
from recplug.embedding.lookup.tbe import Tbe, TbeInput
from recplug.errors import ConfigError
from recplug.utils import compat, segments
from recplug.utils.arrays import on_device


class _Graph(NamedTuple):
    """A lookup's autograd node. FBGEMM has fixed the learning rate and the step's number in it."""

    edge: GradientEdge
    settings: tuple[Any, ...]


class FbgemmUpdater:
    """FBGEMM steps only in the backward of a lookup. So this keeps a lookup's graph, or else looks the ids up again."""

    def __init__(self, tbe: Tbe) -> None:
        self._tbe = tbe
        self._scale = tbe.tables[0].gradient_scale
        # FBGEMM has global weight decay only in its pooled kernels.
        self._decays_globally = tbe.tables[0].fused_params.get("weight_decay_mode") == WeightDecayMode.DECOUPLE_GLOBAL

    def allocate_state(self) -> None:
        """The TBE has all of it."""

    def states(self) -> list[dict[str, torch.Tensor]]:
        """For each of the TBE's tables, its optimizer state."""
        return self._tbe.module.get_optimizer_state()

    def forward(self, bags: TbeInput, lr: float, steps: int) -> tuple[torch.Tensor, _Graph | None]:
        """The lookup's output, and what `update` can use of it if it is given the same rate and count of steps."""
        module = self._tbe.module
        module.set_learning_rate(lr / self._scale)
        compat.set_step_count(module, steps)  # FBGEMM counts forwards, even those of an evaluation
        with torch.enable_grad():
            output = self._tbe.forward(bags)
        graph = _Graph(get_gradient_edge(output), self._settings(lr, steps)) if output.requires_grad else None
        return output.detach(), graph

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        """Takes one step of the optimizer, after `steps` earlier ones."""
        if isinstance(gradient, RowGradient) and self._decays_globally:
            return self.update(self._as_bags(gradient), lr, steps)
        if isinstance(gradient, RowGradient):
            with self._as_sequence_tbe():
                return self.update(self._as_lookup(gradient), lr, steps)
        graph = gradient.graph
        if graph is None or graph.settings != self._settings(lr, steps):
            if not len(gradient.bags.ids):
                return
            if self._tbe.prefetches:  # a second lookup would take the next batch's places in the cache
                raise ConfigError(
                    f"table {self._tbe.tables[0].name!r} has prefetch_pipeline, so it can only step once after each "
                    "forward, before the next, and at that forward's learning rate; turn prefetch_pipeline off"
                )
            _, graph = self.forward(gradient.bags, lr, steps)
        if graph:
            self._tbe.module.set_learning_rate(lr / self._scale)
            torch.autograd.backward(graph.edge, gradient.values if self._scale == 1 else gradient.values * self._scale)

    def _settings(self, lr: float, steps: int) -> tuple[Any, ...]:
        tbe, module = self._tbe, self._tbe.module
        # A graph has its rows' places in the GPU's cache, which they may lose in a later lookup (`step`) or when the
        # cache is emptied (`timestep`). Under a prefetch pipeline, backward finds those of the last lookup anew.
        cache = tbe.cached and (module.step, tbe.prefetches or module.timestep)
        return module.uuid, lr, steps, cache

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
