"""Cases with values worked out by hand, in which stock TorchRec goes wrong."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingPlan, ShardMetadata

import recplug
from recplug.config import load_config
from recplug.embedding.input.input_dist import Bucketizer
from recplug.embedding.layout import Layout
from recplug.embedding.resolve import resolve
from recplug.kernels.bags import Bags
from tests.embedding.twins import T, assert_same_state, collection, local_parts, make_batch
from tests.ranks import on_ranks

SHARDINGS = ["table_wise", "column_wise", "row_wise", "table_row_wise", "table_column_wise", "grid", "data_parallel"]


def filled(tables, value, entries, weighted=False, **config):
    module = collection(tables, weighted)
    for weight in module.parameters():
        torch.nn.init.constant_(weight, value)
    placed = {table.name: {"sharding": entry} for table, entry in zip(tables, entries, strict=True)}
    return recplug.shard(module, {"cluster": {"hosts": 2}, "tables": placed, **config})


def bags_of_four(tables, weights=None):
    ids = torch.tensor([0, 7, 15, 22]).repeat(len(tables))
    weights = weights and torch.tensor(weights).repeat(len(tables))
    return KeyedJaggedTensor([table.name for table in tables], ids, weights, torch.full([len(tables)], 4))


def _pooled_ones(sharding, weights):
    tables = T("sum"), T("mean", mean=True), T("other_mean", mean=True)
    model = filled(tables, 1, ["table_wise", "table_wise", sharding], weighted=weights is not None)
    return [part.unique().tolist() for part in model(bags_of_four(tables, weights)).to_dict().values()]


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_mean_divides_by_the_bags_length(sharding):
    assert on_ranks(4, _pooled_ones, sharding, None) == [[[4], [1], [1]]] * 4
    assert on_ranks(4, _pooled_ones, sharding, [1.0, 2.0, 3.0, 6.0]) == [[[12], [3], [3]]] * 4


def _one_id(sharding, name, value):
    model = filled([T("t", dim=128)], value, [sharding], comm={"forward": name, "backward": name})
    values = model(KeyedJaggedTensor(["t"], torch.tensor([20]), lengths=torch.tensor([1]))).values()
    values.sum().backward()
    return values.unique().tolist(), recplug.wire_stats(model)


@pytest.mark.parametrize("sharding", ["row_wise", "table_row_wise", "grid"])
@pytest.mark.parametrize(
    ("name", "value", "arrives"), [("mx4", 1.1, 1), ("bf16", 1e5, 99840), ("fp16", 1e5, torch.inf), ("fp32", 1e5, 1e5)]
)
def test_split_rows_travel_in_the_format_asked_for(sharding, name, value, arrives):
    assert [values for values, _ in on_ranks(4, _one_id, sharding, name, value)] == [[arrives]] * 4


def test_only_the_shard_of_a_row_wise_id_answers():
    """It answers three ranks, and each of those sends it one gradient."""
    found = [(stats.wire_bytes, stats.fp32_wire_bytes) for _, stats in on_ranks(4, _one_id, "row_wise", "mx4", 1.0)]
    assert sorted(found) == [(68, 2 * 3 * 512)] * 3 + [(3 * 68, 2 * 3 * 512)]


def test_only_sums_leave_a_host():
    sent = sorted(stats.wire_bytes for _, stats in on_ranks(4, _one_id, "table_row_wise", "mx4", 1.0))
    # The id's owner sends its neighbour 2 partial sums in fp32, and gets 2 gradients. Each sends the other host a sum.
    assert sent == [68, 68, 2 * 512 + 68, 2 * 512 + 68]


def test_ids_past_int32_find_their_shard():
    module, config = (
        collection([T("t", dim=4, rows=5 * 10**9)], device=torch.device("meta")),
        load_config({"tables": {"t": {"sharding": "row_wise"}}}),
    )
    resolved = resolve(module, recplug.plan(module, config, world_size=4).plan[""], config, None, "cpu")
    assert resolved.index_types["t"].dtype == torch.int64
    splitter = Bucketizer(Layout(list(resolved.tables.values()), 4).outputs, [0], torch.device("cpu"))
    split = splitter.split_bags(Bags.of_one(torch.tensor([2**32 + 5]), torch.tensor([1]).numpy())).bags
    assert (split.id_counts.tolist(), split.ids.tolist()) == ([0, 0, 0, 1], [2**32 + 5 - 3_750_000_000])


def _uneven_rows():
    tables = [T("t", dim=10, mean=True)]
    module = collection(tables)
    batch = make_batch(tables, 5, dist.get_rank())
    expected = module(batch).values()
    shards = [ShardMetadata([0, 0], [5, 10], "rank:0/cpu"), ShardMetadata([5, 0], [18, 10], "rank:1/cpu")]
    placements = {"t": ParameterSharding("row_wise", "fused", [0, 1], EnumerableShardingSpec(shards))}
    model = DistributedModelParallel(module, plan=ShardingPlan({"": placements}), sharders=recplug.sharders())
    torch.testing.assert_close(model(batch).values(), expected)


def test_a_plan_of_ones_own_with_uneven_rows():
    on_ranks(2, _uneven_rows)


def _column_shards():
    model = recplug.shard(collection([T("t", dim=12)]), {"tables": {"t": {"sharding": "column_wise", "ranks": [1, 0]}}})
    return [(place[1], part.shape) for part, place in local_parts(model.state_dict()["embedding_bags.t.weight"])]


def test_dim_12_lands_on_both_ranks():
    assert on_ranks(2, _column_shards) == [[(slice(6, 12), (23, 6))], [(slice(0, 6), (23, 6))]]


def _padded_step(sharding):
    module, config = (
        collection([T("t", dim=10, rows=2)], data_type=DataType.FP16, init_fn=lambda w: w.data.copy_(torch.ones(10))),
        {"tables": {"t": {"sharding": sharding}}},
    )
    params = {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "weight_decay": 0.25,
        "weight_decay_mode": WeightDecayMode.DECOUPLE,
    }
    model = DistributedModelParallel(
        module, plan=recplug.plan(module, config), sharders=[recplug.RecplugSharder(config, params)]
    )
    for group in model.fused_optimizer.param_groups:  # as a scheduler does
        group["lr"] = 0.5
    model.fused_optimizer.step()
    (3 * model(KeyedJaggedTensor(["t"], torch.tensor([0]), lengths=torch.tensor([1]))).values()).sum().backward()
    ((weight, _),) = local_parts(model.state_dict()["embedding_bags.t.weight"])
    ((state, _),) = local_parts(model.fused_optimizer.state_dict()["state"]["embedding_bags.t.weight"]["t.momentum1"])
    assert model.module.embedding_bags["t"].weight.shape == (2, 10)
    return weight[0].tolist(), state[0].item()


@pytest.mark.parametrize("sharding", ["table_wise", "data_parallel"])
def test_padding_changes_neither_update_nor_state(sharding):
    ((weight, state),) = on_ranks(1, _padded_step, sharding)
    assert (weight, state) == (pytest.approx([1 - 0.5 * 0.25 - 0.5 * 3 / 3] * 10, abs=1e-3), pytest.approx(9, rel=1e-3))


def _padded_round_trip(folder):
    tables = T("split", dim=9), T("rows", dim=1), T("whole", dim=10), T("copied", dim=10)
    entries = {
        "split": {"sharding": "column_wise", "ranks": [0, 1, 0]},
        "rows": {"sharding": "row_wise"},
        "whole": {"sharding": "table_wise", "rank": 1},
        "copied": {"sharding": "data_parallel"},
    }
    config = {"optimizer": {"name": "adagrad", "lr": 0.1}, "tables": entries}
    saved, copied, restored = (recplug.shard(collection(tables, seed=seed), config) for seed in range(3))

    def step(model, seed):
        model(make_batch(tables, 6, seed + dist.get_rank())).values().square().sum().backward()

    def state(model):
        return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}

    step(saved, 0)
    copied.load_state_dict(saved.state_dict())
    copied.fused_optimizer.load_state_dict(saved.fused_optimizer.state_dict())
    dcp.save(state(saved), checkpoint_id=folder)
    dcp.load(state(restored), checkpoint_id=folder)
    assert state(saved)["optimizer"]["state"]["embedding_bags.split.weight"]["split.momentum1"].size() == (23, 9)
    for model in (saved, copied, restored):
        step(model, 10)
    for model in (copied, restored):
        assert_same_state(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_padded_tables_save_and_load(tmp_path):
    on_ranks(2, _padded_round_trip, tmp_path)


def _bad_variable_batch(inverse):
    model = recplug.shard(collection([T("a"), T("b")]))
    ids, lengths = torch.arange(3), torch.ones(3, dtype=torch.int32)
    with pytest.raises(recplug.InputError) as raised:
        model(
            KeyedJaggedTensor(
                ["a", "b"], ids, None, lengths, stride_per_key_per_rank=[[1], [2]], inverse_indices=inverse
            )
        )
    return str(raised.value)


@pytest.mark.parametrize(
    ("inverse", "message"),
    [
        (None, "needs inverse_indices"),
        ((["a"], torch.zeros(1, 2, dtype=torch.int64)), "feature 'b' on rank 0: it is not among the batch's inverse"),
        ((["b", "a"], torch.tensor([[0, 1], [0, 1]])), "feature 'a' on rank 0: inverse index 1 is outside its 1 bags"),
    ],
)
def test_a_bad_variable_batch_is_named(inverse, message):
    assert message in on_ranks(1, _bad_variable_batch, inverse)[0]
