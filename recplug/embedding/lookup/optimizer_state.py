"""A TBE's optimizer state under the names, and in the ShardedTensors, that stock TorchRec gives it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer

from recplug.embedding.lookup.padding import Padding
from recplug.embedding.lookup.tbe import Tbe
from recplug.utils import compat
from recplug.utils.compat import Shard, ShardedTensor, ShardMetadata


def optimizer_state(
    tbe: Tbe,
    states: Sequence[Mapping[str, torch.Tensor]],
    weights: Mapping[str, torch.Tensor],
    padding: Padding,
    group: dist.ProcessGroup,
) -> dict[str, tuple[Any, dict[str, Any]]]:
    """For each table's name, the weight by which an optimizer knows it, and its state. They alias `states`."""
    if tbe.tables[0].replicated:
        found = {
            table.name: (
                weights[table.name],
                {
                    f"{table.name}.{key if index else 'momentum1'}": each
                    for index, (key, each) in enumerate(own.items())
                },
            )
            for table, own in zip(tbe.tables, states or [{}] * len(tbe.tables), strict=True)
        }
    else:
        # TorchRec takes only state that is on the table's device, and the count of steps is on the host.
        on_device = [
            {key: tbe.module.iter if key == compat.STEP_COUNT else each for key, each in own.items()} for own in states
        ]
        with compat.ranks_per_host(tbe.tables[0].ranks_per_host):
            stock = EmbeddingFusedOptimizer(tbe.kernel.config, tbe.module, group, all_optimizer_states=on_device)
        found = {key.removesuffix(".weight"): (weight, stock.state[weight]) for key, weight in stock.params.items()}
        for table, own in zip(tbe.tables, states, strict=False):
            if compat.STEP_COUNT in own:
                state, key = found[table.name][1], f"{table.name}.{compat.STEP_COUNT}"
                state[key] = _on_host(state[key], own[compat.STEP_COUNT])
    for table in {table.name: table for table in tbe.tables if table.padded}.values():
        weight, state = found[table.name]
        narrowed = {name: padding.narrowed(each, table, group) for name, each in state.items()}
        found[table.name] = weight if table.replicated else padding.narrowed(weight, table, group), narrowed
    return found


def _on_host(entry: Any, count: torch.Tensor) -> ShardedTensor:
    """The same shards, each of which is `count`."""

    def moved(shard: Any) -> ShardMetadata:
        return ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{shard.placement.rank()}/cpu")

    metadata = copy.copy(entry.metadata())
    metadata.shards_metadata = list(map(moved, metadata.shards_metadata))
    shards = [Shard(count, moved(shard.metadata)) for shard in entry.local_shards()]
    return compat.sharded_tensor(shards, metadata, compat.group_of(entry))
