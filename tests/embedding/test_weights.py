"""Per-sample weights get a gradient exactly when they need one."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import recplug
from tests.embedding.test_parity import TABLES, mixed
from tests.embedding.twins import Case, Twin, assert_same_weights, batch_of, collection, gradient_for
from tests.ranks import on_ranks


def learned_weights_beside_twin(case, learning_ranks, frozen=()):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = collection(case.tables, weighted=True)
    for name in frozen:
        module.embedding_bags[name].requires_grad_(False)
    twin = Twin(module, case)
    model = recplug.shard(module, case.config)
    batch = batch_of(case, rank, 0)
    batch.weights().requires_grad_(rank in learning_ranks)
    values = model(batch).values()
    values.backward(gradient_for(values, rank, 0))

    for peer in range(world_size):
        twin_batch = batch_of(case, peer, 0)
        twin_batch.weights().requires_grad_()
        _, expected = twin(twin_batch)
        expected.backward(gradient_for(expected, peer, 0) / world_size)
        if peer == rank and rank in learning_ranks:
            torch.testing.assert_close(batch.weights().grad, twin_batch.weights().grad * world_size)
    twin.step(model.plan.plan[""])
    assert_same_weights(model.state_dict(), twin.module.state_dict())


@pytest.mark.parametrize(("world_size", "learning_ranks"), [(1, {0}), (2, {0, 1}), (3, {1})])
def test_weights_that_need_a_gradient_get_it(world_size, learning_ranks):
    case = replace(mixed(world_size, optimizer={"lr": 0.5}), weighted=True)
    on_ranks(world_size, learned_weights_beside_twin, case, learning_ranks)


def test_on_a_rank_without_tables():
    case = Case(TABLES, {"tables": {"*": {"sharding": "table_wise", "rank": 0}}}, weighted=True)
    on_ranks(2, learned_weights_beside_twin, case, {1})


def test_through_frozen_tables():
    on_ranks(2, learned_weights_beside_twin, replace(mixed(2), weighted=True), {0, 1}, ("wide", "copied"))


def _features_with_gradient():
    case = replace(mixed(2), weighted=True)
    model = recplug.shard(collection(TABLES, weighted=True), case.config)
    asked = []
    for tbe in model.module.tbes:
        tbe.module.register_forward_pre_hook(lambda _, args: asked.append(int(args[3].sum())))
    model(batch_of(case, dist.get_rank(), 0)).values().sum().backward()
    return set(asked)


def test_fbgemm_is_told_when_no_weight_needs_one():
    assert on_ranks(2, _features_with_gradient) == [{0}, {0}]
