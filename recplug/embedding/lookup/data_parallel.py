"""Trains data-parallel tables in backward, with the same FBGEMM optimizer as every other table."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.fused import FusedOptimizer

from recplug.embedding.lookup.optimizers import scale_learning_rate
from recplug.embedding.lookup.tbe import Tbe, fused_tbe
from recplug.embedding.tables import TableSpec
from recplug.utils import compat
from recplug.utils.log_filters import quiet_dense_tbe


class ReplicatedLookup(nn.Module):
    """Replaces the DistributedDataParallel around TorchRec's dense lookup, whose all-reduce would end too late."""

    def __init__(self, lookup: Any) -> None:
        super().__init__()
        self.module = lookup

    def named_parameters_by_table(self) -> Iterator[tuple[str, nn.Parameter]]:
        """TorchRec 1.8 looks inside any wrapper for these, and 1.9 only inside its own."""
        return self.module.named_parameters_by_table()

    def flush(self) -> None:
        """TorchRec calls this before it saves. A dense TBE has no cache to flush."""

    def purge(self) -> None:
        """TorchRec calls this before it loads."""


class _Stepper:
    """A fused TBE over tables of one width that lie side by side in a dense TBE, with a bag for each row.

    Its backward, given the tables' dense gradient, is one step of FBGEMM's optimizer on the dense TBE's own memory.
    """

    def __init__(self, dense: Any, start: int, rows: int, width: int, fused_params: Mapping[str, Any]) -> None:
        device = dense.weights.device
        params = {key: value for key, value in fused_params.items() if key != "output_dtype"}
        self.tbe = fused_tbe([(rows, width)], device, weights_precision=dense.weights_precision, **params)
        self._span = slice(start, start + rows * width)
        compat.tbe_storage(self.tbe, device).data = dense.weights.data[self._span]
        self._offsets = torch.arange(rows + 1, dtype=self.tbe.embedding_table_index_type, device=device)

    def step(self, gradient: torch.Tensor) -> None:
        with torch.enable_grad():
            rows = self.tbe(self._offsets[:-1], self._offsets)
        rows.backward(gradient[self._span].view_as(rows))


def _part(moment: torch.Tensor, rows: int, first: int, table: TableSpec) -> torch.Tensor:
    """A table's part of the optimizer state of a stepper with `rows` rows."""
    if len(moment) != rows:
        return moment
    part = moment[first : first + table.rows]
    return part[:, : table.width] if part.dim() == 2 else part


class ReplicaOptimizer(FusedOptimizer):
    """Steps the tables of one dense TBE as soon as their gradient is complete."""

    def __init__(self, tbe: Tbe, parameters: Sequence[nn.Parameter], prefix: str, group: dist.ProcessGroup) -> None:
        quiet_dense_tbe()
        self._group = group
        self._steppers: list[_Stepper] = []
        params, state = {}, {}
        start = 0
        tables = zip(tbe.tables, parameters, strict=True)
        for width, run in groupby(tables, key=lambda pair: pair[0].padded_width):
            neighbours = list(run)
            rows = sum(table.rows for table, _ in neighbours)
            stepper = _Stepper(tbe.module, start, rows, width, tbe.fused_params)
            self._steppers.append(stepper)
            start += rows * width
            (moments,) = stepper.tbe.get_optimizer_state() or [{}]
            first = 0
            for table, parameter in neighbours:
                params[f"{prefix}.{table.name}.weight"] = parameter
                # TorchRec's names for the state of a sharded table
                state[parameter] = {
                    f"{table.name}.{'momentum1' if index == 0 else key}": (_part(moment, rows, first, table))
                    for index, (key, moment) in enumerate(moments.items())
                }
                first += table.rows
                compat.mark_stepped_in_backward(parameter, self)
        super().__init__(params, state, [{"params": list(parameters), "lr": self._steppers[0].tbe.get_learning_rate()}])
        for stepper in self._steppers:
            scale_learning_rate(stepper.tbe, 1 / tbe.tables[0].gradient_scale)
        # Python cannot collect a cycle that runs through a tensor's hook.
        optimizer = weakref.proxy(self)
        tbe.module.weights.register_post_accumulate_grad_hook(lambda weights: optimizer.step_in_backward(weights))

    def step_in_backward(self, weights: torch.Tensor) -> None:
        assert weights.grad is not None
        gradient, weights.grad = weights.grad.float(), None  # so that a dense optimizer finds nothing to step
        dist.all_reduce(gradient, group=self._group)  # a sum, as the exchange has divided by the world size already
        for stepper in self._steppers:
            stepper.step(gradient)

    # As with TorchRec's fused optimizers, these two only pass on a scheduler's learning rate.
    def step(self, closure: Callable[[], float] | None = None) -> None:
        for stepper in self._steppers:
            stepper.tbe.set_learning_rate(self.param_groups[0]["lr"])

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()
