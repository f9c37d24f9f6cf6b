"""Every private name of torch, TorchRec and FBGEMM that recplug touches, apart from what its subclasses inherit.

tests/test_compat.py checks them. Importing this module imports torch alone, so that the kernels can use it.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as Shard
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed._shard.sharded_tensor import ShardedTensorMetadata
from torch.distributed._shard.sharded_tensor import ShardMetadata as ShardMetadata

# The modules that each hold their own binding of `get_default_sharders`.
DEFAULT_SHARDER_MODULES = (
    "torchrec.distributed.sharding_plan",
    "torchrec.distributed.model_parallel",
    "torchrec.distributed.shard",
    "torchrec.distributed.planner.planners",
)

# The logger on which torch.fx reports routine events while a pipeline traces the model.
FX_LOGGER = "torch.fx._symbolic_trace"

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


def in_backward_class(parameter: torch.Tensor) -> type | None:
    return getattr(parameter, "_optimizer_classes", [None])[0]


def mark_stepped_in_backward(parameter: Any, optimizer: torch.optim.Optimizer) -> None:
    """Makes `in_backward_optimizer_filter` keep the parameter from a dense optimizer."""
    parameter._in_backward_optimizers = [optimizer]


def is_fused(parameter: Any) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def copy_in_backward_marks(source: Any, parameter: Any) -> None:
    if is_fused(source):
        parameter._in_backward_optimizers = source._in_backward_optimizers


def tbe_storage(tbe: Any, device: torch.device) -> nn.Parameter:
    """The flat tensor in which a fused TBE keeps its tables."""
    return tbe.weights_host if device.type == "cpu" else tbe.weights_dev


def is_aggregated(computation: Any) -> bool:
    """Whether a metric's state is over all ranks already, by `sync` or in TorchRec's CPU-offloaded metric module."""
    return bool(computation._is_synced or not computation._to_sync)


def map_state_entry(sharded: Any, table: str, change: Callable[[ShardedTensor], ShardedTensor]) -> None:
    """Replaces the ShardedTensor that a collection saves for a table, and whose shards say what it loads."""
    entry = change(sharded._model_parallel_name_to_sharded_tensor[table])
    sharded._model_parallel_name_to_sharded_tensor[table] = entry
    sharded._model_parallel_name_to_local_shards[table] = entry.local_shards()


def sharded_tensor(shards: list[Shard], metadata: ShardedTensorMetadata, group: Any) -> ShardedTensor:
    """Builds one without a collective."""
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, group)


# A ShardedTensor's own `size` and `dtype` warn that the class is deprecated, though it is what TorchRec uses.
def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.metadata().size if isinstance(tensor, ShardedTensor) else tensor.shape)


def dtype_of(tensor: Any) -> torch.dtype:
    return tensor.metadata().tensor_properties.dtype if isinstance(tensor, ShardedTensor) else tensor.dtype


def group_of(tensor: ShardedTensor) -> Any:
    return tensor._process_group


@contextmanager
def ranks_per_host(count: int | None) -> Iterator[None]:
    """TorchRec sizes a grid's optimizer state by the launcher's ranks per host, and the plan may have other hosts."""
    comm: Any = importlib.import_module("torchrec.distributed.comm")
    before = comm._NODE_GROUP_SIZE_2D
    comm._NODE_GROUP_SIZE_2D = count or before
    try:
        yield
    finally:
        comm._NODE_GROUP_SIZE_2D = before


def wrapped_optimizer(wrapper: Any) -> torch.optim.Optimizer:
    return wrapper._optimizer


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
