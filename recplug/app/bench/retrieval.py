"""The section that times `top_k` beside gathering the table on every rank and scoring it there."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from recplug.app.bench.meters import Result, peak_bytes, take_turns
from recplug.app.bench.workload import Workload
from recplug.checkpoint.ranks import LocalShards
from recplug.serving.retrieval import top_k
from recplug.sharding import shard

_K = 100


def bench_top_k(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    (table,), results = workload.dataset.table_rows, []
    queries = torch.randn(workload.batch_size, workload.model.embedding_dim, device=device)
    k = min(_K, workload.dataset.table_rows[table])
    for sharding in ("row_wise", "table_wise", "column_wise"):
        model = shard(workload.collection(), {"optimizer": {"name": "sgd"}, "tables": {table: {"sharding": sharding}}})
        calls = {
            "gather": partial(_gather_and_score, model, queries, k),
            "recplug": partial(top_k, model, table, queries, k),
        }
        # Timings mean nothing unless both find the same.
        torch.testing.assert_close(calls["recplug"]()[0], calls["gather"]()[0])
        steps = {name: lambda _, call=call: call() for name, call in calls.items()}
        for name, timing in take_turns(steps, rounds, device, together=True).items():
            peak = peak_bytes(calls[name], device)
            results.append(Result(f"top-k {sharding}", name, timing, name == "gather", peak_bytes=peak))
    return results


def _gather_and_score(model: nn.Module, queries: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each shard is broadcast from where it lies, which on gloo takes fewer copies than an all-gather."""
    ((key, entry),) = model.state_dict(keep_vars=True).items()
    shards = LocalShards.of(key, entry)
    own, table = shards.local, queries.new_empty(shards.shape)
    for each in entry.metadata().shards_metadata:
        (row, column), (rows, width) = each.shard_offsets, each.shard_sizes
        place, part = table[row : row + rows, column : column + width], own.get((row, column))
        if part is None:
            part = place if place.is_contiguous() else place.new_empty(rows, width)
        dist.broadcast(part.contiguous(), each.placement.rank())
        if width == table.size(1) and rows == len(table):
            table = part
        elif part is not place:
            place.copy_(part)
    return (queries @ table.T).topk(k)
