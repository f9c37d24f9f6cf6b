"""The state of the optimizer that the user steps, by parameter name, apart from its fused parts.

Those differ between ranks and plans, and are saved with their tables. The rest is the same on every rank, except for
state that is a DTensor, as under FSDP2, of which each rank writes and reads its own shard.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from recplug.checkpoint.local_shards import LocalShards
from recplug.errors import ConfigError
from recplug.utils import compat

_RATES = "lr", "initial_lr"
_KERNEL_CHOICES = "foreach", "fused", "capturable"  # they suit a device, so a load keeps the new optimizer's


class _OptimizerPart(NamedTuple):
    """A dense optimizer with its wrappers, or the wrappers of a combined or fused one, which have no groups."""

    kind: str
    layers: list[Optimizer]  # the outermost first. They share one `state`
    groups: Sequence[dict[str, Any]]
    names: dict[torch.Tensor, str]  # of the parameters whose state is this part's

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        return {self.names[each]: state for each, state in self.layers[0].state.items() if each in self.names}

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: parameter for parameter, name in self.names.items()}

    @property
    def warmups(self) -> list[WarmupOptimizer]:
        return [layer for layer in self.layers if isinstance(layer, WarmupOptimizer)]


class DenseState:
    def __init__(self, model: nn.Module, optimizer: Optimizer, sharded: Container[str]) -> None:
        """`sharded` has the names of the tables that differ between ranks."""
        self._parts = list(_parts(optimizer, {parameter: name for name, parameter in model.named_parameters()}))
        self._incoming: dict[str, torch.Tensor] = {}
        for part in self._parts:
            if any(each not in part.names for group in part.groups for each in group["params"]):
                raise ConfigError("the optimizer has a parameter that is not the model's; build it after sharding")
            stepped = (each for group in part.groups for each in group["params"] if not compat.is_fused(each))
            if name := next((part.names[each] for each in stepped if part.names[each] in sharded), None):
                raise ConfigError(
                    f"the dense optimizer steps the sharded table {name}, whose state a checkpoint cannot hold; "
                    "give the table the fused kernel, or leave the optimizer out"
                )
            if part.groups and any(each not in part.names for each in part.layers[0].state):
                raise ConfigError(f"{part.kind} has state that is no parameter's, which a checkpoint cannot hold")
            parameters = part.parameters
            for name, key, value in _dtensors(part):
                if value.shape != parameters[name].shape:
                    raise ConfigError(
                        f"{part.kind}'s {key} of {name} is a DTensor of another shape than its parameter, which a "
                        "checkpoint cannot shard anew; leave the optimizer out"
                    )

    def outline(self) -> list[Any]:
        """What has to be the same for saved state to fit."""
        return [
            [part.kind, [sorted(part.names[each] for each in group["params"]) for group in part.groups]]
            for part in self._parts
        ]

    def fits(self, saved_outline: list[Any]) -> bool:
        """A warm-up around a combined optimizer, which is a part with no groups, may be on one side only."""
        return [part for part in saved_outline if part[1]] == [part for part in self.outline() if part[1]]

    def parameters(self) -> list[dict[str, torch.Tensor]]:
        """For each part of the outline, its parameters by name, including those that its wrappers own."""
        return [part.parameters for part in self._parts]

    def tensors(self) -> dict[str, LocalShards]:
        """The DTensor state, which `save` leaves out because each rank writes its own shard."""
        return _shards(
            {
                _entry(index, name, key): value
                for index, part in enumerate(self._parts)
                for name, key, value in _dtensors(part)
            }
        )

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                "state": {
                    name: {key: each for key, each in state.items() if not isinstance(each, DTensor)}
                    for name, state in part.state.items()
                },
                "sharded": [(name, key, value.dtype) for name, key, value in _dtensors(part)],
                "groups": [{key: each for key, each in group.items() if key != "params"} for group in part.groups],
                "base_rates": [compat.base_rate(warmup) for warmup in part.warmups],
            }
            for part in self._parts
        ]

    def make_room(self, saved: list[Mapping[str, Any]]) -> dict[str, LocalShards]:
        """New tensors, laid out like their parameters, for the state that was saved in shards. `load` takes them."""
        for index, part, content in self._paired(saved):
            parameters = part.parameters
            for name, key, dtype in content.get("sharded", ()):
                self._incoming[_entry(index, name, key)] = torch.empty_like(parameters[name], dtype=dtype)
        return _shards(self._incoming)

    def warmup_misfit(self, saved: list[Mapping[str, Any]]) -> str | None:
        """A warm-up on one side only would stop at its saved rate, or start again and replace the saved rates."""
        pairs = [(_warmups_in(content), len(part.warmups)) for _, part, content in self._paired(saved)]
        if len(saved) > len(self._parts) or any(before > now for before, now in pairs):
            problem = "its optimizer has a WarmupOptimizer where this one has none"
        elif any(now and not before for before, now in pairs):
            problem = "this optimizer has a WarmupOptimizer where the saved one has none"
        else:
            return None
        return f"{problem}; build the same nesting, or pass keep_learning_rates=True to go on with this one's rates"

    def load(self, saved: list[Mapping[str, Any]], keep_rates: bool = False) -> None:
        """With `keep_rates`, a warm-up goes on from its saved step, towards this optimizer's base rate."""
        kept = _KERNEL_CHOICES + (_RATES if keep_rates else ())
        for index, part, content in self._paired(saved):
            for group, settings in zip(part.groups, content["groups"], strict=True):
                group.update({key: each for key, each in settings.items() if key not in kept})
            groups, state = {each: group for group in part.groups for each in group["params"]}, part.layers[0].state
            for parameter, name in part.names.items():
                state.pop(parameter, None)
                if name in content["state"]:
                    state[parameter] = _placed(content["state"][name], parameter, groups.get(parameter, {}))
            parameters = part.parameters
            for name, key, _ in content.get("sharded", ()):
                state[parameters[name]][key] = self._incoming.pop(_entry(index, name, key))
            _resume_schedule(part, content, keep_rates)

    def _paired(self, saved: list[Mapping[str, Any]]) -> Iterator[tuple[int, _OptimizerPart, Mapping[str, Any]]]:
        """Each part with its saved content, which may be empty, and the index that this had."""
        with_groups = ((index, content) for index, content in enumerate(saved) if content["groups"])
        without = ((index, content) for index, content in enumerate(saved) if not content["groups"])
        for part in self._parts:
            index, content = next(with_groups if part.groups else without, (-1, {"state": {}, "groups": []}))
            yield index, part, content


def _warmups_in(saved: Mapping[str, Any]) -> int:
    """Version 1 has no base rates, and shows a warm-up by its state."""
    return len(saved.get("base_rates", ())) or sum("warmup" in state for state in saved["state"].values())


def _resume_schedule(part: _OptimizerPart, saved: Mapping[str, Any], keep_rates: bool) -> None:
    for warmup, rate in zip(part.warmups, () if keep_rates else saved.get("base_rates", ()), strict=False):
        compat.set_base_rate(warmup, rate)
    for warmup in part.warmups:
        compat.find_warmup_stage(warmup)
    if isinstance(part.layers[0], KeyedOptimizer):
        part.layers[0].post_load_state_dict()  # a warm-up sets the rates of all that it wraps


def _parts(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> Iterator[_OptimizerPart]:
    """Inner ones first, so that an outer warm-up has the last word on the rates, as in a step."""
    layers = [optimizer]
    while isinstance(layers[-1], KeyedOptimizerWrapper | OptimizerWrapper):
        layers.append(compat.wrapped_optimizer(layers[-1]))
    # A wrapper may keep state under a parameter of its own, as TorchRec's warm-up does.
    core, keyed = layers[-1], optimizer.params if isinstance(optimizer, KeyedOptimizer) else {}
    stepped = {each for group in optimizer.param_groups for each in group["params"]}
    if not isinstance(core, CombinedOptimizer | FusedOptimizer):
        own = {each: name for name, each in keyed.items()} | {each: names[each] for each in stepped if each in names}
        yield _OptimizerPart(type(core).__name__, layers, list(optimizer.param_groups), own)
        return
    if isinstance(core, CombinedOptimizer):
        stepped |= set(core.params.values())
        for _, inner in core.optimizers:
            yield from _parts(inner, names)
    if own := {each: name for name, each in keyed.items() if each not in stepped}:
        stateful = next((layer for layer in layers if isinstance(layer, WarmupOptimizer)), optimizer)
        yield _OptimizerPart(type(stateful).__name__, layers, [], own)


def _dtensors(part: _OptimizerPart) -> Iterator[tuple[str, str, DTensor]]:
    for name, state in part.state.items():
        yield from ((name, key, each) for key, each in state.items() if isinstance(each, DTensor))


def _entry(part: int, name: str, key: str) -> str:
    return f"dense/{part}/{name}/{key}"


def _shards(tensors: Mapping[str, torch.Tensor]) -> dict[str, LocalShards]:
    return {entry: LocalShards.of(entry, tensor) for entry, tensor in tensors.items()}


def _placed(value: Any, parameter: torch.Tensor, group: Mapping[str, Any], key: str = "") -> Any:
    """Whole saved state, on its parameter's device and in its shards. torch's plain kernels count steps on the host."""
    if isinstance(value, dict):
        return {name: _placed(each, parameter, group, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_placed(each, parameter, group) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value.cpu()
    if not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value.to(parameter.device)
    placed = torch.empty_like(parameter, dtype=value.dtype)
    for offsets, shard in LocalShards.of(key, placed).local.items():
        shard.copy_(value[tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))])
    return placed


def to_own_device(storage: Any, location: str) -> Any:
    """For `torch.load`: what was on rank 0's GPU goes to this rank's."""
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
