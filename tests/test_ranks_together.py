"""Ranks that differ: in their config, or in their number of batches."""

import copy

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

import recplug
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, assert_same_weights, collection, make_batch
from tests.ranks import on_ranks

TABLE_WISE = {"tables": {"*": {"sharding": "table_wise"}}}


def _rank_1_differs(tables=None, weighted=False, config=None):
    odd = dist.get_rank() == 1
    module = collection((odd and tables) or [T("a"), T("b")], weighted and odd)
    with pytest.raises(recplug.ConfigError) as raised:
        recplug.shard(module, TABLE_WISE | ((odd and config) or {}))
    return str(raised.value)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"tables": [T("a")]}, "ranks disagree on the tables of the model"),
        ({"tables": [T("a"), T("b", rows=24)]}, "the shape of table 'b': rank 0 has (23, 8), and rank 1 (24, 8)"),
        ({"tables": [T("a"), T("b", features=("x",))]}, "the features of table 'b'"),
        ({"weighted": True}, "the pooling of table 'a': rank 0 has sum, and rank 1 weighted sum"),
        ({"config": {"comm": {"backward": "mx4"}}}, "the formats of table 'a'"),
        ({"config": {"indices": "int64"}}, "the index type of table 'a': rank 0 has int32, and rank 1 int64"),
        ({"config": {"optimizer": {"lr": 1}}}, "the optimizer of table 'a'"),
        ({"config": {"tables": {"a": {"sharding": "row_wise"}}}}, "table 'a' is table_wise in the plan"),
        ({"config": {"dedupe": True}}, "did you mean 'dedup'"),
    ],
)
def test_a_difference_is_named_on_every_rank(difference, message):
    assert all(message in each for each in on_ranks(3, _rank_1_differs, **difference))


def _own_plans():
    module = collection([T("a")])
    plan = recplug.plan(module, {"tables": {"a": {"sharding": "table_wise", "rank": dist.get_rank()}}}, world_size=2)
    with pytest.raises(recplug.ConfigError, match="ranks disagree on the placement of table 'a'"):
        DistributedModelParallel(module, plan=plan, sharders=recplug.sharders())


def test_different_plans():
    on_ranks(2, _own_plans)


def _train_in_step(counts, look_ahead):
    tables = T("a"), T("b")
    module = Model(tables)
    twin = copy.deepcopy(module)
    model = recplug.shard(module, {"tables": {"a": {"sharding": "row_wise"}, "b": {"sharding": "data_parallel"}}})
    batches = [[Batch(make_batch(tables, 3, 10 * step + rank)) for step in range(n)] for rank, n in enumerate(counts)]
    stream = recplug.in_step(batches[dist.get_rank()], lambda: Batch(make_batch(tables, 0, 0)), look_ahead=look_ahead)
    pipeline, samples = TrainPipelineSparseDist(model, dense_optimizer(model), torch.device("cpu")), []
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01)
    for step in range(max(counts)):
        samples.append(len(pipeline.progress(stream)))
        optimizer.zero_grad()
        (sum(twin(own[step])[0] for own in batches if step < len(own)) / len(counts)).backward()
        optimizer.step()
    with pytest.raises(StopIteration):
        pipeline.progress(stream)
    assert_same_weights(model.state_dict(), twin.state_dict())
    return sum(samples)


@pytest.mark.parametrize(("counts", "look_ahead"), [((5, 0, 2), 2), ((1, 4, 4), 2), ((3, 2, 1), 8), ((0, 0, 0), 1)])
def test_ranks_finish_together_and_each_sample_counts_once(counts, look_ahead):
    assert on_ranks(3, _train_in_step, counts, look_ahead) == [3 * count for count in counts]
