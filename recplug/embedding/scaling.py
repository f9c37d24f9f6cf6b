"""Loss scaling: a GradScaler that sees the tables' gradients as it sees those of the dense layers."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from recplug.embedding.base import ShardedCollection
from recplug.embedding.whole_model import dense_gradients, trained_collections
from recplug.errors import ConfigError
from recplug.utils import compat


def attach_scaler(model: nn.Module, scaler: torch.amp.GradScaler) -> None:
    """Makes a GradScaler cover the tables, under either `optimizer.step`. Every rank has to call it, once.

    The tables' gradients are unscaled, and no table steps before backward has ended. An overflow in any gradient, on
    any rank, makes every rank skip the tables and all optimizers that the scaler steps, and lower its scale. The loop
    stays as it is without recplug, but the scaler's `step` and `unscale_` become collectives.

    Args:
        model: A model that recplug has sharded.
        scaler: A `torch.amp.GradScaler`. One that is not enabled changes nothing.

    Returns:
        None.

    Raises:
        ConfigError: If a part of the model that recplug does not shard steps in backward, or the scaler already serves
            a model.

    Example:
        scaler = torch.amp.GradScaler(model.device.type)
        recplug.attach_scaler(model, scaler)
    """
    if not isinstance(scaler, torch.amp.GradScaler):
        raise ConfigError(f"attach_scaler takes a torch.amp.GradScaler, not a {type(scaler).__name__}")
    collections = trained_collections(model, "attach_scaler")
    if not scaler.is_enabled():
        for collection in collections:
            collection.attach_scaling(None)
        return
    if all(getattr(each.fused_optimizer.scaling, "scaler", None) is scaler for each in collections):
        return
    if "update" in vars(scaler):
        raise ConfigError("this scaler already serves another model; attach it to one module that holds both")
    for table in (table for each in collections for table in each.layout.tables):
        if table.fused_params.get("prefetch_pipeline"):
            raise ConfigError(f"table {table.name!r} has prefetch_pipeline, so it cannot skip a step; turn that off")
    scaling = Scaling(model, collections, scaler)
    for collection in collections:
        collection.attach_scaling(scaling)


class Scaling:
    """Decides for all ranks, at the end of each backward, whether it overflowed, and tells the scaler when it asks."""

    def __init__(
        self, model: nn.Module, collections: Sequence[ShardedCollection], scaler: torch.amp.GradScaler
    ) -> None:
        self.scaler, self._model = scaler, model
        self._optimizers = [optimizer for each in collections for optimizer in each.optimizers]
        self._group, self._device = collections[0].group, collections[0].device
        self._found = torch.zeros((), device=self._device)  # 1 if a table's gradient on this rank has overflowed
        self._backward: int | None = None  # one that has not been settled
        self.overflowed = False  # on any rank, since the last `update` or `zero_grad`
        self.dense_unscaled = False
        self._stepped: dict[int, torch.Tensor] | None = None  # the parameters that the scaler has been given so far
        self._scaler_update, scaler.update = scaler.update, self._update  # type: ignore[method-assign]
        self._scaler_unscale = compat.replace_unscaling(scaler, self._unscale_optimizer)

    def unscale(self, values: torch.Tensor) -> None:
        """Divides a table's gradient by the scale, in place, and notes whether it is finite."""
        if (scale := compat.loss_scale(self.scaler)) is None:
            raise ConfigError("a GradScaler is attached, but the loss did not go through its `scale`")
        compat.unscale(values, self._found, scale.double().reciprocal().to(self._found))

    def on_backward(self) -> None:
        if self._backward != compat.current_backward():
            self._backward = compat.current_backward()
            compat.after_backward(self.settle)

    def settle(self) -> None:
        """Steps the tables that waited for backward to end, or drops every table's gradient. It is a collective."""
        if self._backward is None:
            return
        self._backward = None
        # A parameter that is in no optimizer is never zeroed, so its first overflow would stay for good.
        dense = dense_gradients(self._model.parameters() if self._stepped is None else self._stepped.values())
        gradients = [each.to_local() if isinstance(each, DTensor) else each for each in dense]
        largest = torch.nn.utils.get_total_norm([each for each in gradients if each.numel()], math.inf)
        self._agree(self._found + ~largest.isfinite().to(self._device))
        self._found.zero_()
        for optimizer in self._optimizers:
            if not optimizer.tbe.tables[0].manual:
                optimizer.apply()

    def _agree(self, found: torch.Tensor) -> None:
        dist.all_reduce(found, group=self._group)
        self.overflowed |= bool(found)
        if self.overflowed:
            for optimizer in self._optimizers:
                optimizer.zero_grad()

    def on_zero_grad(self) -> None:
        """Dropping the gradients drops their overflow, unless the scaler has begun to step the optimizers."""
        self.overflowed &= self.dense_unscaled

    def _unscale_optimizer(
        self, optimizer: Any, inverse: torch.Tensor, found: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        """Stands for the scaler's own pass over an optimizer's gradients, and returns the overflows of all ranks."""
        self.settle()
        given = [each for group in optimizer.param_groups for each in group["params"]]
        given = [each for each in given if not isinstance(each, compat.ShardedTensor)]  # which warn of being read
        self._stepped = (self._stepped or {}) | {id(each): each for each in given}
        own = self._scaler_unscale(SimpleNamespace(param_groups=[{"params": given}]), inverse, found, allow_fp16)
        self._agree(sum((each.to(self._device) for each in own.values()), torch.zeros_like(self._found)))
        self.dense_unscaled = True
        return {found.device: torch.full_like(found, self.overflowed)}

    def _update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self._scaler_update(new_scale)
        self.overflowed = self.dense_unscaled = False
