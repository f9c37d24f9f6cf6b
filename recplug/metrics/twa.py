"""The tensor weighted average as a TorchRec RecMetric."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.metrics.metrics_config import RecMetricEnumBase
from torchrec.metrics.metrics_namespace import MetricNamespaceBase, compose_metric_key
from torchrec.metrics.rec_metric import RecComputeMode, RecMetric, RecMetricException, RecTaskInfo

from recplug.errors import ConfigError
from recplug.metrics.computation import ByTask, TWAComputation, read_inputs
from recplug.utils import compat, distributed, twa_state
from recplug.utils.profiling import phase


class Namespace(MetricNamespaceBase):
    TWA = "twa"


class RecplugMetric(RecMetricEnumBase):
    TWA = "twa"


# The key for TWAMetric in a MetricsConfig's `rec_metrics`, once recplug.register() has run.
TWA = RecplugMetric.TWA


class TWAMetric(RecMetric):
    """The tensor weighted average (TWA): for each task, the weighted mean of a per-sample tensor.

    It is a TorchRec `RecMetric`, built and updated like `TensorWeightedAvgMetric`. After `register`, `recplug.TWA` is
    its key in a `MetricsConfig`. `compute()` gives `twa-TASK|lifetime_twa` and `twa-TASK|window_twa`.

    Args:
        tasks: Each names its tensor by `tensor_name`.
        compute_mode: Fused, which stacks all tasks, or per task. Both give the same values.
        window_size: The samples in the window, over all ranks.
        process_group: The ranks whose samples count. By default those of the model that recplug has sharded last, if
            it has `world_size` ranks, and otherwise all.

    Raises:
        ConfigError: If there is no task, a task has no `tensor_name`, or two have one name.
        InputError: From `update`, if a tensor is missing or has the wrong length.

    Example:
        from torchrec.metrics.rec_metric import RecTaskInfo

        metric = recplug.TWAMetric(1, 0, batch_size=2, tasks=[RecTaskInfo(name="bid", tensor_name="bid")])
        metric.update(predictions=None, labels=None, weights=None, required_inputs={"bid": torch.tensor([1.0, 5.0])})
        assert metric.compute()["twa-bid|lifetime_twa"] == 3
    """

    _namespace = Namespace.TWA
    _computation_class = TWAComputation

    def __init__(
        self,
        world_size: int,
        my_rank: int,
        batch_size: int,
        tasks: Sequence[RecTaskInfo],
        compute_mode: RecComputeMode = RecComputeMode.UNFUSED_TASKS_COMPUTATION,
        window_size: int = 100,
        fused_update_limit: int = 0,
        compute_on_all_ranks: bool = False,
        should_validate_update: bool = False,
        process_group: dist.ProcessGroup | None = None,
        **kwargs: Any,
    ) -> None:
        """Updates are checked and applied at once, whatever `fused_update_limit` and `should_validate_update` say."""
        _check_tasks(tasks)
        if process_group is None and world_size == distributed.world_size(distributed.model_group()):
            process_group = distributed.model_group()
        options = {"compute_on_all_ranks": compute_on_all_ranks, "process_group": process_group, **kwargs}
        super().__init__(world_size, my_rank, batch_size, list(tasks), compute_mode, window_size, **options)
        self._reports = compute_on_all_ranks or my_rank == 0

    @property
    def _synced(self) -> bool:
        return compat.is_aggregated(self._metrics_computations[0])

    def _get_task_kwargs(self, task_config: RecTaskInfo | list[RecTaskInfo]) -> dict[str, Any]:
        return {"tasks": task_config if isinstance(task_config, list) else [task_config], "ranks": self._world_size}

    def _get_task_required_inputs(self, task_config: RecTaskInfo | list[RecTaskInfo]) -> set[str]:
        return {task.tensor_name for task in self._get_task_kwargs(task_config)["tasks"]}

    def update(
        self,
        *,
        predictions: ByTask,
        labels: ByTask,
        weights: ByTask,
        required_inputs: Mapping[str, Tensor] | None = None,
        **_: Any,
    ) -> None:
        if self._synced:
            raise RecMetricException("TWA is synced, and would lose this update; call unsync() first")
        with phase("twa"), torch.inference_mode(False), torch.no_grad():
            fused = len(self._metrics_computations) == 1
            inputs = read_inputs(self._tasks, labels, weights, required_inputs or {}, same_length=fused)
            for computation in self._metrics_computations:
                computation.update(inputs)

    def compute(self) -> dict[str, Tensor]:
        """The values over all ranks. Every rank has to call it, and it takes one collective for all tasks."""
        totals = self._totals()
        if dist.is_initialized() and not self._synced:
            dist.all_reduce(totals, group=self._metrics_computations[0].process_group)
        return self._report(totals, "") if self._reports else {}

    def local_compute(self) -> dict[str, Tensor]:
        return self._report(self._totals(), "local_")

    def _totals(self) -> Tensor:
        return torch.cat([torch.stack([each.totals, each.window_totals]) for each in self._metrics_computations], dim=2)

    def _report(self, totals: Tensor, scope: str) -> dict[str, Tensor]:
        names = [name for computation in self._metrics_computations for name in computation.names]
        place = {name: index for index, name in enumerate(names)}
        reports = self._metrics_computations[0].reports(*totals)
        return {
            compose_metric_key(
                self._namespace, task.name, report.name, f"{scope}{report.metric_prefix.value}", report.description
            ): report.value[place[task.name]]
            for task in self._tasks
            for report in reports
        }

    def _saved(self) -> dict[str, Tensor]:
        rank, count = self._metrics_computations[0].rank_and_count
        covered = twa_state.ALL_RANKS if self._synced or count == 1 else rank
        entries = {"version": torch.tensor(twa_state.VERSION)}
        for each in self._metrics_computations:
            facts = each.window_samples.expand(1, len(each.names)), torch.full_like(each.totals[:1], covered)
            columns = torch.cat([each.totals, each.window_totals, *facts]).T.contiguous()
            entries |= {twa_state.key(name): column.clone() for name, column in zip(each.names, columns, strict=True)}
        return entries

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint looks each key of a state dict up as an attribute."""
        if (name == "version" or name.startswith(twa_state.TASK_PREFIX)) and name in (saved := self._saved()):
            return saved[name]
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: entry for key, entry in self._saved().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {key.removeprefix(prefix): entry for key, entry in state_dict.items() if key.startswith(prefix)}
        if problem := twa_state.problem_in(saved):
            error_msgs.append(f"the saved TWA state {problem}")
            return
        expected = self._saved()
        missing_keys += [prefix + key for key in expected if key not in saved]
        unexpected_keys += [prefix + key for key in saved if key not in expected]
        if "version" not in saved:
            return
        shares = twa_state.own_share(saved, *self._metrics_computations[0].rank_and_count)
        for each in self._metrics_computations:
            keys = [twa_state.key(name) for name in each.names]
            if not shares.keys().isdisjoint(keys):  # a task that the state lacks keeps its sums
                fields = torch.stack([shares.get(key, expected[key]).cpu() for key in keys], dim=1)
                each.restore(fields[:2], fields[2:4], math.ceil(fields[4].max()))


def _check_tasks(tasks: Sequence[RecTaskInfo]) -> None:
    if not tasks:
        raise ConfigError("TWA needs at least one task")
    for task in tasks:
        if not task.tensor_name:
            raise ConfigError(f"TWA task {task.name!r} has no tensor_name")
    name, count = Counter(task.name for task in tasks).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{count} TWA tasks are named {name!r}; give each its own name")
