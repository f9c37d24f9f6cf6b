"""A managed table's ids keep their values on any number of ranks."""

import copy
import re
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
from torchrec.modules.mc_modules import DistanceLFU_EvictionPolicy, ManagedCollisionCollection

import recplug
from recplug.collisions import rehome
from recplug.collisions.slots import EMPTY
from recplug.config import load_config
from recplug.embedding.optim.arguments import optimizer_params
from recplug.utils.distributed import gather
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


def build(kind, optimizer="sgd", dim=8, pooled=True, rows=ROWS, interval=1, size=1200):
    module = managed([T("t", dim, rows)], pooled, DistanceLFU_EvictionPolicy, interval=interval, input_hash_size=size)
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


def _plain_load(folder, kind, size=2**63 - 1):
    """Stock has all these ids on rank 0, which has 29 rows for them."""
    saved, model = (build(each, "rowwise_adagrad", size=size) for each in (kind, "recplug"))
    train(saved, IDS[:20])
    train(saved, IDS[:20], 1)
    model.load_state_dict(saved.state_dict())
    model.fused_optimizer.load_state_dict(saved.fused_optimizer.state_dict())
    assert torch.equal(look_up(model, IDS[:20]), look_up(saved, IDS[:20]))
    recplug.save_checkpoint(folder, saved)
    recplug.load_checkpoint(folder, loaded := build("recplug", "rowwise_adagrad", size=size))
    for each in (saved, model, loaded):
        train(each, IDS[:20], 2)
    for each in (model, loaded):
        torch.testing.assert_close(look_up(each, IDS[:20]), look_up(saved, IDS[:20]))
        train(each, torch.arange(2000, 2020))
        assert recplug.collision_stats(each)["t"].ids == 40
    if kind == "recplug":  # whose ids stock would look for on other ranks
        with pytest.raises(AssertionError, match="cannot be built"):
            build("stock").load_state_dict(saved.state_dict())


@pytest.mark.parametrize("kind", ["stock", "recplug"])
def test_a_state_dicts_ids_keep_their_values_and_are_spread(tmp_path, kind):
    on_ranks(2, _plain_load, tmp_path, kind)


def _through_plain_dcp(folder, saves):
    model = build("recplug", "adagrad", 6)  # which is padded
    if saves:
        train(model)
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    train(model, step=1)
    return look_up(model, torch.cat([IDS, IDS + 1]))


def test_torchs_own_load_on_other_ranks_keeps_ids_and_optimizer_state(tmp_path):
    expected = on_ranks(2, _through_plain_dcp, tmp_path, True)[0]
    for world_size in (1, 3):
        torch.testing.assert_close(on_ranks(world_size, _through_plain_dcp, tmp_path, False)[0], expected)


MANY = torch.arange(0, 1200, 3)


def _fill(folder, kind):
    model = build(kind, "rowwise_adagrad", rows=60)
    train(model, MANY), train(model, MANY, 1)
    recplug.save_checkpoint(folder, model)
    dcp.save(model.state_dict(), checkpoint_id=folder / "plain")
    values, ids = look_up(model, MANY), list(metadata_by_id(state)) if (state := recplug.full_state_dict(model)) else []
    (ids,) = filter(None, gather(ids))
    train(model, torch.tensor(ids), 2)
    return values, torch.tensor(ids), look_up(model, torch.tensor(ids))


def _load_full(folder, ids):
    model = build("recplug", "rowwise_adagrad", rows=60)
    train(model)
    before = recplug.full_state_dict(model)
    with pytest.raises(recplug.InputError, match=r"table 't' needs (\d+) rows") as refusal:
        recplug.load_checkpoint(folder, model)
    torch.testing.assert_close(recplug.full_state_dict(model), before, rtol=0, atol=0)

    dcp.load(state := model.state_dict(), checkpoint_id=folder / "plain")
    model.load_state_dict(state)
    with pytest.raises(recplug.ConfigError, match=re.escape(str(refusal.value))):
        look_up(model)

    model = build("recplug", "rowwise_adagrad", rows=int(re.search(r"(\d+) rows", str(refusal.value))[1]))
    train(model, MANY + 1)
    recplug.load_checkpoint(folder, model, grow_tables=True)
    values = look_up(model, MANY)
    train(model, ids, 2)
    return values, look_up(model, ids)


def test_a_load_that_would_lose_ids_is_refused_and_the_rows_that_it_names_keep_all(tmp_path):
    saved, ids, trained_on = on_ranks(2, _fill, tmp_path, "recplug")[0]
    assert len(ids) == 58
    for loaded, resumed in on_ranks(3, _load_full, tmp_path, ids):
        assert torch.equal(loaded, saved)
        torch.testing.assert_close(resumed, trained_on)


def _load_ids(folder, ids):
    recplug.load_checkpoint(folder, model := build("recplug", rows=60), weights_only=True)
    return look_up(model, ids)


def test_a_full_table_of_stocks_loads_whole_on_its_ranks_and_on_half_as_many(tmp_path):
    saved, ids, _ = on_ranks(4, _fill, tmp_path, "stock")[0]
    assert len(ids) == 56
    for world_size in (4, 2):
        assert torch.equal(on_ranks(world_size, _load_ids, tmp_path, ids)[0], saved[ids // 3])


UNKNOWN = torch.arange(1, 1200, 100)


def _train_unknown_row(folder, kind, size):
    model = build(kind, size=size)
    train(model, IDS[:20])
    before = look_up(model, UNKNOWN)
    forward(model.eval(), UNKNOWN).backward(UNKNOWN[:, None].expand(-1, 8) / 1000)
    recplug.save_checkpoint(folder, model)
    state = recplug.full_state_dict(model)
    after = look_up(model, UNKNOWN)
    assert not torch.equal(after, before)
    return after, state


def _unknown_row(folder, size):
    recplug.load_checkpoint(folder, model := build("recplug", size=size))
    return look_up(model, UNKNOWN)


@pytest.mark.parametrize(("kind", "size"), [("recplug", 1200), ("stock", 2**63 - 1)])  # stock uses only rank 0's
def test_unknown_ids_get_one_trained_row_on_any_ranks_and_unsharded(tmp_path, kind, size):
    expected, state = on_ranks(2, _train_unknown_row, tmp_path, kind, size)[0]
    assert len(expected.unique(dim=0)) == 1
    (whole := build("unsharded", size=size)).load_state_dict(state)
    assert torch.equal(look_up(whole, UNKNOWN), expected)
    for world_size in (1, 2, 3):
        assert torch.equal(on_ranks(world_size, _unknown_row, tmp_path, size)[0], expected)


def _ten_new_ids_a_step(folder, kind, steps):
    """Saves after step 3, or else starts there, from the checkpoint or from an unsharded module."""
    model, counts = build("unsharded" if kind == "shard" else kind, rows=200, interval=4, size=0), {}
    if steps[0] > 1 and kind != "shard":
        recplug.load_checkpoint(folder, model)
    for step in steps:
        train(model, torch.arange(10) + 10 * step, step)
        if step == 3 and kind == "shard":
            model = sharded(model, "recplug")
        elif step == 3:
            recplug.save_checkpoint(folder, model, asynchronous=kind == "recplug")
        if step in (4, 7, 8) and (state := recplug.full_state_dict(model)):
            counts[step] = {raw: last for raw, (_, last) in metadata_by_id(state).items()}
    if steps[0] == 1 and kind == "recplug":
        recplug.load_checkpoint(folder, model)  # which waits for the save
    return counts


def test_ids_that_wait_for_an_eviction_get_their_rows_after_a_load(tmp_path):
    expected = {step: {raw: raw // 10 for raw in range(10, 10 + ids)} for step, ids in {4: 40, 7: 40, 8: 80}.items()}
    assert on_ranks(2, _ten_new_ids_a_step, tmp_path, "shard", range(1, 9))[0] == expected
    assert on_ranks(2, _ten_new_ids_a_step, tmp_path, "recplug", range(1, 9))[0] == expected
    for world_size, kind in [(2, "recplug"), (3, "recplug"), (2, "stock"), (1, "unsharded")]:
        assert on_ranks(world_size, _ten_new_ids_a_step, tmp_path, kind, range(4, 9))[0] == expected


def _resume(folder):
    tables = [T("t", 6, 23)]

    def run(model, steps):
        for step in steps:
            model(raw_batch(tables, 30, 10 * step + dist.get_rank()))[0].values().square().sum().backward()
        return [each.local_shards()[0].tensor.clone() for each in model.state_dict().values() if each.size(0) == 23]

    model = sharded(managed(tables, policy=DistanceLFU_EvictionPolicy, interval=2), "recplug", "adam")
    saved = run(model, range(5))
    recplug.save_checkpoint(folder, model)
    unbroken = run(model, range(5, 9))  # which also ends with ids in the history
    recplug.load_checkpoint(folder, model)
    torch.testing.assert_close(run(model, ()), saved, rtol=0, atol=0)
    torch.testing.assert_close(run(model, range(5, 9)), unbroken, rtol=0, atol=0)
    assert recplug.collision_stats(model)["t"].evictions > 0


def test_a_live_model_resumes_exactly_between_evictions(tmp_path):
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


def _shard_what_would_lose_ids():
    module = build("unsharded")
    train(module, IDS + dist.get_rank())
    with pytest.raises(recplug.ConfigError, match="different ids to managed table 't'"):
        sharded(module, "recplug")
    train(module := build("unsharded"), MANY)
    before = look_up(module, MANY)
    with pytest.raises(recplug.ConfigError, match=r"table 't' needs \d+ rows"):
        sharded(module, "recplug")
    assert torch.equal(look_up(module, MANY), before)


def test_sharding_that_would_lose_ids_is_refused():
    on_ranks(2, _shard_what_would_lose_ids)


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
