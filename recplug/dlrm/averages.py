"""The TWA tasks of a job."""

import torch
import torch.distributed as dist
from torchrec.metrics.rec_metric import RecComputeMode, RecTaskInfo

from recplug.dlrm.batches import Batch
from recplug.dlrm.config import Job
from recplug.metrics.twa import TWAMetric

_MODES = {"fused": RecComputeMode.FUSED_TASKS_COMPUTATION, "per_task": RecComputeMode.UNFUSED_TASKS_COMPUTATION}


class Averages:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._tasks = job.twa_tasks
        # A sample that lacks a column's value is left out, by a weight of 0.
        self._weighted = {name for name, task in self._tasks.items() if task.weight or task.tensor in job.data.twa}
        self._metric = None
        if self._tasks:
            tasks = [
                RecTaskInfo(name=name, tensor_name=task.tensor, weighted=name in self._weighted)
                for name, task in self._tasks.items()
            ]
            self._metric = TWAMetric(
                dist.get_world_size(),
                dist.get_rank(),
                1,
                tasks,
                _MODES[job.metrics.mode],
                job.metrics.window,
                compute_on_all_ranks=True,
            ).to(device)

    def update(self, logits: torch.Tensor, batch: Batch) -> None:
        if self._metric is None:
            return
        tensors = {
            **batch.twa,
            "label": batch.labels,
            "weight": batch.weights,
            "prediction": logits.sigmoid(),
            "loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none"),
        }
        weights = {}
        for name in self._weighted:
            task = self._tasks[name]
            weights[name] = tensors[task.weight] if task.weight else torch.ones_like(logits)
            for column in batch.twa.keys() & {task.tensor, task.weight}:
                weights[name] = weights[name].masked_fill(batch.twa[column].isnan(), 0)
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
