"""The dense optimizer's state, by parameter name. Every rank has the same."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper

from recplug.errors import ConfigError
from recplug.utils import compat

_RATES = "lr", "initial_lr"


class DenseState:
    def __init__(self, model: nn.Module, optimizer: Optimizer, sharded: Container[str]) -> None:
        """`sharded` has the names of the parameters that differ between ranks."""
        self._parts = list(_leaves(optimizer))
        self._names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        for part in self._parts:
            # A wrapper may keep state under a parameter of its own, as TorchRec's warm-up does.
            own = part.params if isinstance(part, KeyedOptimizer) else {}
            self._names = {parameter: name for name, parameter in own.items()} | self._names
            if any(each not in self._names for group in part.param_groups for each in group["params"]):
                raise ConfigError("the optimizer has a parameter that is not the model's; build it after sharding")
            stepped = (each for group in part.param_groups for each in group["params"] if not compat.is_fused(each))
            if name := next((self._names[each] for each in stepped if self._names[each] in sharded), None):
                raise ConfigError(
                    f"the dense optimizer steps the sharded table {name}, whose state a checkpoint cannot hold; "
                    "give the table the fused kernel, or leave the optimizer out"
                )

    def outline(self) -> list[Any]:
        """What has to be the same for saved state to fit."""
        return [
            [_kind(part), [sorted(self._names[each] for each in group["params"]) for group in part.param_groups]]
            for part in self._parts
        ]

    def save(self) -> list[dict[str, Any]]:
        return [
            {
                "state": {self._names[parameter]: dict(state) for parameter, state in part.state.items()},
                "groups": [
                    {key: each for key, each in group.items() if key != "params"} for group in part.param_groups
                ],
            }
            for part in self._parts
        ]

    def load(self, saved: list[Mapping[str, Any]], keep_rates: bool = False) -> None:
        parameters = {name: parameter for parameter, name in self._names.items()}
        for part, content in zip(self._parts, saved, strict=True):
            part.state.clear()
            part.state.update({parameters[name]: state for name, state in content["state"].items()})
            for group, settings in zip(part.param_groups, content["groups"], strict=True):
                group.update({key: each for key, each in settings.items() if not (keep_rates and key in _RATES)})
            if isinstance(part, KeyedOptimizer):
                part.post_load_state_dict()


def _leaves(optimizer: Optimizer) -> Iterator[Optimizer]:
    if isinstance(optimizer, CombinedOptimizer):
        for _, part in optimizer.optimizers:
            yield from _leaves(part)
    elif not isinstance(optimizer, FusedOptimizer):  # those are saved with their tables
        if any(isinstance(inner, CombinedOptimizer | FusedOptimizer) for inner in _layers(optimizer)):
            raise ConfigError("the optimizer wraps a fused or combined one; pass the dense optimizer alone")
        yield optimizer


def _layers(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    if isinstance(optimizer, KeyedOptimizerWrapper | OptimizerWrapper):
        yield from _layers(compat.wrapped_optimizer(optimizer))


def _kind(optimizer: Optimizer) -> str:
    return type(list(_layers(optimizer))[-1]).__name__


def to_own_device(storage: Any, location: str) -> Any:
    """For `torch.load`: what was on rank 0's GPU goes to this rank's."""
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
