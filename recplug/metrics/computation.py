"""The sums behind the TWA of one task, or of several stacked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torchrec.metrics.metrics_namespace import MetricNameBase, MetricPrefix
from torchrec.metrics.rec_metric import MetricComputationReport, RecMetricComputation, RecTaskInfo

from recplug.metrics.inputs import TaskInput
from recplug.metrics.window import Window


class Name(MetricNameBase):
    TWA = "twa"


class TWAComputation(RecMetricComputation):
    """`totals` and `window_totals` are float64, with a column for each task: its weighted sum over its total weight."""

    totals: Tensor
    window_totals: Tensor

    def __init__(
        self, *, tasks: Sequence[RecTaskInfo], window_size: int, description: str | None = None, **options: Any
    ) -> None:
        super().__init__(window_size=window_size, **options | {"should_validate_update": False})
        # Weighted tasks come first, so that each kind is one slice of the stack.
        self.names = [task.name for task in sorted(tasks, key=lambda task: not task.weighted)]
        self.description = description
        self._max_samples = window_size
        for name in ("totals", "window_totals"):
            self.add_state(name, torch.zeros(2, len(tasks), dtype=torch.float64), dist_reduce_fx="sum")
        self.window = Window(window_size, self.totals.clone())

    def update(self, inputs: Mapping[str, TaskInput]) -> None:
        chosen = [inputs[name] for name in self.names]
        samples = chosen[0].values.numel()
        if samples == 0:
            return
        values = _stack([each.values for each in chosen], samples)
        totals = values.new_full((2, len(chosen)), samples)
        if given := [each.weights for each in chosen if each.weights is not None]:
            weights, weighted = _stack(given, samples), values[: len(given)]
            weighted.mul_(weights)
            # 0 times NaN or Inf is NaN. The mask is slow on CPU, where asking whether it is needed costs no sync.
            if not weighted.is_cpu or weighted.sum().isnan():
                weighted.masked_fill_(weights == 0, 0)
            torch.sum(weights, dim=1, out=totals[1, : len(given)])
        torch.sum(values, dim=1, out=totals[0])
        totals = totals.to(self.totals.device)
        self.totals = self.totals + totals
        self.window_totals = self.window.add(totals, samples)

    def _compute(self) -> list[MetricComputationReport]:
        return self.reports(self.totals, self.window_totals)

    def reports(self, totals: Tensor, window_totals: Tensor) -> list[MetricComputationReport]:
        return [
            MetricComputationReport(
                Name.TWA, prefix, (sums / weight).masked_fill(weight == 0, torch.nan), self.description
            )
            for prefix, (sums, weight) in ((MetricPrefix.LIFETIME, totals), (MetricPrefix.WINDOW, window_totals))
        ]

    def reset(self) -> None:
        super().reset()
        self.window = Window(self._max_samples, torch.zeros_like(self.totals))

    def restore(self, totals: Tensor, window_totals: Tensor, window_samples: int) -> None:
        """The saved window comes back as one batch."""
        self.reset()
        self.totals = totals.to(self.totals)
        self.window_totals = self.window.add(window_totals.to(self.totals), min(window_samples, self._max_samples))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Follows `.to(device)`, and stays float64 under `.half()` and the like."""
        device = fn(self.totals.new_empty(0)).device
        if self.totals.is_meta and device.type != "meta":  # to_empty: there is nothing to move
            self.window = Window(self._max_samples, torch.zeros_like(self.totals, device=device))
            return super()._apply(lambda tensor: torch.zeros_like(tensor, device=device), *args, **kwargs)
        self.window.move(device)
        return super()._apply(lambda tensor: tensor.to(device), *args, **kwargs)


def _stack(rows: list[Tensor], samples: int) -> Tensor:
    """A float64 copy, made directly: torch would first promote an int64 row beside a float32 one to float32."""
    stacked = rows[0].new_empty(len(rows) * samples, dtype=torch.float64)
    return torch.cat(rows, out=stacked).view(len(rows), samples)
