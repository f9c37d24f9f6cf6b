"""DynamicIds against its rules written out with dicts, and sharded against the unsharded module."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
)
from torchrec.modules.mc_modules import ManagedCollisionCollection

import recplug
from recplug.collisions.slots import held, managed_tables
from tests.checkpoint import test_managed_ids as mch
from tests.embedding.twins import T, collection, gradient_for
from tests.embedding.wrapped import dynamic, raw_batch
from tests.ranks import on_ranks

EDGES = [-(2**63), -1, 0, 2**63 - 1]
LR = 0.1


def one_table(rows=59, dim=8, **options):
    return dynamic([T("t", dim, rows)], **options)


def ids_of(model):
    return set(held(managed_tables(model)[0].module)[0].tolist())


def forward(model, ids):
    """A bag for each id, or one empty bag."""
    ids = torch.as_tensor(ids, dtype=torch.int64)
    result = model(KeyedJaggedTensor(["t"], ids, lengths=torch.tensor([1] * len(ids) or [0])))[0]
    return _values(result, ["t"])[0]


class Rules:
    """`held` and `waiting` give each id's (last step, count)."""

    def __init__(self, rows, min_count, ttl):
        self.rows, self.min_count, self.ttl = rows, min_count, ttl
        self.held, self.waiting, self.step = {}, {}, 0

    def _make_room(self, count, row_of):
        """Of the oldest ids and those in the step's sample of rows, the ones with the lowest count over age go."""
        idle = sorted((entry, raw) for raw, entry in self.held.items() if entry[0] < self.step)
        oldest = [raw for _, raw in idle[: max(count, 0)]]
        sample = {draw % (self.rows - 1) for draw in np.random.PCG64(self.step).random_raw(8 * len(oldest)).tolist()}
        ranked = sorted((n / (self.step - step), row_of[raw], raw) for (step, n), raw in idle)
        for raw in [raw for _, row, raw in ranked if raw in oldest or row in sample][: len(oldest)]:
            del self.held[raw]

    def _admit(self, table, room, new):
        for raw in sorted(new, key=lambda raw: (-new[raw], raw)):
            if len(table) == room:
                (step, _), oldest = min((entry, other) for other, entry in table.items())
                if step == self.step:
                    return
                del table[oldest]
            table[raw] = self.step, new[raw]

    def train(self, ids, row_of):
        self.step += 1
        counts = Counter(ids)
        for table in self.held, self.waiting:
            for raw in counts.keys() & table.keys():
                counts[raw] += table[raw][1]
                table[raw] = self.step, counts[raw]
        ready = {raw: count for raw, count in counts.items() if raw not in self.held and count >= self.min_count}
        self._make_room(len(self.held) + len(ready) - (self.rows - 1), row_of)
        self._admit(self.held, self.rows - 1, ready)
        self.waiting = {raw: entry for raw, entry in self.waiting.items() if raw not in self.held}
        if self.min_count > 1:
            new = {raw: count for raw, count in counts.items() if raw not in self.held and raw not in self.waiting}
            self._admit(self.waiting, 4 * self.rows, new)
        self.held = {raw: (step, n) for raw, (step, n) in self.held.items() if self.step - step < (self.ttl or 999)}


@pytest.mark.parametrize(
    ("rows", "min_count", "ttl"), [(2, 1, None), (30, 1, None), (30, 1, 3), (9, 3, None), (25, 2, 4)]
)
def test_ids_come_and_go_by_the_rules_whatever_their_order_and_across_a_load(rows, min_count, ttl):
    generator, rules = torch.Generator().manual_seed(rows), Rules(rows, min_count, ttl)
    vocabulary = torch.cat([torch.tensor(EDGES), torch.randint(-(2**62), 2**62, [200], generator=generator)])
    module, reloaded = (recplug.DynamicIds(rows, min_count, ttl) for _ in range(2))
    row_of = {}
    for step in range(200):
        ids = vocabulary[(torch.rand(step * 7 % 50, generator=generator) ** 2 * len(vocabulary)).long()]
        reloaded.load_state_dict(module.state_dict())
        found = module({"t": JaggedTensor(ids, lengths=torch.ones_like(ids))})["t"].values()
        reloaded({"t": JaggedTensor(ids.flip(0), lengths=torch.ones_like(ids))})
        rules.train(ids.tolist(), row_of)
        row_of = dict(zip(*(each.tolist() for each in module.held()), strict=True))
        assert row_of.keys() == rules.held.keys()
        assert found.tolist() == [row_of.get(raw, rows - 1) for raw in ids.tolist()]
        assert int(module.open_slots()) == rows - 1 - len(row_of)
        torch.testing.assert_close(reloaded.state_dict(), module.state_dict())
    assert module.evictions > 20


@pytest.mark.parametrize("loads", [False, True])
def test_ids_that_outlive_an_eviction_go_in_the_same_order_with_or_without_a_load(loads):
    module = recplug.DynamicIds(200)
    module.rows_of(torch.arange(10), True, copies=109 - torch.arange(10))
    module.rows_of(torch.arange(10, 199), True)
    module.rows_of(torch.arange(199, 219), True)  # looks at the first ten, and evicts rarer ones
    if loads:
        module.load_state_dict(copy.deepcopy(module.state_dict()))
    ids = module.held()[0]
    module.rows_of(torch.cat([ids[ids >= 10], torch.tensor([219])]), True)
    assert set(ids.tolist()) - set(module.held()[0].tolist()) == {9}


def test_ids_that_come_once_do_not_push_out_a_frequent_one():
    model = one_table(rows=41)
    forward(model, [-1] * 100)
    for step in range(20):
        forward(model, range(10 * step, 10 * step + 10))
    assert -1 in ids_of(model)


@pytest.mark.parametrize("arguments", [(1,), (8.0,), (8, 0), (8, True), (8, 1, 0), (8, 1, "3")], ids=str)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(recplug.ConfigError, match="whole number"):
        recplug.DynamicIds(*arguments)


@pytest.mark.parametrize("kind", ["sum", "sequence"])
@pytest.mark.parametrize("optimizer_type", [partial(torch.optim.SGD, momentum=0.9), torch.optim.Adagrad])
def test_a_new_id_inherits_nothing_and_one_without_a_row_is_zero(kind, optimizer_type):
    """The one row has had another owner, whose last gradients are still to come. A new table is the reference."""

    def trained(model, others):
        optimizer = optimizer_type(model.parameters(), lr=LR)
        if others:
            for _ in range(2):
                forward(model, others).sum().backward()
                optimizer.step()
        late = forward(model, others)
        values = forward(model, [7, 7, 8])
        assert values[0].all() and not values[2].any()
        (late.sum() + values.square().sum() + values[2].sum()).backward()
        optimizer.step()
        assert not next(model.parameters())[-1].any()
        return mch.look_up(model, torch.tensor([7, 8, 9]))

    original = one_table(2, kind=kind, min_count=2)
    expected = trained(one_table(2, kind=kind, min_count=2), [])
    assert torch.equal(trained(copy.deepcopy(original), [5, 5]), expected)
    assert expected[0].all() and not expected[1:].any() and not ids_of(original)


def test_first_vectors_follow_init_fn_and_differ():
    model = one_table(5000, 16, init_fn=torch.nn.init.xavier_normal_)
    values = forward(model, range(4000)).detach()
    assert len(values.unique(dim=0)) == 4000
    assert values.std() == pytest.approx((2 / 5016) ** 0.5, rel=0.03)
    assert (values.T.corrcoef() - torch.eye(16)).abs().max() < 0.1


def _only_training_counts(sharded):
    model = one_table(min_count=2, ttl=2)
    model = recplug.shard(model, {"optimizer": {"name": "sgd"}}) if sharded else model
    mch.look_up(model, torch.tensor([1, 1]))
    forward(model.train().requires_grad_(False), [1, 1])
    checkpoint(lambda: forward(model.requires_grad_(True), [1, 2, 2]).square(), use_reentrant=False).sum().backward()
    mch.look_up(model), forward(model.train(), [])
    before = ids_of(model)
    forward(model, [])
    return before, ids_of(model)


@pytest.mark.parametrize("sharded", [False, True])
def test_eval_a_frozen_table_and_a_recomputation_count_nothing(sharded):
    assert on_ranks(1, _only_training_counts, sharded) == [({2}, set())]


def _zero_after_loading_other_weights():
    model = recplug.shard(one_table(), {"optimizer": {"name": "sgd"}})
    state = model.state_dict()
    state["_embedding_module.embedding_bags.t.weight"].local_shards()[0].tensor.fill_(1)
    model.load_state_dict(state)
    return mch.look_up(model)


def test_loaded_weights_do_not_reach_ids_without_a_row():
    assert not torch.cat(on_ranks(2, _zero_after_loading_other_weights)).any()


def test_a_module_serves_one_table():
    inner, module = collection([T("a"), T("b")]), recplug.DynamicIds(23)
    collisions = ManagedCollisionCollection({"a": module, "b": module}, inner.embedding_bag_configs())
    with pytest.raises(recplug.ConfigError, match="'a' shares its DynamicIds"):
        ManagedCollisionEmbeddingBagCollection(inner, collisions)(raw_batch([T("a"), T("b")], 4, 0))


def test_a_served_module_takes_ids_or_refuses_them_whole():
    module = recplug.DynamicIds(4)
    rows = module.serve(torch.tensor([5, 6, 7, 5]), torch.tensor([1]))
    assert rows.tolist() == [0, 1, 2, 0]
    with pytest.raises(recplug.InputError, match="4 ids need DynamicIds of 5 rows"):
        module.serve(torch.tensor([8, 9]), torch.tensor([5]))
    assert module.serve(torch.tensor([7, 8]), torch.tensor([6, 7])).tolist() == [2, 1]
    assert [each.tolist() for each in module.held()] == [[5, 8, 7], [0, 1, 2]]


def _values(result, keys):
    result = result.wait() if hasattr(result, "wait") else result
    return [result[key] if hasattr(result, "length_per_key") else result[key].values() for key in keys]


def _joined(parts):
    keys = parts[0].keys()
    bags = [part[key] for key in keys for part in parts]
    weights = None if parts[0].weights_or_none() is None else torch.cat([each.weights() for each in bags])
    ids, lengths = torch.cat([each.values() for each in bags]), torch.cat([each.lengths() for each in bags])
    return KeyedJaggedTensor(keys, ids, weights, lengths)


class Twins:
    """The unsharded twin takes all three parts of a step's batch at once, however many ranks share them."""

    def __init__(self, kind, dedup="auto", rows=150, **options):
        self.tables = [
            T("a", 6 if kind == "sequence" else 8, rows, ("a0", "a1"), kind == "mean"),
            T("b", 6, rows + 1, mean=kind == "mean"),
        ]
        self.kind, self.config = kind, {"dedup": dedup, "optimizer": {"name": "adagrad", "lr": LR, "eps": 1e-3}}
        self.twin, self.module = dynamic(self.tables, kind, **options), dynamic(self.tables, kind, **options)
        self.optimizer = torch.optim.Adagrad(self.twin.parameters(), lr=LR, eps=1e-3)

    def train(self, steps, model=None):
        for step in steps:
            parts = [raw_batch(self.tables, 6, 3 * step + part, self.kind == "weighted") for part in range(3)]
            keys, ranks, rank = parts[0].keys(), dist.get_world_size(), dist.get_rank()
            shares = [_joined([parts[i] for i in own]) for own in torch.arange(3).tensor_split(ranks)]
            expected = _values(self.twin(_joined(parts))[0], keys)
            gradients = [gradient_for(each, 0, step) for each in expected]
            torch.autograd.backward(expected, gradients)
            self.optimizer.step(), self.optimizer.zero_grad()
            if model is not None:
                found, own = _values(model(shares[rank])[0], keys), []
                for key, values, wanted, gradient in zip(keys, found, expected, gradients, strict=True):
                    sizes = [len(each[key].values()) if self.kind == "sequence" else each.stride() for each in shares]
                    torch.testing.assert_close(values, wanted.split(sizes)[rank], rtol=1e-4, atol=1e-5)
                    own.append(gradient.split(sizes)[rank] * ranks)
                torch.autograd.backward(found, own)

    def sharded(self):
        return recplug.shard(copy.deepcopy(self.module), self.config)

    def assert_same_ids(self, model):
        if state := recplug.full_state_dict(model):
            self.module.load_state_dict(state)
            for ours, twins in zip(managed_tables(self.module), managed_tables(self.twin), strict=True):
                (ids, rows), (twin_ids, twin_rows) = held(ours.module), held(twins.module)
                assert sorted(ids.tolist()) == sorted(twin_ids.tolist())
                found, expected = state[ours.weight_key], self.twin.state_dict()[ours.weight_key]
                found, expected = found[rows[ids.argsort()]], expected[twin_rows[twin_ids.argsort()]]
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def _beside_twin(kind, dedup, min_count, ttl):
    twins = Twins(kind, dedup, min_count=min_count, ttl=ttl)
    twins.train(range(8), model := twins.sharded())
    twins.assert_same_ids(model)
    stats, module = recplug.collision_stats(model)["a"], managed_tables(twins.twin)[0].module
    assert (stats.ids, stats.evictions) == (len(module.held()[0]), module.evictions)
    assert stats.capacity == 150 - dist.get_world_size() and bool(stats.evictions) == bool(ttl)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(
    "case",
    [
        ("sum", True, 3, 2),
        ("sum", "auto", 1, None),
        ("mean", False, 2, 1),
        ("mean", True, 4, None),
        ("weighted", "auto", 2, 2),
        ("sequence", True, 3, 2),
        ("sequence", False, 1, 1),
    ],
    ids=str,
)
def test_shards_train_as_the_unsharded_module(ranks, case):
    on_ranks(ranks, _beside_twin, *case)


def _resume_at_every_step(folder):
    """The shards are full, so the order of evictions and of free rows counts too."""
    twins = Twins("sum", rows=12, min_count=2, ttl=3)
    model, resumed = twins.sharded(), twins.sharded()
    for step in range(6):
        if step % 2:
            resumed.load_state_dict(model.state_dict())
            resumed.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())
        else:
            recplug.save_checkpoint(folder, model)
            recplug.load_checkpoint(folder, resumed)
        for each in (model, resumed):
            each(raw_batch(twins.tables, 9, 10 * step + dist.get_rank()))[0].values().square().sum().backward()
        torch.testing.assert_close(recplug.full_state_dict(resumed), recplug.full_state_dict(model), rtol=0, atol=0)
    assert recplug.collision_stats(model)["a"].fullest_shard == 1


def test_a_resume_at_any_step_is_exact(tmp_path):
    on_ranks(2, _resume_at_every_step, tmp_path)


def _save(folder, plain):
    twins = Twins("sum", rows=1100, min_count=3, ttl=3, init_fn=torch.nn.init.normal_)
    twins.train(range(3), model := twins.sharded())
    if plain:
        dcp.save({"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}, checkpoint_id=folder)
    else:
        recplug.save_checkpoint(folder, model)


def _load(folder, rows, by_dcp):
    twins = Twins("sum", rows=rows, min_count=3, ttl=3, init_fn=torch.nn.init.normal_)
    twins.train(range(3))
    model = twins.sharded()
    model(raw_batch(twins.tables, 9, 99))
    if by_dcp:
        dcp.load(
            state := {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()},
            checkpoint_id=folder,
        )
        model.load_state_dict(state["model"]), model.fused_optimizer.load_state_dict(state["optimizer"])
    else:
        recplug.load_checkpoint(folder, model, grow_tables=rows > 1100, output_order=["a0", "a1", "b"])
    twins.train(range(3, 7), model)
    twins.assert_same_ids(model)


@pytest.mark.parametrize(
    ("saver", "loader", "rows", "how"),
    [
        (3, 2, 1100, "recplug"),
        (1, 3, 1100, "recplug"),
        (2, 2, 2401, "recplug"),
        (3, 1, 1200, "recplug"),
        (2, 3, 1100, "plain folder"),
        (3, 2, 1100, "dcp"),
    ],
)
def test_training_goes_on_with_other_ranks_or_more_rows(tmp_path, saver, loader, rows, how):
    on_ranks(saver, _save, tmp_path, how != "recplug")
    on_ranks(loader, _load, tmp_path, rows, how == "dcp")


def _shard_after_training():
    twins = Twins("sum", min_count=3, ttl=3)
    twins.train(range(3))
    twins.module, twins.optimizer = (
        copy.deepcopy(twins.twin),
        torch.optim.Adagrad(twins.twin.parameters(), LR, eps=1e-3),
    )
    twins.train(range(3, 7), twins.sharded())


def test_sharding_keeps_the_ids_and_their_counts():
    on_ranks(3, _shard_after_training)


def _load_mch(folder, rows, sharded):
    model = one_table(rows, min_count=2, ttl=5)
    model = mch.sharded(model, "recplug", "rowwise_adagrad") if sharded else model
    recplug.load_checkpoint(folder, model, grow_tables=True)
    loaded = mch.look_up(model)
    assert not mch.look_up(model, mch.IDS + 1).any()
    mch.train(model, step=2)
    return loaded, mch.look_up(model)


@pytest.mark.parametrize(
    ("saver", "loader", "rows"), [((2, "recplug"), 2, 59), ((3, "stock"), 2, 90), ((2, "recplug"), 0, 70)]
)
def test_a_checkpoint_of_an_mch_table_loads_with_every_value(tmp_path, saver, loader, rows):
    saved, trained_on = on_ranks(saver[0], mch._save, tmp_path, saver[1], "rowwise_adagrad")[0]
    for loaded, resumed in on_ranks(loader or 1, _load_mch, tmp_path, rows, bool(loader)):
        assert torch.equal(loaded, saved)
        if loader:
            torch.testing.assert_close(resumed, trained_on)


def test_a_state_dict_of_an_mch_table_or_another_min_count_loads():
    mch.train(source := mch.build("unsharded"))
    expected = mch.look_up(source)
    for min_count in (2, 1, 3):
        (model := one_table(min_count=min_count)).load_state_dict(source.state_dict())
        assert torch.equal(mch.look_up(model), expected)
        source = model


def _refusals(folder):
    model = recplug.shard(one_table(12), {"optimizer": {"name": "sgd"}})
    before = forward(model, [1, 2]).detach()
    with pytest.raises(recplug.InputError, match=r"managed table 't' needs \d+ rows"):
        recplug.load_checkpoint(folder, model)
    assert torch.equal(mch.look_up(model, torch.tensor([1, 2])), before)
    with pytest.raises(recplug.InputError, match="pass grow_tables=True"):
        recplug.load_checkpoint(folder, one_table(13))
    with pytest.raises(recplug.InputError, match="cannot lose rows"):
        recplug.load_checkpoint(folder, one_table(11))
    with pytest.raises(recplug.ConfigError, match="min_count"):
        recplug.shard(one_table(min_count=1 + dist.get_rank()))
    module, stock = one_table(), [ManagedCollisionEmbeddingBagCollectionSharder()]
    with pytest.raises(recplug.ConfigError, match="cannot take DynamicIds"):
        DistributedModelParallel(module, plan=recplug.plan(module), sharders=stock)


def test_what_would_lose_an_id_or_train_wrongly_is_refused(tmp_path):
    forward(full := one_table(12), range(11))
    recplug.save_checkpoint(tmp_path, full)
    on_ranks(2, _refusals, tmp_path)


def test_a_model_that_was_built_in_inference_mode_answers_outside_it():
    configs = [EmbeddingBagConfig(4, 4, "t", feature_names=["t"])]
    with torch.inference_mode():
        collisions = ManagedCollisionCollection({"t": recplug.DynamicIds(4)}, configs)
        model = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs), collisions).eval()
        next(model.parameters()).fill_(1)
    with torch.no_grad():
        assert not model(KeyedJaggedTensor(["t"], torch.tensor([7]), lengths=torch.tensor([1])))[0]["t"].any()
