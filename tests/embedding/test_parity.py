"""With a lossless format, a sharded collection is the unsharded one: values, order and updates."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import comm_ops

import recplug
from tests.embedding.cases import KERNELS, TABLES, TRANSPORTS, mixed
from tests.embedding.twins import Case, T, collection, make_batch, train_beside_twin
from tests.ranks import on_ranks


@pytest.mark.parametrize(("world_size", "transport"), [(1, "auto"), (2, "auto"), (3, "auto"), (3, "process_group")])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_mixed_shardings(world_size, transport, weighted, optimizer, kernel):
    case = mixed(world_size, transport=transport, backward_kernel=kernel, optimizer={"name": optimizer, "lr": 0.1})
    on_ranks(world_size, train_beside_twin, replace(case, weighted=weighted))


@pytest.mark.parametrize("batch_sizes", [(0, 4, 1), (6, 0, 0), (0, 0, 0)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_batches_of_zero(batch_sizes, weighted, kernel, transport):
    case = mixed(3, backward_kernel=kernel, transport=transport)
    on_ranks(3, train_beside_twin, replace(case, batch_sizes=batch_sizes, weighted=weighted))


@pytest.mark.parametrize("indices", ["int32", "int64"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_rank_with_no_table(indices, transport):
    config = {"indices": indices, "transport": transport, "tables": {"*": {"sharding": "table_wise", "rank": 1}}}
    on_ranks(3, train_beside_twin, Case(TABLES, config))


@pytest.mark.parametrize("sharding", [None, "data_parallel", "column_wise"])
def test_planner_fills_in_the_rest(sharding):
    on_ranks(2, train_beside_twin, Case(TABLES, {"tables": {"*": {"sharding": sharding}}}))


def test_a_result_that_outgrows_the_caches():
    """It is written row by row and past them, also beside a row-wise table's partial sums."""
    tables = T("a", 1024, 500), T("split", 16, 500), T("b", 1024, 5)
    config = {"tables": {"split": {"sharding": "row_wise"}, "*": {"sharding": "table_wise"}}, "optimizer": {"lr": 0.01}}
    on_ranks(2, train_beside_twin, Case(tables, config, (2100, 300), steps=1))


def _update_of_one_step(sharding, divide):
    module = collection([T("t", rows=1, dim=8)])
    torch.nn.init.zeros_(module.embedding_bags["t"].weight)
    model = recplug.shard(module, {"optimizer": {"lr": 1}, "tables": {"t": sharding}})
    batch = make_batch([T("t", rows=1)], 4, seed=dist.get_rank())
    comm_ops.set_gradient_division(divide)
    try:
        model(batch).values().sum().backward()
    finally:
        comm_ops.set_gradient_division(True)
    return len(batch["t"].values()), model.module.embedding_bags["t"].weight.detach().flatten().tolist()


@pytest.mark.parametrize("sharding", [{"sharding": "table_wise", "rank": 0}, {"sharding": "data_parallel"}])
@pytest.mark.parametrize("divide", [True, False])
def test_gradient_division(sharding, divide):
    (count_0, weights), (count_1, _) = on_ranks(2, _update_of_one_step, sharding, divide)
    assert weights == [-(count_0 + count_1) / (2 if divide else 1)] * 8
