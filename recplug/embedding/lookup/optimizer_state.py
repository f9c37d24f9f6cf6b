"""A TBE's optimizer state under the names, and in the ShardedTensors, that stock TorchRec gives it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer

from recplug.embedding.lookup.padding import Padding
from recplug.embedding.lookup.tbe import Tbe
from recplug.utils import compat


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
        with compat.ranks_per_host(tbe.tables[0].ranks_per_host):
            stock = EmbeddingFusedOptimizer(tbe.kernel.config, tbe.module, group, all_optimizer_states=list(states))
        found = {key.removesuffix(".weight"): (weight, stock.state[weight]) for key, weight in stock.params.items()}
    for table in {table.name: table for table in tbe.tables if table.padded}.values():
        weight, state = found[table.name]
        narrowed = {name: padding.narrowed(each, table, group) for name, each in state.items()}
        found[table.name] = weight if table.replicated else padding.narrowed(weight, table, group), narrowed
    return found
