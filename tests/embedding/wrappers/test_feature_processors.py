"""Feature-processed collections train as the unsharded module does, position weights included."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist

import recplug
from tests.embedding.cases import WORLDS, cases
from tests.embedding.models import Batch
from tests.embedding.twins import T, assert_same_weights, expanded, make_batch, make_variable_batch
from tests.embedding.wrapped import processed, train_processed_beside_twin
from tests.ranks import logged_warnings, on_ranks

TABLES = (T("a", dim=128), T("b", dim=128))
ROW_WISE = {"tables": {"*": {"sharding": "row_wise"}}}


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=9)
@given(data=st.data(), kind=st.sampled_from(["collection", "dict", "custom"]))
def test_they_equal_the_unsharded_module_under_every_sharding(world_size, hosts, data, kind):
    on_ranks(world_size, train_processed_beside_twin, data.draw(cases(world_size, hosts)), kind)


class Scored(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.sparse = processed(TABLES, kind)

    def forward(self, batch):
        loss = self.sparse(batch.features).values().square().mean()
        return loss, loss.detach()


def _in_a_pipeline(kind):
    twin = copy.deepcopy(module := Scored(kind))
    model = recplug.shard(module, ROW_WISE | {"optimizer": {"lr": 2}, "dedup": True})
    positions = [each for name, each in model.named_parameters() if "position" in name]
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(positions, lr=2), torch.device("cpu"))
    batches = iter([Batch(make_batch(TABLES, 9, 2 * step + dist.get_rank())) for step in range(4)])
    optimizer = torch.optim.SGD(twin.parameters(), lr=2)
    for step in range(4):
        pipeline.progress(batches)
        optimizer.zero_grad()
        (sum(twin(Batch(make_batch(TABLES, 9, 2 * step + rank)))[0] for rank in range(2)) / 2).backward()
        optimizer.step()
    assert model.module.sparse.is_pipelined
    assert_same_weights(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["collection", "custom"])
def test_a_pipeline_never_uses_the_weights_of_the_step_before(kind):
    on_ranks(2, _in_a_pipeline, kind)


def _sent(kind, config):
    with logged_warnings() as said:
        model = recplug.shard(processed(TABLES, kind), {"tables": {"*": {"sharding": "table_wise"}}} | config)
    ids = torch.tensor([3, 4] * 100)
    model(KeyedJaggedTensor(["a", "b"], ids, lengths=torch.full([100], 2))).values().sum().backward()
    stats = recplug.wire_stats(model)
    return stats.fp32_wire_bytes / stats.wire_bytes, " ".join(said)


def test_mx4_and_dedup_reach_position_weighted_tables():
    config = {"optimizer": {}, "comm": {"forward": "mx4", "backward": "mx4"}, "dedup": False}
    assert on_ranks(2, _sent, "dict", config)[0] == (512 / 68, "")
    assert on_ranks(2, _sent, "dict", {"optimizer": {}})[0] == (50, "")


def test_another_processor_says_why_it_has_no_dedup():
    fewer, said = on_ranks(2, _sent, "custom", {"optimizer": {}, "dedup": True})[0]
    assert fewer == 1 and "is a ByIdAndPosition" in said and "not deduplicated" in said
    fewer, said = on_ranks(2, _sent, "custom", {"optimizer": {}})[0]
    assert fewer == 1 and "is a ByIdAndPosition" in said and "dedup" not in said


def _a_long_bag_on_one_rank(kind, message):
    model, length = recplug.shard(processed(TABLES, kind), ROW_WISE), 3 + dist.get_rank()
    with pytest.raises(recplug.InputError, match=message):
        model(KeyedJaggedTensor(["a", "b"], torch.arange(length), lengths=torch.tensor([0, length])))
    assert model(make_batch(TABLES, 2, 0)).values().shape == (2, 256)


def test_a_bag_with_too_many_positions_is_an_error_on_every_rank():
    on_ranks(2, _a_long_bag_on_one_rank, "dict", "feature 'b' on rank 1: a bag has 4 ids, and there are 3 position")
    on_ranks(2, _a_long_bag_on_one_rank, "custom", "on rank 1: its feature processor failed")


def _variable_batch(kind):
    twin = copy.deepcopy(module := processed(TABLES, kind))
    model, batch = recplug.shard(module, ROW_WISE), make_variable_batch(TABLES, 5, dist.get_rank())
    torch.testing.assert_close(model(batch).values(), twin(expanded(batch)).values())


@pytest.mark.parametrize("kind", ["dict", "custom"])
def test_a_variable_batch_keeps_its_inverse_indices(kind):
    on_ranks(2, _variable_batch, kind)


def _late_hook():
    model = recplug.shard(processed(TABLES, "dict"), ROW_WISE)
    model.module._feature_processors["b"].register_forward_hook(lambda *_: None)
    with pytest.raises(recplug.InputError, match="got a hook after sharding"):
        model(make_batch(TABLES, 2, 0))
    model.module._embedding_bag_collection.register_forward_hook(lambda *_: None)
    with pytest.raises(recplug.ConfigError, match="put it on the wrapper"):
        model(make_batch(TABLES, 2, 0))


def test_a_hook_that_would_not_run_is_refused():
    on_ranks(2, _late_hook)


def _from_meta():
    model = recplug.shard(processed(TABLES, device=torch.device("meta")), ROW_WISE | {"bad_ids": "drop"})
    state = recplug.full_state_dict(model)
    with torch.no_grad():
        model.module._feature_processors.position_weights["a"].copy_(torch.arange(4))
        values = model(KeyedJaggedTensor(["a", "b"], torch.tensor([1, 99, 2]), lengths=torch.tensor([3, 0]))).values()
    if state:
        assert state["_feature_processors.position_weights.a"].tolist() == [1, 1, 1, 1]
        torch.testing.assert_close(values[0, :128], 2 * state["_embedding_bag_collection.embedding_bags.a.weight"][2])


def test_a_dropped_id_leaves_the_others_their_positions():
    on_ranks(2, _from_meta)
