"""Lossy formats through the real exchange."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

import recplug
from tests.embedding.models import Batch, Model
from tests.embedding.twins import (
    Case,
    T,
    Twin,
    assert_same_weights,
    batch_of,
    collection,
    gradient_for,
    make_batch,
    round_trip,
)
from tests.ranks import on_ranks

TABLES = (T("a", dim=16, features=("x", "y")), T("b", dim=44, mean=True), T("c", dim=4), T("d", dim=64))


def _per_feature(values, comms, direction):
    """What the wire does to an output or its gradient. `comms` has each table's settings."""
    tables = [table for table in TABLES for _ in table.keys]
    parts = values.detach().split([table.dim for table in tables], dim=1)
    return torch.cat(
        [
            round_trip(part, comms[table.name][direction], comms[table.name]["group_size"])
            for table, part in zip(tables, parts, strict=True)
        ],
        dim=1,
    )


def _train_table_wise(comm, exceptions, batch_sizes):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tables = {
        table.name: {"sharding": "table_wise", "rank": index % world_size, "comm": exceptions.get(table.name)}
        for index, table in enumerate(TABLES)
    }
    case = Case(TABLES, {"comm": comm, "tables": tables, "optimizer": {"lr": 1.0}}, batch_sizes)
    comms = {table.name: comm | exceptions.get(table.name, {}) for table in TABLES}
    module = collection(TABLES)
    twin = Twin(module, case)
    model = recplug.shard(module, case.config)
    values = model(batch_of(case, rank, 0)).values()
    values.backward(gradient_for(values, rank, 0))
    for peer in range(world_size):
        _, exact = twin(batch_of(case, peer, 0))
        if peer == rank:
            assert torch.equal(values, _per_feature(exact, comms, "forward"))
        exact.backward(_per_feature(gradient_for(exact, peer, 0), comms, "backward") / world_size)
    twin.step(model.plan.plan[""])
    assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("group_size", [8, 16, 32])
def test_mx4_is_the_round_trip_of_each_feature(world_size, group_size):
    comm = {"forward": "mx4", "backward": "mx4", "group_size": group_size}
    on_ranks(world_size, _train_table_wise, comm, {}, (3, 5, 0))


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_table_and_direction_gets_the_format_asked_for(world_size):
    comm = {"forward": "mx4", "backward": "bf16", "group_size": 32}
    exceptions = {
        "b": {"forward": "fp16", "backward": "mx4", "group_size": 8},
        "c": {"forward": "bf16", "backward": "fp32"},
        "d": {"forward": "mx8", "backward": "fp16"},
        "a": {"backward": "mx8"},
    }
    on_ranks(world_size, _train_table_wise, comm, exceptions, (3, 1, 7))


def _look_up_rows(weights, comm, sharding):
    """Sample `i` reads row `i` of every table."""
    module = collection([T(name, dim=weight.size(1), rows=len(weight)) for name, weight in weights.items()])
    module.load_state_dict({f"embedding_bags.{name}.weight": weight for name, weight in weights.items()})
    model = recplug.shard(module, {"comm": comm, "tables": {"*": sharding}})
    ids = torch.arange(4).repeat(len(weights))
    return model(KeyedJaggedTensor(list(weights), ids, lengths=torch.ones_like(ids))).values().detach()


ON_RANK_1 = {"sharding": "table_wise", "rank": 1}


@pytest.mark.parametrize("sharding", [ON_RANK_1, {"sharding": "column_wise", "ranks": [1, 0]}])
def test_an_outlier_changes_no_other_sample_or_table(sharding):
    weights = {"large": torch.full((4, 8), 3.0), "small": torch.full((4, 8), 3 / 1024)}
    weights["large"][1, 7] = 1e6
    expected = torch.cat(list(weights.values()), dim=1)
    others = torch.ones(4, 16, dtype=torch.bool)
    others[1, :8] = False
    for values in on_ranks(2, _look_up_rows, weights, {"forward": "mx4"}, sharding):
        assert torch.equal(values[others], expected[others])
        assert values[1, 7] == 2**20


@pytest.mark.parametrize("name", ["fp32", "fp16", "bf16", "mx4", "mx8"])
def test_nan_and_inf_arrive(name):
    weight = torch.ones(4, 8)
    weight[:3, 2] = torch.tensor([torch.nan, -torch.inf, 1e5])
    for values in on_ranks(2, _look_up_rows, {"t": weight}, {"forward": name}, ON_RANK_1):
        assert values[:, 2].isfinite().tolist() == [False, False, name != "fp16", True]


def _count_bytes():
    tables = [T("sent", dim=40), T("copied")]
    placements = {"sent": ON_RANK_1, "copied": {"sharding": "data_parallel"}}
    model = recplug.shard(collection(tables), {"comm": {"forward": "mx4", "backward": "bf16"}, "tables": placements})
    samples = (3, 5)[dist.get_rank()]
    batch = KeyedJaggedTensor(["sent", "copied"], torch.arange(4 * samples), lengths=torch.full([2 * samples], 2))
    model(batch).values().sum().backward()
    return recplug.wire_stats(model)


def test_wire_stats_count_what_leaves_the_rank():
    requester, owner = on_ranks(2, _count_bytes)
    assert (requester.wire_bytes, requester.fp32_wire_bytes) == (3 * 40 * 2, 3 * 40 * 4)
    assert (requester.id_bytes, requester.int64_id_bytes) == (3 * 4 + 6 * 4, 3 * 4 + 6 * 8)
    assert (owner.wire_bytes, owner.fp32_wire_bytes) == (3 * (17 + 5), 3 * 40 * 4)
    assert owner.id_bytes == 0


def test_wire_stats_refuse_an_unsharded_model():
    with pytest.raises(recplug.ConfigError, match="sharded no collection"):
        recplug.wire_stats(collection(TABLES))


def _errors():
    tables = [T("coarse", rows=4), T("exact", rows=4)]
    module = collection(tables)
    for weight in module.parameters():
        torch.nn.init.constant_(weight, 5.0)  # MX4 sends 6
    entries = {"coarse": ON_RANK_1 | {"comm": {"forward": "mx4", "backward": "mx4"}}, "exact": ON_RANK_1}
    model = recplug.shard(module, {"dedup": True, "optimizer": {"lr": 0}, "tables": entries})
    batch = KeyedJaggedTensor(
        ["coarse", "exact"], torch.zeros(4, dtype=torch.int64), lengths=torch.ones(4, dtype=torch.int32)
    )
    with recplug.wire_errors(model) as errors:
        values = model(batch).values()
        values.backward(torch.full_like(values, (2.5, 1.5)[dist.get_rank()]))  # two copies sum to 5 and to 3
    return {name: (error.forward, error.backward) for name, error in errors.items()}


def test_wire_errors_are_by_table_and_over_all_ranks():
    for errors in on_ranks(2, _errors):
        assert errors == {"coarse": pytest.approx((1 / 5, (1 / (25 + 9)) ** 0.5)), "exact": (0, 0)}


def _unaligned_messages():
    """Odd sizes in every kind of message: ids, weights and their gradients, rows, replicas and dense chunks."""
    tables = [T(name, dim=6, rows=3000) for name in ("row_wise", "table_wise", "data_parallel")]
    config = {"comm": {"forward": "mx8", "backward": "mx4"}, "dense_comm": "mx8", "optimizer": {"lr": 0.1}}
    config |= {"tables": {table.name: {"sharding": table.name} for table in tables}, "transport": "process_group"}
    model, batch = recplug.shard(Model(tables, weighted=True), config), make_batch(tables, 7, dist.get_rank(), True)
    batch.weights().requires_grad_()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        model(Batch(batch))[0].backward()
    sizes = []
    for (received, sent, *splits), _ in spy.call_args_list:
        counts = [count for each in splits for count in each] or [len(sent) // dist.get_world_size()]
        sizes += [received.data_ptr(), sent.data_ptr(), *(count * sent.itemsize for count in counts)]
    return spy.call_count, [size for size in sizes if size % 16]


def test_each_peers_message_is_aligned_to_16_bytes():
    """NCCL copies any other byte by byte."""
    for messages, unaligned in on_ranks(3, _unaligned_messages):
        assert messages >= 10 and unaligned == []
