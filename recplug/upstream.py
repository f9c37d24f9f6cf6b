"""Every private name of TorchRec, FBGEMM and torch that recplug touches. tests/test_upstream.py checks them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# The modules that each hold their own binding of `get_default_sharders`.
DEFAULT_SHARDER_MODULES = (
    "torchrec.distributed.sharding_plan",
    "torchrec.distributed.model_parallel",
    "torchrec.distributed.shard",
    "torchrec.distributed.planner.planners",
)

# A fused parameter that only keeps tables with different values in different TBEs.
TBE_GROUP_KEY = "_batch_key"


def lookups(sharded: Any) -> list[Any]:
    """A sharded collection's own list of lookups, one for each sharding type."""
    return sharded._lookups


def kernels(sharded: Any) -> Iterator[Any]:
    """TorchRec's wrappers of this rank's TBEs, each with a `config` and an `emb_module`."""
    for lookup in lookups(sharded):
        yield from getattr(lookup, "module", lookup)._emb_modules


def mark_input_dist_ready(sharded: Any) -> None:
    """TorchRec's pipelines refuse a collection that has not said so."""
    sharded._has_uninitialized_input_dist = False


def set_fused_optimizer(sharded: Any, optimizer: torch.optim.Optimizer) -> None:
    sharded._optim = optimizer


def in_backward_arguments(parameter: torch.Tensor) -> dict[str, Any]:
    """What `apply_optimizer_in_backward` was given for the parameter."""
    return getattr(parameter, "_optimizer_kwargs", [{}])[0]


def mark_stepped_in_backward(parameter: Any, optimizer: torch.optim.Optimizer) -> None:
    """Makes `in_backward_optimizer_filter` keep the parameter from a dense optimizer."""
    parameter._in_backward_optimizers = [optimizer]


def tbe_storage(tbe: Any, device: torch.device) -> nn.Parameter:
    """The flat tensor in which a fused TBE keeps its tables."""
    return tbe.weights_host if device.type == "cpu" else tbe.weights_dev


def is_aggregated(computation: Any) -> bool:
    """Whether a metric's state is over all ranks already, by `sync` or in TorchRec's CPU-offloaded metric module."""
    return bool(computation._is_synced or not computation._to_sync)
