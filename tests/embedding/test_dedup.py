"""Each distinct bag is sent once. The property tests hold the results to the unsharded module's."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torchrec import KeyedJaggedTensor

import recplug
from recplug.kernels import dedup
from recplug.kernels.bags import Bags
from recplug.utils.arrays import ints
from tests.embedding.twins import T, collection, sequences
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
