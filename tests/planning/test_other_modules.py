"""Models with other modules than plain collections, some of which recplug has no sharder for."""

import copy
import logging
from unittest import mock

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerSharder
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import recplug
from recplug.config import ShardingConfig, load_config
from recplug.embedding.sharder import all_sharders
from recplug.planning import planner
from recplug.planning.planner import plan_for
from tests.embedding.twins import T, assert_same_weights, collection, make_batch
from tests.ranks import logged_warnings, on_ranks

PLAIN, PROCESSED = [T("plain")], [T("processed")]


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = collection(PLAIN)
        positions = PositionWeightedModuleCollection({"processed": 3})
        self.processed = FeatureProcessedEmbeddingBagCollection(collection(PROCESSED, weighted=True), positions)

    def forward(self, batch):
        return self.plain(batch).values().sum() + self.processed(batch).values().sum()


def _train_both():
    module = Both()
    twin = copy.deepcopy(module)
    model = recplug.shard(module, {"optimizer": {"lr": 0.5}})
    batch = make_batch(PLAIN + PROCESSED, 5, seed=0)
    batch = batch.permute([batch.keys().index(key) for key in ("plain", "processed")])
    model(batch).backward()
    twin(batch).backward()
    torch.optim.SGD([weight for name, weight in twin.named_parameters() if "embedding_bags" in name], lr=0.5).step()
    assert_same_weights(model.state_dict(), twin.state_dict())


def test_they_keep_their_weights_and_get_the_optimizer():
    on_ranks(2, _train_both)


def _placed_under_a_plan_for_other_devices():
    config = load_config({"cluster": {"hosts": 2}, "tables": {"*": {"sharding": "row_wise"}}})
    both, ours = (planner.plan_for(each, config, 2, torch.device("cuda")) for each in (Both(), collection(PLAIN)))
    assert str(ours.plan[""]["plain"].sharding_spec.shards[1].placement) == "rank:1/cuda:0"
    with mock.patch.object(planner, "plan_for", return_value=both):
        shard = recplug.shard(Both(), config)
    own_plan = DistributedModelParallel(collection(PLAIN), plan=ours, sharders=recplug.sharders(config))
    tables = [each for model in (shard, own_plan) for key, each in model.state_dict().items() if "_bags" in key]
    return [[str(part.placement) for part in table.metadata().shards_metadata] for table in tables]


def test_shards_name_their_real_devices_whoever_builds_them():
    assert on_ranks(2, _placed_under_a_plan_for_other_devices) == [[["rank:0/cpu", "rank:1/cpu"]] * 3] * 2


def _managed_collisions():
    tables = collection([T("t", rows=64)])
    torch.nn.init.ones_(tables.embedding_bags["t"].weight)
    remapper = MCHManagedCollisionModule(64, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=2)
    collisions = ManagedCollisionCollection({"t": remapper}, tables.embedding_bag_configs())
    model = recplug.shard(ManagedCollisionEmbeddingBagCollection(tables, collisions))
    pooled, _ = model(KeyedJaggedTensor(["t"], torch.tensor([10**12, 5, 7]), lengths=torch.tensor([2, 1])))
    return pooled.values()[:, 0].tolist()


def test_a_managed_collision_collection_shards_and_keeps_its_weights():
    assert on_ranks(2, _managed_collisions) == [[2, 1]] * 2


class WithTheirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, tables = collection(PLAIN), collection([T("theirs", rows=8)])
        remapper = HashZchManagedCollisionModule(8, torch.device("cpu"), 2, disable_fallback=True)
        collisions = ManagedCollisionCollection({"theirs": remapper}, tables.embedding_bag_configs())
        self.managed = ManagedCollisionEmbeddingBagCollection(tables, collisions)


def test_a_frozen_table_of_theirs_is_refused():
    with pytest.raises(recplug.ConfigError, match="table 'theirs' is frozen"):
        recplug.plan(WithTheirs().requires_grad_(False))


def test_recplug_says_so_once(caplog):
    with caplog.at_level(logging.WARNING, "recplug"):
        recplug.plan(WithTheirs(), world_size=2)
    (message,) = [record.getMessage() for record in caplog.records if record.name == "recplug"]
    assert "managed (ManagedCollisionEmbeddingBagCollection with disable_fallback)" in message


def test_a_format_for_their_table_is_refused():
    with pytest.raises(recplug.ConfigError, match="table 'theirs' cannot have a `comm`"):
        recplug.plan(WithTheirs(), {"tables": {"theirs": {"comm": {"forward": "mx4"}}}})


class Interaction(nn.Linear):
    def forward(self, pooled):
        return super().forward(pooled.values())


def _towers():
    towers = EmbeddingTowerCollection([EmbeddingTower(collection([T(name)]), Interaction(8, 2)) for name in "ab"])
    twin, batch = copy.deepcopy(towers), make_batch([T("a"), T("b")], 5, seed=0)
    with logged_warnings() as said:
        model = recplug.shard(towers, {"tables": {"*": {"sharding": "row_wise"}}, "optimizer": {}})
    torch.testing.assert_close(model(batch), twin(batch))
    assert recplug.wire_stats(model).wire_bytes > 0 and not said


def test_the_collections_inside_towers_are_recplugs():
    on_ranks(2, _towers)


def test_torchrecs_tower_sharder_gets_one_warning(caplog):
    tower, config = EmbeddingTower(collection(PLAIN), Interaction(8, 2)), ShardingConfig()
    plan_for(
        nn.Sequential(tower),
        config,
        2,
        torch.device("cuda"),
        None,
        all_sharders(config, None, [EmbeddingTowerSharder()]),
    )
    (message,) = [record.getMessage() for record in caplog.records if record.name == "recplug"]
    assert "0 (EmbeddingTower)" in message and "fp32 on the wire and no input checks" in message


def test_a_format_that_no_table_uses_is_announced(caplog):
    recplug.plan(collection(PLAIN), {"comm": {"forward": "mx4"}, "tables": {"*": {"sharding": "data_parallel"}}})
    assert "`comm` has no effect" in caplog.text
