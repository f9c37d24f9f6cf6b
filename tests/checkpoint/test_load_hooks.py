"""State that writing into a state dict's tensors does not restore."""

from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.metrics.rec_metric import RecTaskInfo
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import recplug
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


def holding(value):
    twa = recplug.TWAMetric(1, 0, 1, [RecTaskInfo(name="a", tensor_name="x")])
    twa.update(predictions=None, labels=None, weights=None, required_inputs={"x": torch.tensor([value])})
    return nn.ModuleDict({"counter": Counter(value), "twa": twa})


def test_entries_that_are_copies_reach_their_module(tmp_path):
    recplug.save_checkpoint(tmp_path, holding(3))
    recplug.load_checkpoint(tmp_path, model := holding(5))
    assert model.counter.count == 3
    assert model.twa.local_compute()["twa-a|local_lifetime_twa"] == 3


def _cache_resets(folder):
    sequences = EmbeddingCollection([EmbeddingConfig(9, 6, "s", feature_names=["s"])])
    model = recplug.shard(nn.ModuleDict({"pooled": collection([T("t")]), "sequences": sequences}))
    children = dict(model.module.named_children())
    recplug.save_checkpoint(folder, model)
    with mock.patch.object(SplitTableBatchedEmbeddingBagsCodegen, "reset_cache_states") as reset:
        recplug.load_checkpoint(folder, model)
    assert dict(model.module.named_children()) == children
    return reset.call_count


def test_a_load_empties_the_tables_caches(tmp_path):
    """On a GPU, fused_uvm_caching would go on serving the rows from before the load."""
    assert on_ranks(1, _cache_resets, tmp_path) == [2]


def with_managed_collisions(seed):
    tables = collection([T("t", rows=64)], seed=seed)
    remapper = MCHManagedCollisionModule(64, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=1)
    collisions = ManagedCollisionCollection({"t": remapper}, tables.embedding_bag_configs())
    return recplug.shard(ManagedCollisionEmbeddingBagCollection(tables, collisions))


def rows_of_twenty_ids(model):
    ids = 2**58 * torch.arange(1, 21)  # on both sides of 2**62, where two ranks part them
    batch = KeyedJaggedTensor(["t"], ids, lengths=torch.ones(20, dtype=torch.int64))
    with torch.no_grad():
        return model(batch)[0].values().tolist()


def _admit_ids_and_save(folder):
    model = with_managed_collisions(seed=0)
    rows_of_twenty_ids(model)
    recplug.save_checkpoint(folder, model)
    return rows_of_twenty_ids(model.eval())


def _load_and_look_up(folder):
    model = with_managed_collisions(seed=1)
    recplug.load_checkpoint(folder, model)
    return rows_of_twenty_ids(model.eval())


@pytest.mark.parametrize("world_size", [2, 1])
def test_managed_ids_keep_their_rows(tmp_path, world_size):
    expected = on_ranks(2, _admit_ids_and_save, tmp_path)[0]
    assert on_ranks(world_size, _load_and_look_up, tmp_path) == [expected] * world_size


def _load_refused(folder):
    with pytest.raises(recplug.InputError, match=r"partly loaded.*cannot be built"):
        _load_and_look_up(folder)


def test_managed_ids_cannot_be_split_over_more_ranks(tmp_path):
    on_ranks(1, _admit_ids_and_save, tmp_path)
    on_ranks(2, _load_refused, tmp_path)
