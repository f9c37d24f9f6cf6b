from typing import get_args

import pytest
import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator

import recplug
from recplug.config import Cluster, Optimizer
from recplug.embedding.optim.arguments import optimizer_params
from recplug.formats.spec import WireFormat
from recplug.planning.costs import Costs, Load, ShardSizes
from recplug.planning.world import World
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks

META = torch.device("meta")


def planned(tables, config, world_size=2):
    return recplug.plan(collection(tables, device=META), config, world_size=world_size).plan[""]


def test_free_tables_balance_the_placed_ones():
    tables = [T(name, dim=64, rows=10**6) for name in ("placed_1", "placed_2", "free_1", "free_2")]
    plan = planned(tables, {"tables": {"placed_*": {"sharding": "table_wise", "rank": 0}}})
    assert [plan[table.name].ranks for table in tables] == [[0], [0], [1], [1]]
    assert {placement.compute_kernel for placement in plan.values()} == {"fused"}


def test_columns_land_on_the_ranks_asked_for():
    placement = planned([T("t", dim=24)], {"tables": {"t": {"sharding": "column_wise", "ranks": [2, 0, 1]}}}, 3)["t"]
    shards = placement.sharding_spec.shards
    assert [(shard.placement.rank(), shard.shard_offsets[1]) for shard in shards] == [(2, 0), (0, 8), (1, 16)]


def test_a_table_with_its_own_format_is_not_replicated():
    tiny = [T("tiny", rows=2)]
    assert planned(tiny, {}, 8)["tiny"].sharding_type == "data_parallel"
    assert planned(tiny, {"tables": {"tiny": {"comm": {"forward": "mx4"}}}}, 8)["tiny"].sharding_type != "data_parallel"


def _refusal(config, rows=23):
    with pytest.raises(recplug.ConfigError) as raised:
        recplug.shard(collection([T("user", dim=8, rows=rows)], device=META), config)
    return str(raised.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"tables": {"users": {}}}, "did you mean 'user'?"),
        ({"tables": {"user": {"sharding": "table_wise", "rank": 2}}}, "rank 2, but the world size is 2"),
        ({"tables": {"user": {"sharding": "column_wise", "ranks": [0, 1, 0]}}}, "cannot be split column-wise in 3"),
        ({"tables": {"user": {"sharding": "table_row_wise", "ranks": [1]}}}, "all the ranks of one host"),
        ({"tables": {"user": {"sharding": "grid", "ranks": [1, 0]}}}, "all the ranks of each of its hosts"),
        ({"tables": {"user": {"sharding": "table_column_wise", "ranks": [0, 1]}}, "cluster": {"hosts": 2}}, "one host"),
        ({"tables": {"user": {"compute_kernel": "fused_uvm"}}}, "needs a GPU"),
        ({"cluster": {"hosts": 3}}, "does not divide the world size"),
        ({"cluster": {"memory_per_rank_gb": 1e-7}}, "table 'user' needs"),
        ({"optimizer": {"name": "lamb"}}, "only on a GPU"),
        ({"optimizer": {"name": "adagard"}}, "did you mean 'adagrad'?"),
        ({"optimizer": {"name": "sgd", "eps": 0.1}}, "sgd has no eps"),
    ],
)
def test_an_impossible_config_fails_on_every_rank(config, message):
    assert all(message in each for each in on_ranks(2, _refusal, config))


def _shard_under_another_plan(planned_as, configured_as):
    module = collection([T("user")])
    plan = recplug.plan(module, {"tables": {"user": planned_as}})
    with pytest.raises(recplug.ConfigError, match=r"table 'user' .* recplug\.plan"):
        DistributedModelParallel(module, plan=plan, sharders=recplug.sharders({"tables": {"user": configured_as}}))


@pytest.mark.parametrize(
    ("planned_as", "configured_as"),
    [
        ({"sharding": "table_wise", "rank": 0}, {"sharding": "table_wise", "rank": 1}),
        ({"sharding": "table_wise"}, {"sharding": "column_wise"}),
        ({"sharding": "data_parallel"}, {"comm": {"forward": "mx4"}}),
    ],
)
def test_a_plan_that_contradicts_the_config_is_refused(planned_as, configured_as):
    on_ranks(2, _shard_under_another_plan, planned_as, configured_as)


def test_a_model_without_tables_is_refused():
    with pytest.raises(recplug.ConfigError, match="no EmbeddingBagCollection"):
        recplug.plan(torch.nn.Linear(2, 2))


def test_a_table_too_big_for_one_rank_is_split_on_cpu():
    plan = planned([T("big", dim=16, rows=20_000_000)], {"cluster": {"memory_per_rank_gb": 1}})
    assert plan["big"].sharding_type == "row_wise"


def test_optimizer_state_counts_as_memory():
    tables, cluster = [T("t", dim=16, rows=10_000_000)], {"memory_per_rank_gb": 1}
    config = {"cluster": cluster, "tables": {"t": {"sharding": "table_wise"}}}
    assert planned(tables, config | {"optimizer": {"name": "rowwise_adagrad"}})["t"].sharding_type == "table_wise"
    with pytest.raises(recplug.ConfigError, match=r"table 't' needs 1.28 GB on a rank as table_wise.*has 0.85 GB"):
        planned(tables, config | {"optimizer": {"name": "adagrad"}})


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"sharding": "table_wise", "rank": 0}, "table 'b' does not fit in the memory left on rank 0"), ({}, "GB in all")],
)
def test_tables_that_fit_only_alone(entry, message):
    tables = [T(name, dim=16, rows=10_000_000) for name in "abc"]
    with pytest.raises(recplug.ConfigError, match=message):
        planned(tables, {"cluster": {"memory_per_rank_gb": 1}, "tables": {"*": entry}})


def test_the_planner_knows_what_mx4_saves():
    """On 2 ranks an all-reduce sends 512 bytes for each of 200 rows, and the exchange 512 or 68 twice for 512 bags."""
    cluster = {"hosts": 2, "inter_host_gbps": 1}
    for name, sharding in (("fp32", "data_parallel"), ("mx4", "table_wise")):
        config = {"cluster": cluster, "comm": {"forward": name, "backward": name}}
        plan = planned([T(each, dim=128, rows=200) for each in "ab"], config)
        assert {each.sharding_type for each in plan.values()} == {sharding}


def test_ties_do_not_depend_on_the_order_of_torchrecs_sets(monkeypatch):
    """It offers shardings in the order of a set of strings, which changes from process to process."""
    tables, offer = [T(name, dim=512, rows=10**6) for name in "abc"], EmbeddingEnumerator.enumerate

    def plans(reverse):
        def in_order(*arguments):
            options = sorted(offer(*arguments), key=lambda option: option.sharding_type, reverse=reverse)
            return sorted(options, key=lambda option: option.name)

        monkeypatch.setattr(EmbeddingEnumerator, "enumerate", in_order)
        return str(planned(tables, {"cluster": {"hosts": 2}}, 8))

    assert plans(reverse=False) == plans(reverse=True)


def test_every_optimizer_of_the_config_has_a_kernel():
    names = get_args(Optimizer.model_fields["name"].annotation)
    assert len({optimizer_params(Optimizer(name=name), "cuda")["optimizer"] for name in names}) == len(names) > 0


def test_a_row_wise_shard_and_a_replica_are_priced_by_the_ids_of_a_step():
    ranks, fp32 = World(128, 8), WireFormat()
    costs = Costs(Topology(128, "cuda", local_world_size=8), Cluster(batch_size_per_rank=1024), ranks)

    def backward_ms(sharding, rows, pooling_factor):
        sizes = ShardSizes([rows // 128] * 128 if sharding == "row_wise" else [rows], 1, 128)
        load = Load(1, True, pooling_factor, 4, "sgd", False, fp32, fp32)
        return costs.of_shard(load, sharding, "fused", sizes, sizes.rows[0])[1].bwd_comms

    # With one id a bag, a shard answers one bag in 128. With very many, it answers all, as a whole table does.
    assert backward_ms("row_wise", 2**20, 1) == pytest.approx(backward_ms("table_wise", 2**20, 1) / 128)
    assert backward_ms("row_wise", 2**20, 5000) == pytest.approx(backward_ms("table_wise", 2**20, 1))
    assert backward_ms("row_wise", 2**20, None) == pytest.approx(backward_ms("table_wise", 2**20, 1))
    # Once hardly any two ids meet, a replica's cost follows the ids and not the rows.
    assert backward_ms("data_parallel", 10**9, 1) == pytest.approx(backward_ms("data_parallel", 10**8, 1), rel=0.01)
    assert backward_ms("data_parallel", 10**9, 2) == pytest.approx(2 * backward_ms("data_parallel", 10**9, 1), rel=0.01)
