"""Only what is needed travels: a row-wise shard's own bags, and a replica's rows. Large messages go pairwise."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import DataType, KeyedJaggedTensor

import recplug
from recplug.embedding.optim import gradients
from recplug.exchange import all_to_all
from tests.embedding.cases import KERNELS, TABLES, WORLDS, cases, mixed
from tests.embedding.twins import T, collection, make_batch, train_beside_twin
from tests.ranks import close_ranks, on_ranks


def as_if_large(function, *args):
    with mock.patch.object(all_to_all, "SMALLEST_MESSAGE", 0), mock.patch.object(gradients, "SMALL_VALUES", 0):
        return function(*args)


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS[1:])
@settings(max_examples=10)
@given(data=st.data())
def test_they_equal_the_unsharded_module(world_size, hosts, data):
    on_ranks(world_size, as_if_large, train_beside_twin, data.draw(cases(world_size, hosts)))


@pytest.mark.parametrize(("world_size", "hosts"), [(6, 3), (8, 2)])
def test_so_they_do_on_more_ranks(world_size, hosts):
    @settings(max_examples=6)
    @given(cases(world_size, hosts))
    def check(case):
        on_ranks(world_size, as_if_large, train_beside_twin, case)

    check()
    close_ranks(world_size)


@pytest.mark.parametrize("batch_sizes", [(5, 3, 4), (0, 4, 0), (0, 0, 0)])
@pytest.mark.parametrize("indices", ["int32", "int64"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_replicas_take_any_batch(batch_sizes, indices, kernel):
    case = mixed(3, indices=indices, backward_kernel=kernel, optimizer={"name": "adagrad", "eps": 0.1})
    on_ranks(3, as_if_large, train_beside_twin, replace(case, batch_sizes=batch_sizes))


def _results_that_one_rank_drops():
    rank, twin = dist.get_rank(), collection(TABLES)
    config = mixed(2, optimizer={}, transport="process_group", dedup=False).config
    config["tables"]["free"] = {"sharding": "table_wise"}
    model = recplug.shard(collection(TABLES), config)
    with mock.patch.object(all_to_all, "_wait_for", wraps=all_to_all._wait_for) as waits, torch.no_grad():
        for step in range(4):
            batch = make_batch(TABLES, 2000, 2 * step + rank)
            result = model(batch)
            if rank == step % 2:
                torch.testing.assert_close(result.values(), twin(batch).values())
            del result
    return waits.call_count


def test_a_large_step_goes_pairwise_and_a_result_may_be_dropped():
    assert on_ranks(2, _results_that_one_rank_drops) == [4, 4]


def _bytes_of_a_replica():
    config = {"tables": {"t": {"sharding": "data_parallel"}}, "optimizer": {"name": "adam"}}
    model = recplug.shard(collection([T("t", 16, 50_000)], data_type=DataType.FP16), config)
    ids = torch.randint(50_000, [1024], generator=torch.Generator().manual_seed(dist.get_rank()))
    values = model(KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids))).values()
    with mock.patch("torch.distributed.all_to_all_single", wraps=dist.all_to_all_single) as calls:
        values.sin().sum().backward()
    sent = [(call.args[1].element_size(), call.args[3]) for call in calls.call_args_list]
    return sum(size * (sum(splits) - splits[dist.get_rank()]) for size, splits in sent), next(
        model.parameters()
    ).data.clone()


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_replica_sends_only_the_rows_read_and_stays_bit_equal(world_size):
    results, all_reduce = on_ranks(world_size, _bytes_of_a_replica), 2 * 50_000 * 16 * 4 * (1 - 1 / world_size)
    assert all(1024 * 64 < sent < all_reduce / 10 and torch.equal(table, results[0][1]) for sent, table in results)


def _bytes_of_a_replica_that_is_read_whole():
    table = T("t", 1, 20_000)
    twin, config = collection([table]), {"tables": {"t": {"sharding": "data_parallel"}}, "optimizer": {"lr": 1}}
    model, ids = recplug.shard(collection([table]), config), torch.arange(1, 20_000)
    total = model(KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids))).values().sum()
    with (
        mock.patch("torch.distributed.all_to_all_single", wraps=dist.all_to_all_single) as pairs,
        mock.patch("torch.distributed.all_reduce", wraps=dist.all_reduce) as sums,
    ):
        total.backward()
    expected = twin.embedding_bags["t"].weight - (torch.arange(20_000) > 0).float()[:, None]
    torch.testing.assert_close(model.state_dict()["embedding_bags.t.weight"], expected)
    return sum(call.args[0].nbytes for call in pairs.call_args_list + sums.call_args_list)


def test_a_replica_that_is_read_whole_is_all_reduced_without_its_padding():
    assert on_ranks(2, _bytes_of_a_replica_that_is_read_whole) == 2 * [20_000 * (4 + 1) + 2 * 16]


def _row_wise_bytes():
    rank, ranks, tables = dist.get_rank(), dist.get_world_size(), [T("t", rows=30)]
    model = recplug.shard(
        collection(tables), {"tables": {"t": {"sharding": "row_wise"}}, "optimizer": {}, "dedup": False}
    )
    batches = [make_batch(tables, 50, seed) for seed in range(ranks)]
    model(batches[rank]).values().sum().backward()
    # For each rank, the shards that each of its bags has an id in.
    shards = [[set((bag // 10).tolist()) for bag in batch["t"].to_dense()] for batch in batches]
    asked = sum(len(each - {rank}) for each in shards[rank])
    answered = sum(rank in each for peer in range(ranks) if peer != rank for each in shards[peer])
    stats = recplug.wire_stats(model)
    assert stats.wire_bytes == 8 * 4 * (asked + answered) < stats.fp32_wire_bytes == 8 * 4 * 4 * 50
    assert stats.id_bytes == 4 * (asked + int((batches[rank]["t"].values() // 10 != rank).sum()))


def test_a_row_wise_shard_gets_and_answers_only_the_bags_that_have_an_id_in_it():
    on_ranks(3, _row_wise_bytes)


def _two_level_bytes():
    rank, tables = dist.get_rank(), [T("t", rows=30)]
    config = {"tables": {"t": {"sharding": "table_row_wise", "ranks": [0, 1]}}, "cluster": {"hosts": 2}}
    model = recplug.shard(collection(tables), config | {"optimizer": {}, "dedup": False})
    batch = make_batch(tables, 50, rank)
    model(batch).values().sum().backward()
    return recplug.wire_stats(model), [set((bag // 15).tolist()) for bag in batch["t"].to_dense()]


def test_a_reducer_gets_only_the_parts_that_exist_and_returns_no_empty_bag():
    stats, shards = zip(*on_ranks(4, _two_level_bytes), strict=True)
    assert set() in shards[2]
    # Ranks 0 and 1 reduce for themselves, and for ranks 2 and 3 of the other host.
    parts = sum(1 - rank % 2 in each for rank in range(4) for each in shards[rank])
    sums = [sum(map(bool, shards[rank])) for rank in (2, 3)]
    assert [each.wire_bytes for each in stats] == [8 * 4 * rows for rows in (parts + sums[0], parts + sums[1], *sums)]
    # With a row for every bag, a reducer would send 2 batches of parts, 1 of sums, and 2 of the parts' gradients.
    assert [each.fp32_wire_bytes for each in stats] == [8 * 4 * 50 * batches for batches in (5, 5, 1, 1)]
