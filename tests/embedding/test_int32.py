"""int32 where it is safe, and with the same results."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

import recplug
from recplug.config import load_config
from recplug.embedding.input import ids_all_to_all
from recplug.embedding.lookup import int32
from recplug.embedding.resolve import resolve
from tests.embedding.cases import TABLES, mixed
from tests.embedding.twins import Case, T, collection, gradient_for, local_parts, make_batch, train_beside_twin
from tests.ranks import on_ranks

LIMIT = 2**31 - 1


def chosen(rows_and_ranks, indices="auto", mean=()):
    tables = [T(name, dim=4, rows=rows, mean=name in mean) for name, (rows, _) in rows_and_ranks.items()]
    placed = {name: {"sharding": "table_wise", "rank": rank} for name, (_, rank) in rows_and_ranks.items()}
    config = load_config({"indices": indices, "tables": placed})
    module = collection(tables, device=torch.device("meta"))
    plan = recplug.plan(module, config, world_size=2).plan[""]
    return [choice.name for choice in resolve(module, plan, config, None, "cpu").index_types.values()]


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"a": (LIMIT, 0)}, ["int32"]),
        ({"a": (LIMIT + 1, 0), "b": (10, 0)}, ["int64", "int32"]),
        ({"a": (LIMIT - 10, 0), "b": (10, 0)}, ["int32", "int32"]),
        ({"a": (LIMIT - 10, 0), "b": (11, 0), "c": (11, 1)}, ["int64", "int64", "int32"]),
    ],
)
def test_limits(tables, expected):
    assert chosen(tables) == expected


@pytest.mark.parametrize(
    ("rows", "sharding", "device", "expected"),
    [
        (2**27 - 1, "table_wise", "cuda", "int32"),
        (2**27, "table_wise", "cuda", "int64"),
        (2**27, "table_wise", "cpu", "int32"),
        (2**27, "row_wise", "cuda", "int32"),
        (2**28, "row_wise", "cuda", "int64"),
    ],
)
def test_a_shard_past_the_reach_of_the_v2_forward_takes_int64(rows, sharding, device, expected):
    config = load_config({"tables": {"t": {"sharding": sharding}}})
    module = collection([T("t", dim=128, rows=rows)], device=torch.device("meta"))
    plan = recplug.plan(module, config, world_size=2).plan[""]
    assert resolve(module, plan, config, None, device).index_types["t"].name == expected


def test_tables_in_different_tbes_do_not_add_up():
    assert chosen({"a": (LIMIT, 0), "b": (11, 0)}, mean={"b"}) == ["int32", "int32"]


def test_unsafe_int32_names_the_tables():
    with pytest.raises(recplug.ConfigError, match=r"int32 is unsafe.*'a'.*rank 0.*'b'") as raised:
        chosen({"a": (LIMIT, 0), "b": (1, 0), "c": (1, 1)}, "int32")
    assert "'c'" not in str(raised.value)


def _large_meta_tables():
    module = collection([T("huge", dim=4, rows=2**31), T("small")], device=torch.device("meta"))
    plan = recplug.plan(module, {"tables": {"*": {"sharding": "table_wise", "rank": 0}}})
    model = DistributedModelParallel(module, device=torch.device("meta"), plan=plan, sharders=recplug.sharders())
    return {tbe.tables[0].name: tbe.index_type for tbe in model.module.tbes}, repr(model)


def test_the_choice_reaches_the_tbes_and_the_user():
    (types, printed), (_, printed_elsewhere) = on_ranks(2, _large_meta_tables)
    assert types == {"huge": torch.int64, "small": torch.int32}
    assert "int64 (its 2,147,483,648 rows pass int32)" in printed and printed == printed_elsewhere


def _both_types_in_one_message():
    tables = T("narrow"), T("wide", rows=40), T("narrow_too", rows=5)
    with mock.patch.object(int32, "INT32_MAX", 30):
        stats = train_beside_twin(Case(tables, {"tables": {"*": {"sharding": "column_wise"}}}))
    return stats.id_bytes < stats.int64_id_bytes


def test_both_types_in_one_collection():
    assert all(on_ranks(2, _both_types_in_one_message))


def _too_many_ids(indices):
    model = recplug.shard(collection([T("t")]), {"indices": indices, "tables": {"t": {"sharding": "table_wise"}}})
    outcomes = []
    for count in (5, 5 + dist.get_rank()):
        try:
            with mock.patch.object(ids_all_to_all, "INT32_MAX", 10):
                model(KeyedJaggedTensor(["t"], torch.arange(count), lengths=torch.tensor([count]))).wait()
            outcomes.append("ran")
        except recplug.InputError as error:
            outcomes.append(str(error).split(",")[0])
    return outcomes


def test_the_ids_of_a_step_are_counted_over_all_ranks():
    assert on_ranks(2, _too_many_ids, "auto") == [["ran", "this step may bring 11 ids to one rank"]] * 2
    assert on_ranks(2, _too_many_ids, "int64") == [["ran", "ran"]] * 2


def _int32_equals_int64(weighted, optimizer, data_type):
    results = []
    for indices in ("int32", "int64"):
        config = mixed(2, indices=indices, optimizer={"name": optimizer, "lr": 0.1}).config
        module = collection(TABLES, weighted, data_type=data_type)
        sharder = recplug.RecplugSharder(config, {"stochastic_rounding": False})
        model = DistributedModelParallel(module, plan=recplug.plan(module, config), sharders=[sharder])
        tensors = []
        for step in range(2):
            values = model(make_batch(TABLES, 9, 2 * step + dist.get_rank(), weighted)).values()
            values.backward(gradient_for(values, dist.get_rank(), step))
            tensors.append(values)
        results.append(tensors + [part for each in model.state_dict().values() for part, _ in local_parts(each)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.FP16])
def test_int32_equals_int64_exactly(weighted, optimizer, data_type):
    on_ranks(2, _int32_equals_int64, weighted, optimizer, data_type)
