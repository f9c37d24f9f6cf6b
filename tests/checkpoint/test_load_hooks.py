"""State that writing into a state dict's tensors does not restore."""

from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.metrics.rec_metric import RecTaskInfo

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
    assert on_ranks(1, _cache_resets, tmp_path) == [2 * 2]  # each TBE's, before the read and after it


def test_a_hook_that_refuses_says_that_the_model_is_partly_loaded(tmp_path):
    def refuse(*_):
        raise RuntimeError("not these weights")

    recplug.save_checkpoint(tmp_path, model := nn.Linear(2, 2))
    model.register_load_state_dict_post_hook(refuse)
    with pytest.raises(recplug.InputError, match=r"partly loaded.*not these weights"):
        recplug.load_checkpoint(tmp_path, model)
