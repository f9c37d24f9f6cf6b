"""Ids are checked, then narrowed."""

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

import recplug
from tests.embedding.cases import KERNELS, TABLES, mixed
from tests.embedding.twins import T, collection, make_batch
from tests.ranks import on_ranks


def _types_in_tbes(indices, kernel):
    model = recplug.shard(collection(TABLES), mixed(2, indices=indices, backward_kernel=kernel).config)
    seen = set()
    for tbe in model.module.tbes:
        tbe.forward = lambda bags, look_up=tbe.forward: (
            seen.update((bags.ids.dtype, bags.offsets.dtype)) or look_up(bags)
        )
    batch = make_batch(TABLES, 4, seed=0)
    assert batch.values().dtype == torch.int64
    model(batch).wait()
    stats = recplug.wire_stats(model)
    return seen, stats.id_bytes < stats.int64_id_bytes


@pytest.mark.parametrize(("indices", "dtype"), [("auto", torch.int32), ("int32", torch.int32), ("int64", torch.int64)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_ids_travel_and_reach_the_tbe_in_the_index_type(indices, dtype, kernel):
    assert on_ranks(2, _types_in_tbes, indices, kernel) == [({dtype}, dtype == torch.int32)] * 2


def _bad_id(bad):
    model = recplug.shard(collection([T("user", rows=10), T("item", rows=100)]))
    ids = torch.tensor([99, 50, 9, bad if dist.get_rank() == 1 else 0])
    with pytest.raises(recplug.InputError) as raised:
        model(KeyedJaggedTensor(["item", "user"], ids, lengths=torch.ones(4, dtype=torch.int32)))
    return str(raised.value)


@pytest.mark.parametrize("bad", [10, -1, 2**32 + 5, -(2**63)])
def test_an_id_out_of_range_is_named_on_every_rank(bad):
    for message in on_ranks(2, _bad_id, bad):
        assert message.startswith(f"feature 'user' on rank 1: id {bad} is outside table 'user' (10 rows)")
