"""A managed table's ids keep their values on any number of ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    LFU_EvictionPolicy,
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
)

import recplug
from recplug.collisions import rehome
from recplug.collisions.slots import EMPTY
from recplug.config import load_config
from recplug.embedding.lookup.optimizers import optimizer_params
from tests.embedding.twins import T, collection
from tests.embedding.wrapped import managed, raw_batch
from tests.ranks import logged_warnings, on_ranks

ROWS = 59  # uneven on 2, 3 and 4 ranks
IDS = torch.tensor([*range(5, 1200, 50), -3, -8, 2**62 + 1, 2**40 + 2])  # by range, and by remainder
SLOTS = "_managed_collision_collection._managed_collision_modules.t."


class OwnSharder(ManagedCollisionEmbeddingBagCollectionSharder):
    """recplug.shard leaves a module to a sharder of the user's own."""

    def sharding_types(self, compute_device_type):
        return ["row_wise"]


def build(kind, optimizer="sgd", dim=8, pooled=True, policy=DistanceLFU_EvictionPolicy):
    module = managed([T("t", dim, ROWS)], pooled, policy, interval=1, input_hash_size=1200)
    return module if kind == "unsharded" else sharded(module, kind, optimizer)


def sharded(module, kind, optimizer="sgd"):
    config = {"optimizer": {"name": optimizer, "lr": 0.1}}
    if kind == "recplug":
        return recplug.shard(module, config)
    inner = EmbeddingBagCollectionSharder(optimizer_params(load_config(config).optimizer, "cuda"))
    if kind == "own sharder":
        model = recplug.shard(module, sharders=[OwnSharder(inner)])
    else:
        model = DistributedModelParallel(module, plan=recplug.plan(module), sharders=[OwnSharder(inner)])
    model.module._evict = lambda *_: None  # it resets optimizer state only on CUDA, and these rows are new anyway
    return model


def forward(model, ids):
    result = model(KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids)))[0]
    return (result if hasattr(result, "length_per_key") else result["t"]).values()


def look_up(model, ids=IDS):
    with torch.no_grad():
        return forward(model.eval(), ids)


def train(model, ids=IDS, step=0):
    """Each id has a gradient of its own, which is the same on any number of ranks."""
    values = forward(model.train(), ids)
    ranks = dist.get_world_size() if isinstance(model, DistributedModelParallel) else 0
    values.backward(torch.sin((ids[:, None] % 997 + step) * torch.arange(1.0, values.size(1) + 1)))
    if not ranks:
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()


def metadata_by_id(state):
    columns = (state[f"{SLOTS}_mch_{name}"].tolist() for name in ("sorted_raw_ids", "counts", "last_access_iter"))
    return {raw: rest for raw, *rest in zip(*columns, strict=True) if raw != EMPTY}


def _save(folder, kind, *options):
    model = build(kind, *options)
    train(model), train(model, IDS[::2], 1)
    recplug.save_checkpoint(folder, model)
    saved = look_up(model)
    train(model, step=2)
    return saved, look_up(model)


def _load(folder, kind, *options):
    model = build(kind, *options)
    train(model, IDS + 1)
    with logged_warnings() as said, mock.patch.object(rehome, "BLOCK_VALUES", 100):
        recplug.load_checkpoint(folder, model)
    assert said == []
    loaded, state = look_up(model), recplug.full_state_dict(model)
    train(model, step=2)
    return loaded, look_up(model), state


@pytest.mark.parametrize(
    ("saver", "loader", "options"),
    [
        ((1, "recplug"), (4, "recplug"), ("adam", 6)),
        ((4, "recplug"), (3, "recplug"), ("rowwise_adagrad", 6)),
        ((2, "recplug"), (3, "recplug"), ("adam", 6, False)),
        ((3, "recplug"), (1, "recplug"), ("rowwise_adagrad", 6, False)),
        ((3, "stock"), (2, "recplug"), ("rowwise_adagrad",)),
        ((2, "recplug"), (4, "stock"), ("rowwise_adagrad",)),
        ((1, "unsharded"), (3, "recplug"), ()),
        ((3, "recplug"), (2, "unsharded"), ()),
    ],
    ids=str,
)
def test_ids_keep_their_weights_and_optimizer_state(tmp_path, saver, loader, options):
    saved, trained_on = on_ranks(saver[0], _save, tmp_path, saver[1], *options)[0]
    results = on_ranks(loader[0], _load, tmp_path, loader[1], *options)
    assert len(saved.unique(dim=0)) == len(IDS)
    for loaded, resumed, _ in results:
        assert torch.equal(loaded, saved)
        torch.testing.assert_close(resumed, trained_on)
    copies = saver[0]  # each rank has sent every id
    expected = {raw: [copies, 1] if index % 2 else [2 * copies, 2] for index, raw in enumerate(IDS.tolist())}
    assert metadata_by_id(results[0][2]) == expected


def _stock_managed(folder):
    model = build("stock", "rowwise_adagrad")
    train(model)
    dcp.save({"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}, checkpoint_id=folder)
    train(model, step=2)
    return look_up(model)


def test_managed_ids_keep_their_weights_and_state_from_a_plain_folder(tmp_path):
    expected = on_ranks(2, _stock_managed, tmp_path)[0]
    for _, resumed, _ in on_ranks(3, _load, tmp_path, "recplug", "rowwise_adagrad"):
        torch.testing.assert_close(resumed, expected)


def _crowd(folder, policy):
    """Twenty ids that all belong to the first of 4 ranks. The later in the list, the more often and lately seen."""
    model, ids = build("unsharded", policy=policy), torch.arange(20) * 7 % 20
    for step in range(20):
        train(model, ids[step:], step)
    recplug.save_checkpoint(folder, model)
    return ids, look_up(model, ids), look_up(model, torch.tensor([100]))


def _load_crowd(folder, policy, ids):
    model = build("recplug", policy=policy)
    with logged_warnings() as said:
        recplug.load_checkpoint(folder, model)
    return look_up(model, ids), said


@pytest.mark.parametrize("policy", [LFU_EvictionPolicy, LRU_EvictionPolicy, DistanceLFU_EvictionPolicy])
def test_the_policy_evicts_what_does_not_fit_and_a_warning_counts_it(tmp_path, policy):
    ids, saved, unknown = _crowd(tmp_path, policy)
    for loaded, (warning,) in on_ranks(4, _load_crowd, tmp_path, policy, ids):
        assert torch.equal(loaded, torch.cat([unknown.expand(6, -1), saved[6:]]))  # 15 rows, less that for unknown ids
        assert "6 from _embedding_module.embedding_bags.t." in warning


def _unknown_rows(folder, known):
    model, unknown = build("recplug"), torch.tensor([1, 599, 601, 1199])
    if known is None:
        recplug.load_checkpoint(folder, model)
    else:
        train(model, known)
        forward(model.eval(), unknown).backward(unknown[:, None].expand(-1, 8).float())
        recplug.save_checkpoint(folder, model)
    return look_up(model, unknown)


@pytest.mark.parametrize(("world_size", "sources"), [(4, [0, 1, 2, 3]), (1, [0, 0, 0, 0])])
def test_unknown_ids_get_the_row_that_served_ids_like_them(tmp_path, world_size, sources):
    saved = on_ranks(2, _unknown_rows, tmp_path, torch.tensor([5, 6, 700]))[0]
    assert not torch.equal(saved[0], saved[3])
    assert torch.equal(on_ranks(world_size, _unknown_rows, tmp_path, None)[0], saved[sources])


def _resume(folder):
    tables = [T("t", 6, 23)]

    def run(model, steps):
        for step in steps:
            model(raw_batch(tables, 30, 10 * step + dist.get_rank()))[0].values().square().sum().backward()
        return [each.local_shards()[0].tensor.clone() for each in model.state_dict().values() if each.size(0) == 23]

    model = sharded(managed(tables, policy=DistanceLFU_EvictionPolicy, interval=2), "recplug", "adam")
    saved = run(model, range(4))
    recplug.save_checkpoint(folder, model)
    unbroken = run(model, range(4, 9))  # which ends with ids in the history
    recplug.load_checkpoint(folder, model)
    torch.testing.assert_close(run(model, ()), saved, rtol=0, atol=0)
    torch.testing.assert_close(run(model, range(4, 9)), unbroken, rtol=0, atol=0)
    assert recplug.collision_stats(model)["t"].evictions > 0


def test_a_live_model_resumes_exactly_from_an_eviction(tmp_path):
    on_ranks(3, _resume, tmp_path)


def _shard_and_gather(kind, *options):
    module = build("unsharded", "sgd", *options)
    train(module), train(module, IDS[::2], 1)
    ids = torch.cat([IDS, IDS + 1])
    expected, metadata = look_up(module, ids), metadata_by_id(module.state_dict())
    model = sharded(module, kind)
    assert torch.equal(look_up(model, ids), expected)
    if state := recplug.full_state_dict(model):
        assert metadata_by_id(state) == metadata
    train(model, step=2)
    expected = look_up(model)
    if state := recplug.full_state_dict(model):
        (whole := build("unsharded", "sgd", *options)).load_state_dict(state)
        assert torch.equal(look_up(whole), expected)
        train(whole, torch.arange(2000, 2000 + ROWS - 1 - len(IDS)))  # as many as there are free rows
        assert len(metadata_by_id(whole.state_dict())) == ROWS - 1
        assert torch.equal(look_up(whole), expected)


@pytest.mark.parametrize(
    ("world_size", "kind", "options"),
    [(1, "recplug", ()), (3, "recplug", (6,)), (4, "recplug", (6, False)), (2, "own sharder", ())],
)
def test_ids_survive_shard_and_full_state_dict(world_size, kind, options):
    on_ranks(world_size, _shard_and_gather, kind, *options)


def _shard_after_other_batches():
    """Both ranks have all ids of `IDS`, and in other rows."""
    module = build("unsharded")
    train(module, 2000 + torch.arange(25 * (1 - dist.get_rank()) + 1))
    train(module)
    with logged_warnings() as said:
        state = recplug.full_state_dict(sharded(module, "recplug"))
    return said, state.get(f"{SLOTS}_mch_sorted_raw_ids"), state.get(f"{SLOTS}_mch_remapped_ids_mapping")


def test_ranks_that_have_admitted_other_ids_get_a_warning_and_one_row_an_id():
    (warning,), ids, rows = on_ranks(2, _shard_after_other_batches)[0]
    assert "other ids to table 't'" in warning
    assert (known := ids[ids != EMPTY].tolist()) == sorted(set(known)) != []
    assert sorted(rows.tolist()) == list(range(ROWS))


def test_segments_that_torchrecs_own_load_has_left_behind_are_not_believed(tmp_path):
    model, ids = build("unsharded"), torch.cat([IDS, IDS + 1])
    train(model, torch.cat([IDS, IDS + 2]))
    model.state_dict()[f"{SLOTS}_output_segments_tensor"][:3] = torch.tensor([0, 30, ROWS])
    recplug.save_checkpoint(tmp_path, model)
    recplug.load_checkpoint(tmp_path, loaded := build("unsharded"))
    assert torch.equal(look_up(loaded, ids), look_up(model, ids))


def hash_zch(seed):
    inner = collection([T("t", rows=240)], seed=seed)
    modules = {"t": HashZchManagedCollisionModule(240, torch.device("cpu"), 12)}
    collisions = ManagedCollisionCollection(modules, inner.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(inner, collisions, return_remapped_features=True)


def _hash_zch(folder, module):
    model = recplug.shard(module or hash_zch(seed=1))
    (recplug.save_checkpoint if module else recplug.load_checkpoint)(folder, model)
    return look_up(model)


def test_hash_zch_tables_load_as_they_are(tmp_path):
    """FBGEMM admits ids only on CUDA, so these are written where a collision would have put them."""
    module = hash_zch(seed=0).eval()
    first_tries = module(KeyedJaggedTensor(["t"], IDS, lengths=torch.ones_like(IDS)))[1].values()
    identities, without = module.state_dict()[f"{SLOTS}_hash_zch_identities"], look_up(module)
    identities[first_tries // 20 * 20 + (first_tries + 1) % 20, 0] = IDS
    identities[first_tries, 0] = 1
    expected = look_up(module)
    assert (expected != without).any(1).sum() > len(IDS) // 2
    assert torch.equal(on_ranks(2, _hash_zch, tmp_path, copy.deepcopy(module))[0], expected)
    for world_size in (1, 3, 4):
        assert torch.equal(on_ranks(world_size, _hash_zch, tmp_path, None)[0], expected)
