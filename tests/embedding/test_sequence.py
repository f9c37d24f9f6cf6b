"""EmbeddingCollection, alone and beside other collections."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrec.distributed import TrainPipelineSparseDist

import recplug
from tests.embedding.cases import WORLDS, cases
from tests.embedding.models import Batch, dense_optimizer
from tests.embedding.twins import (
    T,
    assert_same_weights,
    collection,
    gradient_for,
    make_batch,
    round_trip,
    sequences,
    sequences_beside_twin,
)
from tests.ranks import on_ranks


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=15)
@given(data=st.data())
def test_lossless_equals_unsharded(world_size, hosts, data):
    on_ranks(world_size, sequences_beside_twin, data.draw(cases(world_size, hosts, sequence=True)))


def _mx4(sharding):
    tables = [T("t", dim=20, rows=50)]
    module = sequences(tables)
    twin = copy.deepcopy(module)
    config = {
        "comm": {"forward": "mx4", "backward": "mx4"},
        "optimizer": {"lr": 2},
        "tables": {"t": {"sharding": sharding}},
    }
    model = recplug.shard(module, config)
    batches = [make_batch(tables, 3 + rank, rank) for rank in range(2)]
    values = model(batches[dist.get_rank()])["t"].values()
    values.backward(gradient_for(values, dist.get_rank(), 0))
    for rank, batch in enumerate(batches):
        exact = twin(batch)["t"].values()
        assert rank != dist.get_rank() or torch.equal(values, round_trip(exact.detach(), "mx4"))
        exact.backward(round_trip(gradient_for(exact, rank, 0), "mx4"))
    torch.optim.SGD(twin.parameters(), lr=1).step()
    assert_same_weights(model.state_dict(), twin.state_dict())
    assert {tbe.index_type for tbe in model.module.tbes} <= {torch.int32}


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_mx4_is_the_round_trip_of_each_row(sharding):
    on_ranks(2, _mx4, sharding)


TABLES = T("first"), T("second", dim=10), T("history", dim=6)


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.history = collection(TABLES[:1]), collection(TABLES[1:2]), sequences(TABLES[2:])
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        first, second, history = self.first(batch.features), self.second(batch.features), self.history(batch.features)
        parts = first.values(), second["second"], history["history"].values()
        loss = self.scale * sum(torch.square(part).sum() for part in parts)
        return loss, loss.detach()


def _several_collections_in_a_pipeline():
    module = Several()
    twin = copy.deepcopy(module)
    tables = {
        "first": {"sharding": "data_parallel"},
        "second": {"sharding": "column_wise"},
        "h*": {"sharding": "row_wise"},
    }
    model = recplug.shard(module, {"tables": tables})
    batches = [[Batch(make_batch(TABLES, 4 + rank, 10 * step + rank)) for rank in range(2)] for step in range(3)]
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), torch.device("cpu"))
    stream, optimizer = iter(step[dist.get_rank()] for step in batches), torch.optim.SGD(twin.parameters(), lr=0.01)
    for step in batches:
        losses = [twin(batch)[0] for batch in step]
        torch.testing.assert_close(pipeline.progress(stream), losses[dist.get_rank()])
        optimizer.zero_grad()
        (sum(losses) / 2).backward()
        optimizer.step()
    assert all(each.is_pipelined for each in model.module.children())
    assert_same_weights(model.state_dict(), twin.state_dict())


def test_several_collections_in_a_pipeline():
    on_ranks(2, _several_collections_in_a_pipeline)


def test_a_two_level_sharding_is_refused():
    with pytest.raises(recplug.ConfigError, match="table 'history' is in a EmbeddingCollection, so it cannot be grid"):
        recplug.plan(sequences(TABLES[2:]), {"tables": {"history": {"sharding": "grid"}}}, world_size=2)
