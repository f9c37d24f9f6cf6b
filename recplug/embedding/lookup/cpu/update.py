"""Updates a TBE's rows by recplug's own kernel. It has the methods of `FbgemmUpdater`."""

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

from recplug.embedding.lookup import rounding
from recplug.embedding.lookup.cpu.bag_sums import IndexedBags, step_rows
from recplug.embedding.lookup.cpu.reference import STATE, Settings
from recplug.embedding.lookup.cpu.stacked_tbe import StackedTbe
from recplug.embedding.lookup.gradients import BagGradient, RowGradient
from recplug.embedding.lookup.tbe import TbeInput
from recplug.embedding.lookup.tbe_arguments import SGD, name_of
from recplug.utils.profiling import phase


class NumbaUpdater:
    def __init__(self, tbe: StackedTbe) -> None:
        self._tbe = tbe
        self._name = name_of(tbe.tables[0].fused_params.get("optimizer", SGD))
        self._state: list[torch.Tensor] = []
        self._is_stochastic = rounding.is_rounded_here(tbe.tables[0], tbe.device)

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

    def forward(self, bags: TbeInput, lr: float, steps: int) -> tuple[torch.Tensor, None]:
        return self._tbe.forward(bags), None

    def update(self, gradient: BagGradient | RowGradient, lr: float, steps: int) -> None:
        """Takes one step of the optimizer, after `steps` earlier ones."""
        tbe = self._tbe
        if isinstance(gradient, RowGradient):
            rows, each = gradient.rows, torch.arange(len(gradient.rows) + 1, dtype=tbe.index_type)
            readers = IndexedBags(each[:-1], each, None, np.array([[0, len(rows), 0]]))
        else:
            with phase("recplug.sort"):
                rows, readers = tbe.readers(gradient.bags)
        values = gradient.values.contiguous()
        seeds = rounding.row_seeds(tbe, rows, steps) if self._is_stochastic else None
        step_rows(self._name, readers, values, rows, tbe.weights, self._state, self._settings(lr, steps + 1), seeds)

    def _settings(self, lr: float, step: int) -> Settings:
        given = self._tbe.module.optimizer_args  # which follow `update_hyper_parameters`
        l2 = given.weight_decay * ("adam" not in self._name and given.weight_decay_mode == WeightDecayMode.L2.value)
        corrections = 1 - given.beta1**step, 1 - given.beta2**step
        width = self._tbe.shards[0].width
        return Settings(lr, given.eps, given.beta1, given.beta2, l2, given.weight_decay - l2, *corrections, width)
