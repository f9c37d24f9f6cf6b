"""Loss scaling: a GradScaler that sees the tables' gradients as it sees those of the dense layers.

Tables step in backward, before the script shows its scaler to anything, and Lightning and Accelerate never show theirs.
So once a collection is sharded, `GradScaler.scale` marks the loss that it returns. Each backward that reaches a
collection then knows which scaler, if any, it has come through. One that has come through none may still start from
scaled gradients, so it is also noted which scalers await their `update`.
"""

import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from torchrec.distributed import DistributedModelParallel

from recplug.embedding.lookup.fused_optimizer import CollectionOptimizer, instances_of, subclasses_of
from recplug.embedding.sharded_tables import ShardedTables
from recplug.embedding.whole_model import dense_gradients, trained_collections
from recplug.errors import ConfigError
from recplug.utils import compat

# The scalers of the running backward. Autograd alone holds the keys, so they also go if that backward fails.
_running: weakref.WeakKeyDictionary[Callable[[], None], GradScaler] = weakref.WeakKeyDictionary()
# The scalers that have scaled something since their last `update`, and when they last did.
_in_use: weakref.WeakKeyDictionary[GradScaler, float] = weakref.WeakKeyDictionary()


def attach_scaler(model: nn.Module, scaler: GradScaler) -> None:
    """Names the GradScaler of the model's tables. That is needed only where a backward is refused as unclear.

    With or without this call, the tables' gradients are unscaled, and no table steps before a scaled backward has
    ended. An overflow in any gradient, on any rank, makes every rank skip the tables and all optimizers that the scaler
    steps, and lower its scale. The scaler's `step` and `unscale_` become collectives.

    Args:
        model: A model that recplug has sharded.
        scaler: A `torch.amp.GradScaler`, by whose scale every backward then has to be scaled. One that is not enabled
            says that a backward which goes through no scaler is not scaled.

    Returns:
        None.

    Raises:
        ConfigError: If a part of the model that recplug does not shard steps in backward.

    Example:
        scaler = torch.amp.GradScaler(model.device.type)
        recplug.attach_scaler(model, scaler)
    """
    if not isinstance(scaler, GradScaler):
        raise ConfigError(f"attach_scaler takes a torch.amp.GradScaler, not a {type(scaler).__name__}")
    collections = trained_collections(model, "attach_scaler")
    if scaler.is_enabled():
        _cover(model, collections, scaler)
    for collection in collections:
        collection.fused_optimizer.attached_scaler = scaler


def mark_scaled_losses() -> None:
    """Wraps the `scale` and `update` of every kind of GradScaler, once. Their results stay the same."""
    for kind in {ShardedGradScaler, *subclasses_of(GradScaler)}:
        for name, after in (("scale", _marked), ("update", _updated)):
            if name in vars(kind) and not hasattr(method := getattr(kind, name), "recplug_follows"):
                setattr(kind, name, _followed(method, after))


def _followed(method: Callable[..., Any], after: Callable[[GradScaler, Any], Any]) -> Any:
    @functools.wraps(method)
    def wrapper(self: GradScaler, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return after(self, result) if self.is_enabled() else result

    vars(wrapper)["recplug_follows"] = True
    return wrapper


@torch.compiler.disable
def _updated(scaler: GradScaler, result: Any) -> Any:
    _in_use.pop(scaler, None)
    return result


@torch.compiler.disable
def _marked(scaler: GradScaler, scaled: Any) -> Any:
    if not isinstance(scaled, torch.Tensor):
        parts = (_marked(scaler, each) for each in scaled)
        return type(scaled)(parts) if isinstance(scaled, list | tuple) else parts

    def on_backward(_: torch.Tensor) -> None:
        _running[end := functools.partial(_running.clear)] = scaler
        compat.at_end_of_backward(end)

    _in_use[scaler] = time.monotonic()
    if scaled.requires_grad:
        scaled.register_hook(on_backward)
    return scaled


def follow_scaler(collection: ShardedTables) -> None:
    """Runs on every rank when a backward reaches the collection, and has its tables unscale by that one's scaler."""
    optimizer: CollectionOptimizer = collection.fused_optimizer
    if not (_running or _in_use or optimizer.scaling or optimizer.attached_scaler):
        return
    scalers, attached = set(_running.values()), optimizer.attached_scaler
    if not (attached or scalers) and any(when > optimizer.created for when in _in_use.values()):
        raise ConfigError(
            "a GradScaler awaits its `update`, and this backward does not go through its `scale`, so it is unclear "
            "whether the tables' gradients are scaled. If they are, call recplug.attach_scaler(model, scaler); if not, "
            "give it a GradScaler(enabled=False)"
        )
    attached = attached if attached and attached.is_enabled() else None
    if attached and attached not in scalers and attached not in _in_use:
        raise ConfigError(
            "a GradScaler is attached, but the loss did not go through its `scale`; scale the loss, or remove "
            "recplug.attach_scaler, since recplug finds the scaler by itself"
        )
    if not attached and len(scalers) > 1:
        raise ConfigError(
            "this backward goes through several GradScalers, so it is unclear which scales the tables' gradients; "
            "name it with recplug.attach_scaler(model, scaler)"
        )
    scaling = None
    if scaler := attached or next(iter(scalers), None):
        scaling = getattr(scaler, "recplug_scaling", None)
        if scaling is None or optimizer not in scaling.covered:
            models = (each for each in instances_of(DistributedModelParallel) if collection in each.modules())
            model = next(models, collection)
            scaling = _cover(model, trained_collections(model, "a GradScaler"), scaler)
        scaling.on_backward(optimizer)
    optimizer.scaling = scaling
    for part in optimizer.parts:
        part.unscale = scaling.unscale if scaling else None


def _cover(model: nn.Module, collections: Sequence[ShardedTables], scaler: GradScaler) -> "Scaling":
    for table in (table for each in collections for table in each.layout.tables):
        if table.fused_params.get("prefetch_pipeline"):
            raise ConfigError(
                f"table {table.name!r} has prefetch_pipeline, so it cannot skip a step for a GradScaler; turn that off"
            )
    group = collections[0].group
    scaling = getattr(scaler, "recplug_scaling", None) or Scaling(scaler, group, collections[0].device)
    if scaling.group is not group:
        raise ConfigError("this GradScaler already serves a model on another process group; give each model its own")
    vars(scaler)["recplug_scaling"] = scaling
    scaling.covered.update(each.fused_optimizer for each in collections)
    scaling.dense.update({id(each): each for each in model.parameters()})
    return scaling


class Scaling:
    """Decides for all ranks, at the end of each backward, whether it overflowed, and tells the scaler when it asks."""

    def __init__(self, scaler: GradScaler, group: dist.ProcessGroup, device: torch.device) -> None:
        self.scaler, self.group, self._device = scaler, group, device
        # A scaler may outlive its models, so it holds none.
        self.covered: weakref.WeakSet[CollectionOptimizer] = weakref.WeakSet()
        self.dense: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # see `_update`
        self._stepped: dict[int, torch.Tensor] = {}  # the parameters that the scaler was given since its `update`
        self._found = torch.zeros((), device=device)  # 1 if a table's gradient on this rank has overflowed
        self._backward: int | None = None  # one that has not been settled
        self._reached: dict[CollectionOptimizer, None] = {}  # by it, in an order that all ranks share
        self.overflowed = False  # on any rank, since the last `update` or `zero_grad`
        self.dense_unscaled = self.awaits_update = False
        self._scaler_update, scaler.update = scaler.update, self._update  # type: ignore[method-assign]
        self._scaler_unscale = compat.replace_unscaling(scaler, self._unscale_optimizer)

    def unscale(self, values: torch.Tensor) -> None:
        """Divides a table's gradient by the scale, in place, and notes whether it is finite."""
        scale = compat.loss_scale(self.scaler)
        assert scale is not None
        compat.unscale(values, self._found, scale.double().reciprocal().to(self._found))

    def on_backward(self, optimizer: CollectionOptimizer) -> None:
        self._reached[optimizer], self.awaits_update = None, True
        if self._backward != compat.current_backward():
            self._backward = compat.current_backward()
            compat.after_backward(self.settle)

    def settle(self) -> None:
        """Steps the tables that waited for backward to end, or drops every table's gradient. It is a collective."""
        if self._backward is None:
            return
        self._backward, reached, self._reached = None, self._reached, {}
        dense = dense_gradients(self.dense.values())
        gradients = [each.to_local() if isinstance(each, DTensor) else each for each in dense]
        largest = torch.nn.utils.get_total_norm([each for each in gradients if each.numel()], math.inf)
        self._agree(self._found + ~largest.isfinite().to(self._device))
        self._found.zero_()
        for part in (part for optimizer in reached for part in optimizer.parts):
            if not part.tbe.tables[0].manual:
                part.apply()

    def _agree(self, found: torch.Tensor) -> None:
        dist.all_reduce(found, group=self.group)
        self.overflowed |= bool(found)
        if self.overflowed:
            for part in (part for optimizer in self.covered for part in optimizer.parts):
                part.zero_grad()

    def on_zero_grad(self) -> None:
        """Dropping the gradients drops their overflow, unless the scaler has begun to step the optimizers."""
        self.overflowed &= self.dense_unscaled

    def _unscale_optimizer(
        self, optimizer: Any, inverse: torch.Tensor, found: torch.Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, torch.Tensor]:
        """Stands for the scaler's own pass over an optimizer's gradients, and returns the overflows of all ranks."""
        self.settle()
        given = [each for group in optimizer.param_groups for each in group["params"]]
        self._stepped |= {id(each): each for each in given}
        own = self._scaler_unscale(optimizer, inverse, found, allow_fp16)
        self._agree(sum((each.to(self._device) for each in own.values()), torch.zeros_like(self._found)))
        self.dense_unscaled = True
        return {found.device: torch.full_like(found, self.overflowed)}

    def _update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self._scaler_update(new_scale)
        self.overflowed = self.dense_unscaled = self.awaits_update = False
        # A parameter that is in no optimizer is never zeroed, so its first overflow would stay for good.
        self.dense, self._stepped = weakref.WeakValueDictionary(self._stepped), {}
