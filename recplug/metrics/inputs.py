"""Finds and checks each task's tensors in the arguments of `update`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torchrec.metrics.rec_metric import RecMetricException, RecTaskInfo

from recplug.errors import InputError, did_you_mean

ByTask = Mapping[str, Tensor] | Tensor | None


class MetricInputError(InputError, RecMetricException):
    """Also TorchRec's own kind, which code written for its metrics may catch."""


class TaskInput(NamedTuple):
    values: Tensor  # [samples]
    weights: Tensor | None  # [samples]; None: every sample counts once


def read_inputs(
    tasks: Sequence[RecTaskInfo], labels: ByTask, weights: ByTask, tensors: Mapping[str, Tensor], same_length: bool
) -> dict[str, TaskInput]:
    labels_of, weights_of = _by_task(labels, tasks, "labels"), _by_task(weights, tasks, "weights")
    inputs: dict[str, TaskInput] = {}
    samples = 0
    for task in tasks:
        if task.tensor_name not in tensors:
            hint = f"; {did_you_mean(task.tensor_name, tensors)}" if tensors else ""
            raise _error(task, f"is not in required_inputs{hint}")
        values = _flat(tensors[task.tensor_name], task, "is")
        if same_length and inputs and values.numel() != samples:
            problem = f"has {values.numel()} values, and that of task {tasks[0].name!r} {samples}"
            raise _error(task, f"{problem}; fused tasks need the same number")
        samples = values.numel()
        task_labels = labels_of.get(task.name)
        if task_labels is not None and task_labels.numel() != samples and task_labels.shape[:1] != (samples,):
            raise _error(task, f"has {samples} values, for labels of shape {list(task_labels.shape)}")
        task_weights = None
        if task.weighted and weights is not None and (samples or task.name in weights_of):
            if task.name not in weights_of:
                raise _error(task, "has no weights; pass them, or set weighted=False")
            task_weights = _flat(weights_of[task.name], task, "has weights that are")
            if task_weights.numel() != samples:
                raise _error(task, f"has {samples} values, for {task_weights.numel()} weights")
        inputs[task.name] = TaskInput(values, task_weights)
    return inputs


def _error(task: RecTaskInfo, problem: str) -> MetricInputError:
    return MetricInputError(f"TWA task {task.name!r}: tensor {task.tensor_name!r} {problem}")


def _flat(tensor: Tensor, task: RecTaskInfo, verb: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise _error(task, f"{verb} not a tensor of real numbers")
    if tensor.itemsize == 1:  # torch stacks float8 with nothing else
        tensor = tensor.float()
    if tensor.dim() == 1:
        return tensor
    # TorchRec's metric module squeezes a batch of one to a scalar.
    if sum(size != 1 for size in tensor.shape) > 1:
        raise _error(task, f"{verb} of shape {list(tensor.shape)}, not [B] or [B, 1]")
    return tensor.reshape(-1)


def _by_task(given: ByTask, tasks: Sequence[RecTaskInfo], name: str) -> Mapping[str, Tensor]:
    if not isinstance(given, Tensor):
        return given or {}
    if given.numel() % len(tasks) or (given.dim() > 1 and len(tasks) > 1 and len(given) != len(tasks)):
        raise MetricInputError(
            f"TWA: {name} of shape {list(given.shape)} are not one row for each of {len(tasks)} tasks"
        )
    rows = given.reshape(len(tasks), given.numel() // len(tasks))
    return {task.name: row for task, row in zip(tasks, rows, strict=True)}
