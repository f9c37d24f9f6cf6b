"""`top_k` beside a full sort in float64. Small whole numbers make every score exact, and many of them equal."""

import torch
import torch.distributed as dist

import recplug
from tests.embedding.twins import T, collection, sequences


def whole_numbers(rows, dim, seed):
    return torch.randint(-4, 5, (rows, dim), generator=torch.Generator().manual_seed(seed)).float()


def own_queries(dim, counts=(5, 0, 2)):
    return whole_numbers(counts[dist.get_rank()], dim, 100 + dist.get_rank())


def assert_best(found, queries, weight, k, ids=None, tolerance=0):
    """`ids`, which ascend, are those of the rows."""
    scores, order = (queries.double() @ weight.double().T).sort(descending=True, stable=True)
    expected = scores[..., :k].float(), (order if ids is None else ids[order])[..., :k]
    torch.testing.assert_close([each.cpu() for each in found], expected, rtol=tolerance, atol=tolerance)


def holding(weights, pooled=True, **options):
    """A collection with these tables, by name."""
    tables = [T(name, weight.size(1), len(weight)) for name, weight in weights.items()]
    module = collection(tables, **options) if pooled else sequences(tables)
    for parameter, weight in zip(module.parameters(), weights.values(), strict=True):
        parameter.data.copy_(weight)
    return module


def every_sharding(pooled, dim=12):
    ranks = dist.get_world_size()
    entries = {name: {"sharding": name} for name in ("row_wise", "data_parallel")} | {
        "table_wise": {"sharding": "table_wise", "rank": ranks - 1},
        "column_wise": {"sharding": "column_wise", "ranks": [ranks - 1, 0, ranks - 1]},
        "uneven": {"sharding": "row_wise", "shard_rows": {1: [13_001], 2: [1, 13_000], 3: [12_998, 2, 1]}[ranks]},
    }
    if pooled:
        entries |= {name: {"sharding": name} for name in ("table_row_wise", "table_column_wise", "grid")}
    weights = {name: whole_numbers(13_001, dim, seed) for seed, name in enumerate(entries)}  # several blocks a rank
    entries["short"], weights["short"] = {"sharding": "row_wise"}, whole_numbers(2, dim, 0)
    config = {"tables": entries, "cluster": {"hosts": 2 if ranks % 2 == 0 else 1}}
    model, queries = recplug.shard(holding(weights, pooled), config), own_queries(dim)
    for name, weight in weights.items():
        for k in (1, min(len(weight), 70)):
            assert_best(recplug.top_k(model, name, queries.to(model.device), k), queries, weight, k)
