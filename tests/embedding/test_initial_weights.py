"""A sharded table starts as the unsharded one would, whatever the plan."""

import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import recplug
from recplug.embedding.lookup import initial_weights
from tests.embedding.twins import T, collection, sequences
from tests.ranks import logged_warnings, on_ranks

META = torch.device("meta")
PLANS = {
    "table_wise": {"a": {"sharding": "table_wise", "rank": 0}, "b": {"sharding": "table_wise", "rank": 1}},
    **{name: {"*": {"sharding": name}} for name in ("row_wise", "column_wise", "data_parallel")},
}


def _tables(plan, init_fn=None, block=800, whole=10**6, dim=8, seed=7):
    with mock.patch.multiple(initial_weights, BLOCK_VALUES=block, WHOLE_VALUES=whole), logged_warnings() as said:
        module = collection([T("a", dim, 1000), T("b", dim, 1000)], device=META, seed=seed, init_fn=init_fn)
        model = recplug.shard(module, {"tables": PLANS[plan], "optimizer": {}})
    return list(recplug.full_state_dict(model).values()), said, torch.rand(1).item()


@pytest.mark.parametrize(("block", "dim"), [(800, 8), (10**6, 8), (800, 10)])
def test_one_seed_gives_one_independent_table_under_every_plan(block, dim):
    found = [on_ranks(size, _tables, plan, block=block, dim=dim)[0] for plan in PLANS for size in (2, 3)]
    (a, b), said, next_draw = found[0]
    assert len(torch.cat([a, b]).unique(dim=0)) == 2000 and torch.linalg.matrix_rank(a) == dim and not said
    assert a.abs().max() <= 1000**-0.5 and a.std().item() == pytest.approx(3000**-0.5, rel=0.03)
    for tables, _, draw in found[1:]:
        assert torch.equal(tables[0], a) and torch.equal(tables[1], b) and draw == next_draw
    assert not torch.equal(on_ranks(2, _tables, "row_wise", block=block, dim=dim, seed=8)[0][0][0], a)


def _scaled_by_rows(weight):
    weight.data.copy_(torch.randn(weight.shape) / weight.size(0) ** 0.5)


def _own_generator(weight):
    nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))


def _pretrained(weight):
    weight.data.copy_(PRETRAINED)


def _zero_row(weight):
    nn.init.normal_(weight)
    weight.data[0] = 0


PRETRAINED = torch.arange(8000.0).view(1000, 8)
VALUE_BY_VALUE = [
    nn.init.xavier_uniform_,
    partial(nn.init.kaiming_uniform_, mode="fan_out"),
    partial(nn.init.kaiming_normal_, mode="fan_out"),
    partial(nn.init.trunc_normal_, a=-1, b=1),
    _scaled_by_rows,
    _own_generator,
    _pretrained,
]


@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise"])
@pytest.mark.parametrize("init_fn", VALUE_BY_VALUE)
def test_a_large_table_has_the_distribution_of_its_init_fn(plan, init_fn):
    expected = torch.empty(1000, 8)
    init_fn(expected)
    ((table, _), said, _), _ = on_ranks(2, _tables, plan, init_fn, whole=0)
    assert table.std().item() == pytest.approx(expected.std().item(), rel=0.05)
    assert len(table.unique(dim=0)) == 1000 and not said
    assert init_fn is not _pretrained or torch.equal(table, PRETRAINED)


@pytest.mark.parametrize(("plan", "whole"), [("table_wise", 0), ("row_wise", 10**6), ("column_wise", 10**6)])
def test_any_other_init_fn_runs_on_the_whole_table(plan, whole):
    ((table, _), said, _), _ = on_ranks(2, _tables, plan, nn.init.orthogonal_, whole=whole)
    torch.testing.assert_close(table.T @ table, torch.eye(8))
    ((table, _), said_too, _), _ = on_ranks(2, _tables, plan, _zero_row, whole=whole)
    assert (table == 0).all(dim=1).nonzero().tolist() == [[0]] and not said + said_too


def _too_large():
    with pytest.raises(recplug.ConfigError, match=r"table 'a' is too large.*before sharding"):
        _tables("row_wise", _zero_row, whole=0)


def test_where_the_whole_is_too_large_it_is_refused_by_name():
    on_ranks(2, _too_large)


def _failing_init():
    with pytest.raises(recplug.ConfigError, match=r"init_fn of table 'a' failed.*ZeroDivision"):
        recplug.shard(
            collection([T("a")], device=META, init_fn=lambda _: 1 / 0), {"tables": {"a": PLANS["table_wise"]["a"]}}
        )


def test_an_init_fn_that_fails_on_one_rank_is_named_on_all():
    on_ranks(2, _failing_init)


def _pretrained_beside_meta(plan):
    module = EmbeddingBagCollection([EmbeddingBagConfig(1000, 6, name) for name in "ab"], device=META)
    module.embedding_bags["a"].weight = nn.Parameter(torch.full((1000, 6), 7.0))
    return recplug.full_state_dict(recplug.shard(module, {"tables": PLANS[plan]}))


@pytest.mark.parametrize("plan", PLANS)
def test_weights_that_exist_are_kept_table_by_table(plan):
    state, elsewhere = on_ranks(2, _pretrained_beside_meta, plan)
    assert (state["embedding_bags.a.weight"] == 7).all() and 0 < state["embedding_bags.b.weight"].abs().max() < 0.04
    assert elsewhere == {}


def _two_collections():
    torch.manual_seed(dist.get_rank())
    model = nn.ModuleList([sequences([T("a")]).to(META), sequences([T("a")]).to(META)])
    model = recplug.shard(model, {"tables": PLANS["row_wise"]})
    before = recplug.full_state_dict(model)
    model.module[0].reset_parameters()
    return [*before.values(), *recplug.full_state_dict(model).values()]


def test_collections_are_independent_and_can_be_reset():
    first, second, reset, kept = on_ranks(2, _two_collections)[0]
    assert len(torch.cat([first, second, reset]).unique(dim=0)) == 3 * 23 and torch.equal(second, kept)


def _from_a_shared_stream(kind, block):
    generator = torch.Generator().manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    init_fn = {
        "torch": partial(nn.init.normal_, generator=generator),
        "numpy": lambda weight: weight.data.copy_(torch.from_numpy(np.random.randn(*weight.shape))),
        "python": lambda weight: weight.data.fill_(random.random()),
    }[kind]
    return _tables("table_wise", init_fn, block=block)[0]


@pytest.mark.parametrize(("kind", "block"), [("torch", 800), ("torch", 10**6), ("numpy", 800), ("python", 10**6)])
def test_a_stream_of_the_users_gives_independent_tables(kind, block):
    a, b = on_ranks(2, _from_a_shared_stream, kind, block)[0]
    assert not (a == b).any()


SHARED = np.random.default_rng(0)


def _from_a_global(weight):
    weight.data.copy_(torch.from_numpy(SHARED.random(weight.shape)))


def _from_a_generator_object(kind, plan):
    def draw(weight, source):
        weight.data.copy_(torch.tensor([source.random() for _ in range(8000)]).view(1000, 8))

    own = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState}.get(kind, random.Random)(0)
    return _tables(plan, _from_a_global if kind == "global" else lambda weight: draw(weight, own))[0]


@pytest.mark.parametrize("kind", ["Generator", "RandomState", "Random", "global"])
def test_a_shared_generator_object_gives_independent_tables_under_any_plan(kind):
    (a, b), others = (on_ranks(2, _from_a_generator_object, kind, plan)[0] for plan in ("table_wise", "row_wise"))
    assert not (a == b).any() and a.mean().item() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(others, [a, b], rtol=0, atol=0)


def _assigned(weight):
    if not weight.is_meta:
        weight.data = PRETRAINED.clone()


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("block", [800, 10**6])
def test_an_init_fn_may_assign_to_data(plan, block):
    assert torch.equal(on_ranks(2, _tables, plan, _assigned, block=block)[0][0][0], PRETRAINED)


def _around_one_vector(weight):
    weight.data.normal_(0, 0.01).add_(torch.randn(8, device=weight.device))


def test_a_draw_that_all_rows_share_is_made_once():
    assert on_ranks(2, _tables, "row_wise", _around_one_vector)[0][0][0].std(dim=0).max() < 0.012
