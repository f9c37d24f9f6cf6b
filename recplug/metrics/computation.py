"""The sums behind the TWA of one task, or of several stacked, and the checks of the tensors that go into them."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.metrics.metrics_namespace import MetricNameBase, MetricPrefix
from torchrec.metrics.rec_metric import MetricComputationReport, RecMetricComputation, RecMetricException, RecTaskInfo

from recplug.errors import InputError, did_you_mean
from recplug.utils import distributed

ByTask = Mapping[str, Tensor] | Tensor | None
_STATES = "totals", "window_totals", "window_samples"


class MetricInputError(InputError, RecMetricException):
    """Also TorchRec's own kind, which code written for its metrics may catch."""


class TaskInput(NamedTuple):
    values: Tensor  # [samples]
    weights: Tensor | None  # [samples]; None: every sample counts once


class Name(MetricNameBase):
    TWA = "twa"


class TWAComputation(RecMetricComputation):
    """`totals` and `window_totals` are float64, with a column for each task: its weighted sum over its total weight."""

    totals: Tensor
    window_totals: Tensor
    window_samples: Tensor
    _shares_states = False

    def __init__(
        self,
        *,
        tasks: Sequence[RecTaskInfo],
        ranks: int,
        window_size: int,
        description: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(window_size=window_size, **options | {"should_validate_update": False})
        # Weighted tasks come first, so that each kind is one slice of the stack.
        self.names = [task.name for task in sorted(tasks, key=lambda task: not task.weighted)]
        self.description = description
        self._ranks, self._max_samples = ranks, window_size
        for name, shape in zip(_STATES, [(2, len(tasks)), (2, len(tasks)), (1,)], strict=True):
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.window = Window(window_size, self.totals.clone())
        self._given_samples = window_size  # where pre-compute states lack their count, the window is taken as full
        self._shares_states = True

    @property
    def rank_and_count(self) -> tuple[int, int]:
        """Among the ranks that `compute` adds up."""
        if not dist.is_initialized():
            return self._my_rank, self._ranks
        return distributed.own_rank(self.process_group), distributed.world_size(self.process_group)

    def __setattr__(self, name: str, value: Any) -> None:
        """`load_pre_compute_states` assigns the sums over all ranks on each of them, and each keeps only its share.

        The assignments of `sync` and `unsync`, and those to TorchRec's copy for CPU offloading, stay as they are.
        """
        if name not in _STATES or not self._shares_states or self._cache is not None or not self._to_sync:
            return super().__setattr__(name, value)
        if value.shape != getattr(self, name).shape:
            raise RecMetricException("TWA was given pre-compute states of the other mode; move them by state_dict()")
        rank, count = self.rank_and_count
        if name == "totals":
            self.__dict__["totals"] = (torch.zeros_like(value) if rank else value).to(self.totals)
        elif name == "window_totals":
            self._restart_window(value / count, self._given_samples)
        else:
            self._given_samples = -(-int(value) // count)
            self._restart_window(self.window_totals, self._given_samples)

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
        self.__dict__["totals"] = self.totals + totals
        self._add_to_window(totals, samples)

    def _add_to_window(self, totals: Tensor, samples: int) -> None:
        before = self.window.samples
        self.__dict__["window_totals"] = self.window.add(totals, samples)
        if self.window.samples != before or not samples:
            self.__dict__["window_samples"] = totals.new_full((1,), self.window.samples)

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
        with self._assigning_own_states():
            super().reset()
        self.window = Window(self._max_samples, torch.zeros_like(self.totals))

    def restore(self, totals: Tensor, window_totals: Tensor, window_samples: int) -> None:
        """Takes this rank's share of a saved state."""
        self.reset()
        self.__dict__["totals"] = totals.to(self.totals)
        self._restart_window(window_totals, window_samples)

    def _restart_window(self, totals: Tensor, samples: int) -> None:
        """A saved window comes back as one batch."""
        self.window = Window(self._max_samples, torch.zeros_like(self.totals))
        self._add_to_window(totals.to(self.totals), min(samples, self._max_samples))

    @contextmanager
    def _assigning_own_states(self) -> Iterator[None]:
        self._shares_states = False
        try:
            yield
        finally:
            self._shares_states = True

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        """Follows `.to(device)`, and stays float64 under `.half()` and the like."""
        device = fn(self.totals.new_empty(0)).device
        with self._assigning_own_states():
            if self.totals.is_meta and device.type != "meta":  # to_empty: there is nothing to move
                self.window = Window(self._max_samples, torch.zeros_like(self.totals, device=device))
                return super()._apply(lambda tensor: torch.zeros_like(tensor, device=device), *args, **kwargs)
            self.window.move(device)
            return super()._apply(lambda tensor: tensor.to(device), *args, **kwargs)


def _stack(rows: list[Tensor], samples: int) -> Tensor:
    """A float64 copy, made directly: torch would first promote an int64 row beside a float32 one to float32."""
    stacked = rows[0].new_empty(len(rows) * samples, dtype=torch.float64)
    return torch.cat(rows, out=stacked).view(len(rows), samples)


class Window:
    """A sum over the latest batches that never subtracts, so a NaN or a huge value leaves no trace once it has passed.

    It is a queue of two stacks. New batches are added up as they come, and old ones hold the sums of their suffixes.
    """

    def __init__(self, max_samples: int, zero: torch.Tensor) -> None:
        self.samples = 0
        self._max_samples = max_samples
        self._sizes: deque[int] = deque()
        self._zero = zero
        self._old = zero.new_empty(0, *zero.shape)  # row i: the sum of the i + 1 youngest old batches
        self._old_count = 0
        self._new = zero.new_empty(4, *zero.shape)
        self._new_sum = zero

    def add(self, totals: torch.Tensor, samples: int) -> torch.Tensor:
        """Takes a batch, drops whole batches until the rest fit, and returns the sum of those."""
        count = len(self._sizes) - self._old_count
        if self._new.is_inference():  # made under inference mode, and read-only outside it
            self._new = self._new.clone()
        if count == len(self._new):
            self._new = torch.cat([self._new, torch.empty_like(self._new)])
        self._new[count] = totals
        self._new_sum = self._new_sum + totals
        self._sizes.append(samples)
        self.samples += samples
        while self.samples > self._max_samples:
            if self._old_count == 0:
                self._old_count = len(self._sizes)
                self._old = self._new[: self._old_count].flip(0).cumsum(0)
                self._new_sum = self._zero
            self._old_count -= 1
            self.samples -= self._sizes.popleft()
        return self._new_sum + (self._old[self._old_count - 1] if self._old_count else self._zero)

    def move(self, device: torch.device) -> None:
        self._zero, self._old, self._new, self._new_sum = (
            tensor.to(device) for tensor in (self._zero, self._old, self._new, self._new_sum)
        )


def read_inputs(
    tasks: Sequence[RecTaskInfo], labels: ByTask, weights: ByTask, tensors: Mapping[str, Tensor], same_length: bool
) -> dict[str, TaskInput]:
    """Finds and checks each task's tensors in the arguments of `update`."""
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
