"""The TWA tasks of a job's `metrics:` block."""

import torch
import torch.distributed as dist
from torchrec.metrics.rec_metric import RecComputeMode, RecTaskInfo

from recplug.jobs.config import Metrics
from recplug.metrics.twa import TWAMetric

_MODES = {"fused": RecComputeMode.FUSED_TASKS_COMPUTATION, "per_task": RecComputeMode.UNFUSED_TASKS_COMPUTATION}


class Averages:
    def __init__(self, config: Metrics, device: torch.device) -> None:
        self._tasks = config.twa
        self._metric = None
        if config.twa:
            tasks = [
                RecTaskInfo(name=name, tensor_name=task.tensor, weighted=task.weight is not None)
                for name, task in config.twa.items()
            ]
            self._metric = TWAMetric(
                dist.get_world_size(),
                dist.get_rank(),
                1,
                tasks,
                _MODES[config.mode],
                config.window,
                compute_on_all_ranks=True,
            ).to(device)

    def update(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        if self._metric is None:
            return
        tensors = {
            "label": labels,
            "prediction": logits.sigmoid(),
            "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none"),
        }
        weights = {name: tensors[task.weight] for name, task in self._tasks.items() if task.weight}
        self._metric.update(predictions=None, labels=None, weights=weights, required_inputs=tensors)

    def compute(self, span: str) -> dict[str, float]:
        """A collective. `span` is "lifetime" or "window"."""
        values = {} if self._metric is None else self._metric.compute()
        return {f"twa/{name}": values[f"twa-{name}|{span}_twa"].item() for name in self._tasks}

    def state(self) -> dict[str, torch.Tensor]:
        """A collective. The state is over all ranks, so it loads at any world size."""
        if self._metric is None:
            return {}
        self._metric.sync()
        state = dict(self._metric.state_dict())
        self._metric.unsync()
        return state

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        if self._metric is not None:
            self._metric.load_state_dict(state)
