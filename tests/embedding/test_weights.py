"""Per-sample weights get a gradient exactly when they need one."""

from dataclasses import replace

import pytest
import torch.distributed as dist

import recplug
from tests.embedding.cases import TABLES, mixed
from tests.embedding.twins import (
    Case,
    batch_of,
    collection,
    learned_weights_beside_twin,
)
from tests.ranks import on_ranks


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
    case = replace(mixed(2, backward_kernel="fbgemm"), weighted=True)
    model = recplug.shard(collection(TABLES, weighted=True), case.config)
    asked = []
    for tbe in model.module.tbes:
        tbe.module.register_forward_pre_hook(
            lambda _, args: None if args[2] is None else asked.append(int(args[3].sum()))
        )
    model(batch_of(case, dist.get_rank(), 0)).values().sum().backward()
    return set(asked)


def test_fbgemm_is_told_when_no_weight_needs_one():
    assert on_ranks(2, _features_with_gradient) == [{0}, {0}]
