"""One update of 32 TWA tasks, beside TorchRec's TensorWeightedAvgMetric."""

from functools import partial

import torch
from torchrec.metrics.rec_metric import RecComputeMode, RecMetric, RecTaskInfo
from torchrec.metrics.tensor_weighted_avg import TensorWeightedAvgMetric

from recplug.bench.timing import Result, take_turns
from recplug.bench.workload import Workload
from recplug.metrics.twa import TWAMetric

_TASKS = 32
_SAMPLES = 4096
_MODES = {"fused": RecComputeMode.FUSED_TASKS_COMPUTATION, "per task": RecComputeMode.UNFUSED_TASKS_COMPUTATION}


def bench_twa(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    tasks = [RecTaskInfo(name=f"task{index}", tensor_name=f"task{index}") for index in range(_TASKS)]
    predictions, labels, weights, tensors = (
        {task.name: torch.rand(_SAMPLES, device=device) for task in tasks} for _ in range(4)
    )

    def update(metric: RecMetric, _: int) -> None:
        metric.update(predictions=predictions, labels=labels, weights=weights, required_inputs=dict(tensors))

    steps = {
        f"{maker} {name}": partial(update, kind(1, 0, _SAMPLES, tasks, mode, 10 * _SAMPLES).to(device))
        for maker, kind in (("stock", TensorWeightedAvgMetric), ("recplug", TWAMetric))
        for name, mode in _MODES.items()
    }
    timings = take_turns(steps, 10 * rounds, device)
    return [Result("twa", name, timing, name.startswith("stock")) for name, timing in timings.items()]
