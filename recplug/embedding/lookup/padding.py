"""Tables of any dim. FBGEMM takes only multiples of 4, so TorchRec builds padded tables, and users see views."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding
from torchrec.optim.keyed import KeyedOptimizer

from recplug.embedding.tables import TableSpec
from recplug.utils import compat
from recplug.utils.compat import Shard, ShardedTensor, ShardMetadata


def padded_dim(table: TableSpec) -> int:
    return table.dim // table.width * table.padded_width if table.padded else table.dim


def padded_placement(placement: ParameterSharding, table: TableSpec) -> ParameterSharding:
    if not table.padded or table.replicated:
        return placement
    shards = [_resized(shard, table.width, table.padded_width) for shard in placement.sharding_spec.shards]
    return replace(placement, sharding_spec=EnumerableShardingSpec(shards))


def padded_init(init: Callable[[torch.Tensor], Any], table: TableSpec) -> Callable[[torch.Tensor], Any]:
    """The user's function sees the user's width, and the padding is 0."""

    def init_columns(weight: torch.Tensor) -> None:
        if weight.dim() == 2:  # a rank with no shard has an empty stand-in
            init(weight.detach().zero_()[:, : table.width])

    return init_columns if table.padded else init


def hide_in_module(sharded: nn.Module, holder: nn.Module, table: TableSpec, group: dist.ProcessGroup) -> None:
    """Replaces a table's parameter, which `holder` has, and its state dict entry by views without the padding."""
    padded = holder.get_parameter("weight")
    if padded.dim() == 2:
        view = nn.Parameter(padded.data[:, : table.width], padded.requires_grad)
        compat.copy_in_backward_marks(padded, view)
        holder.register_parameter("weight", view)
    if not table.replicated:
        compat.map_state_entry(sharded, table.name, lambda entry: _narrowed(entry, table, group))


def hide_in_optimizer(optimizer: KeyedOptimizer, key: str, table: TableSpec, group: dist.ProcessGroup) -> None:
    """Does the same for the table's weight and state in the fused optimizer that has it."""
    padded = optimizer.params[key]
    view = optimizer.params[key] = _narrowed(padded, table, group)
    optimizer.state[view] = {name: _narrowed(each, table, group) for name, each in optimizer.state.pop(padded).items()}
    for params in optimizer.param_groups:
        params["params"] = [view if each is padded else each for each in params["params"]]


def with_dense_shards(entry: Any) -> Any:
    """TorchRec flattens each shard that it loads, which a view of padded rows does not allow."""
    if not isinstance(entry, ShardedTensor) or all(shard.tensor.is_contiguous() for shard in entry.local_shards()):
        return entry
    shards = [Shard(shard.tensor.contiguous(), shard.metadata) for shard in entry.local_shards()]
    return compat.sharded_tensor(shards, entry.metadata(), compat.group_of(entry))


def _resized(shard: ShardMetadata, width: int, new_width: int) -> ShardMetadata:
    (row, column), (rows, _) = shard.shard_offsets, shard.shard_sizes
    return ShardMetadata([row, column // width * new_width], [rows, new_width], shard.placement)


def _narrowed(padded: Any, table: TableSpec, group: dist.ProcessGroup) -> Any:
    if len(compat.shape_of(padded)) != 2:  # state for each row
        return padded
    if not isinstance(padded, ShardedTensor):
        return padded[:, : table.width]
    metadata = copy.copy(padded.metadata())
    metadata.size = torch.Size([table.rows, table.dim])
    metadata.shards_metadata = [_resized(each, table.padded_width, table.width) for each in metadata.shards_metadata]
    # ShardedTensor refuses a view at first, so it is built on contiguous stand-ins in the same memory.
    shards = []
    for shard in padded.local_shards():
        rows = shard.tensor.size(0)
        stand_in = shard.tensor.flatten()[: rows * table.width].view(rows, table.width)
        shards.append(Shard(stand_in, _resized(shard.metadata, table.padded_width, table.width)))
    narrowed = compat.sharded_tensor(shards, metadata, group)
    for shard, whole in zip(narrowed.local_shards(), padded.local_shards(), strict=True):
        shard.tensor = whole.tensor[:, : table.width]
    return narrowed
