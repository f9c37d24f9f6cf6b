"""Each distinct bag is sent once. The property tests hold the results to the unsharded module's."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

import recplug
from recplug.kernels import dedup
from recplug.kernels.bags import AUTO, Bags, LocalBatch
from recplug.utils import devices
from recplug.utils.arrays import ints
from tests.embedding.twins import (
    Case,
    T,
    assert_same_weights,
    collection,
    gradient_for,
    sequences,
    sequences_beside_twin,
    train_beside_twin,
)
from tests.ranks import on_ranks

ENTRY = st.tuples(st.sampled_from([0, 1, 2**32]), st.sampled_from([1.0, 2.0]))
RUNS = st.lists(st.tuples(st.lists(st.lists(ENTRY, max_size=2), max_size=12), st.booleans()), min_size=1, max_size=3)


@pytest.mark.parametrize("find", [dedup.distinct, dedup.distinct_by_sorting])
@pytest.mark.parametrize("colliding", [False, True])
@given(RUNS, st.booleans())
def test_distinct_bags(find, colliding, runs, weighted):
    old = [(run, tuple(bag if weighted else (i for i, _ in bag))) for run, (bags, _) in enumerate(runs) for bag in bags]
    entries = [entry for bags, _ in runs for bag in bags for entry in bag]
    bags = Bags(
        torch.tensor([len(bag) for _, bag in old], dtype=torch.int32),
        torch.tensor([each for each, _ in entries], dtype=torch.int64),
        torch.tensor([weight for _, weight in entries]) if weighted else None,
        ints(len(bags) for bags, _ in runs),
        ints(sum(map(len, bags)) for bags, _ in runs),
    )
    with mock.patch.object(dedup, "_MIX", 0 if colliding else dedup._MIX):  # with 0, all bags have one hash
        found = find(bags, torch.tensor([int(wanted) for _, wanted in runs]))

    places, found = found
    kept = zip(found.ids.tolist(), found.weights.tolist(), strict=True) if weighted else iter(found.ids.tolist())
    run_of_bag = np.repeat(np.arange(len(runs)), found.bag_counts)
    new = [(run, tuple(next(kept) for _ in range(n))) for run, n in zip(run_of_bag, found.lengths, strict=True)]
    assert [new[place] for place in places] == old
    assert found.id_counts.tolist() == [sum(len(bag) for run, bag in new if run == each) for each in range(len(runs))]
    if not colliding or find is dedup.distinct:
        fewest = [
            len({bag for bag in old if bag[0] == run}) if wanted else len(b) for run, (b, wanted) in enumerate(runs)
        ]
        assert found.bag_counts.tolist() == fewest


def _send_repeats(make):
    tables = {"*": {"sharding": "table_wise", "rank": 1}}
    config = {"dedup": True, "tables": {"whole": tables["*"] | {"dedup": False}} | tables}
    model = recplug.shard(make([T("once"), T("whole")]), config)
    batch = KeyedJaggedTensor(
        ["once", "whole"], torch.tensor([1, 2, 1, 2, 2, 1] * 2), lengths=torch.tensor([2, 0, 2, 0, 2] * 2)
    )
    before = batch.values().clone()
    output = model(batch).wait()
    (output.values() if make is collection else output["once"].values()).sum().backward()
    assert torch.equal(batch.values(), before)
    return recplug.wire_stats(model)


def test_bytes_of_bags():
    requester, owner = on_ranks(2, _send_repeats, collection)
    # The 5 bags are [1, 2], [] and [2, 1].
    assert (
        (requester.wire_bytes, requester.fp32_wire_bytes)
        == (owner.wire_bytes, owner.fp32_wire_bytes)
        == (8 * 32, 10 * 32)
    )
    assert (requester.id_bytes, requester.int64_id_bytes) == (4 * (3 + 4) + 4 * (5 + 6), 2 * (4 * 5 + 8 * 6))


def test_bytes_of_sequences():
    _, owner = on_ranks(2, _send_repeats, sequences)
    assert (owner.wire_bytes, owner.fp32_wire_bytes) == ((2 + 6) * 32, 12 * 32)


def _update_from_copies():
    module = collection([T("t", rows=1)])
    torch.nn.init.zeros_(module.embedding_bags["t"].weight)
    model = recplug.shard(
        module, {"dedup": True, "comm": {"backward": "mx4"}, "optimizer": {"lr": dist.get_world_size()}}
    )
    values = model(
        KeyedJaggedTensor(["t"], torch.zeros(3, dtype=torch.int64), lengths=torch.ones(3, dtype=torch.int32))
    ).values()
    values.backward(torch.tensor([[1000.0], [-999.0], [0.5]]).expand(3, 8))
    return model.module.embedding_bags["t"].weight.unique().tolist()


def test_gradients_are_summed_before_they_are_encoded():
    assert on_ranks(1, _update_from_copies) == [[-1.5]]


def _features():
    """Each has [samples, ids of a bag], and says whether `auto` should dedup it."""
    random, each = np.random.default_rng(0), np.arange(512)[:, None]
    zipf, long = random.zipf(1.1, (512, 1)) % 10**5, np.zeros((512, 30), int)
    long[:, 1:2] = each
    return [
        (each, False),
        (random.integers(10**5, size=(512, 1)), False),
        (long, False),  # whose bags differ only where the CPU's first pass does not look
        (np.maximum(each, 63), False),
        (np.maximum(each, 64), True),
        (np.maximum(each, 15)[:20], False),
        (np.maximum(each, 16)[:20], True),
        (zipf, True),
        (np.sort(zipf, axis=0), True),
        (each // 2, True),
        (each % 400 + np.arange(30), True),
        (random.integers(1000, size=(512, 1)), True),
        (random.integers(6, size=(512, 3)), True),
        (each[:, :0], True),
    ]


def _batch_of(features, weighted):
    ids = torch.from_numpy(np.concatenate(features, axis=None))
    lengths = torch.from_numpy(np.concatenate([np.full(len(each), each.shape[1], np.int32) for each in features]))
    counts = ints(map(len, features)), ints(each.size for each in features)
    return LocalBatch.plain(Bags(lengths, ids, 0.5 + ids % 3 if weighted else None, *counts))


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("weighted", [False, True])
def test_auto_dedups_the_features_with_enough_repeats(kernels, weighted):
    features, chosen = zip(*_features(), strict=True)
    batch, others = _batch_of(features, weighted), _batch_of(features[:4], weighted)
    with mock.patch.object(devices, "kernels_for", return_value=kernels):
        found = dedup.deduplicate(batch, torch.full([len(features)], AUTO))
        assert dedup.deduplicate(others, torch.full([4], AUTO)) is others
    assert found.mapped.tolist() == list(chosen)
    fewest = [
        len(set(map(tuple, each))) if wanted else len(each) for each, wanted in zip(features, chosen, strict=True)
    ]
    assert found.bags.bag_counts.tolist() == fewest
    kept = found.bags.ids.split(found.bags.lengths.tolist())
    assert torch.equal(torch.cat([kept[place] for place in found.inverse]), batch.bags.ids)
    assert not weighted or torch.equal(found.bags.weights, 0.5 + found.bags.ids % 3)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
@pytest.mark.parametrize("check", [train_beside_twin, sequences_beside_twin])
def test_the_default_equals_the_unsharded_module(check, sharding):
    """The ids of the large tables hardly repeat, and those of the small ones do, except on the rank with 3 samples."""
    tables = (
        T("a", 8, 5000, ("a", "b")),
        T("c", 8, 7, ("c", "d", "e")),
        T("f", 8, 5),
        T("g", 8, 5000),
        T("h", 8, 9, ("h", "c")),
    )
    config = {"tables": {"*": {"sharding": sharding}}, "optimizer": {"lr": 0.1}}
    on_ranks(2, check, Case(tables, config, (60, 3), variable=True))


def _send_history(sharding):
    module = sequences([T("t", rows=100, features=("history", "target", "unused"))])
    twin, rank = copy.deepcopy(module), dist.get_rank()
    model = recplug.shard(module, {"optimizer": {"lr": 2}, "tables": {"t": sharding}})

    def step(collection, rank):
        ids = torch.cat([torch.arange(30, 69), torch.arange(31, 70), torch.arange(30, 70)])
        batch = KeyedJaggedTensor(["history", "target", "unused"], ids, lengths=torch.tensor([39, 39, 40]))
        output = collection(batch)
        history, target = output["history"].values(), output["target"].values()
        squares = target.square()  # whose backward would notice a change of the matrix
        history.mul_(gradient_for(history, rank, 0))
        (history.sum() + squares.sum() + target.sum()).backward()
        return history.detach(), target.detach()

    torch.testing.assert_close(step(model, rank), [step(twin, peer) for peer in range(2)][rank])
    torch.optim.SGD(twin.parameters(), lr=1).step()
    assert_same_weights(model.state_dict(), twin.state_dict())
    return recplug.wire_stats(model)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_a_sequence_table_sends_an_id_once_for_all_its_features(sharding):
    entry = {"sharding": sharding} | ({"ranks": [0, 1]} if sharding == "column_wise" else {})
    for stats in on_ranks(2, _send_history, entry):  # a rank's rows and gradients add up to one of each id
        assert (stats.wire_bytes, stats.fp32_wire_bytes) == (40 * 32, 118 * 32)


def _update_from_features():
    module = sequences([T("t", rows=1, features=("a", "b", "c"))])
    torch.nn.init.zeros_(module.embeddings["t"].weight)
    model = recplug.shard(module, {"dedup": True, "comm": {"backward": "mx4"}, "optimizer": {"lr": 1}})
    output = model(KeyedJaggedTensor(list("abc"), torch.zeros(3).long(), lengths=torch.ones(3).int())).wait()
    gradients = [torch.full((1, 8), each) for each in (1000.0, -999.0, 0.5)]
    torch.autograd.backward([each.values() for each in output.values()], gradients)
    return model.module.embeddings["t"].weight.unique().tolist()


def test_the_features_gradients_are_summed_before_they_are_encoded():
    assert on_ranks(1, _update_from_features) == [[-1.5]]


def _update_with_clipped_gradients():
    module = collection([T("t", rows=1)])
    torch.nn.init.zeros_(module.embedding_bags["t"].weight)
    sharder = EmbeddingBagCollectionSharder({"gradient_clipping": True, "max_gradient": 1.0, "learning_rate": 1.0})
    model = recplug.shard(module, sharders=[sharder])
    (
        3 * model(KeyedJaggedTensor(["t"], torch.zeros(40).long(), lengths=torch.ones(40).int())).values()
    ).sum().backward()
    return model.module.embedding_bags["t"].weight.unique().tolist()


def test_the_default_leaves_each_bag_its_own_clipping():
    assert on_ranks(1, _update_with_clipped_gradients) == [[-40.0]]


def test_a_wrong_value_gets_the_choices():
    with pytest.raises(recplug.ConfigError, match=r"tables\.t\.dedup: should be auto, true or false, not 'often'$"):
        recplug.plan(collection([T("t")]), {"tables": {"t": {"dedup": "often"}}}, world_size=2)
