"""Updates of tables with `DynamicIds`, over a month with a kill and a resume."""

import os
import signal
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed.model_tracker.trackers.raw_id_tracker import RawIdTracker
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import recplug
from tests.docs.pages import PAGES, ROOT
from tests.embedding.models import dense_optimizer
from tests.ranks import on_ranks
from tests.serving.models import manifest, written

USERS, ITEMS = "users._embedding_module.embedding_bags.user.weight", "items._embedding_module.embeddings.item.weight"


class Shop(nn.Module):
    """Users go when they are stale, and items because their table is full."""

    def __init__(self, seed=0, item_rows=24, user_ids=None):
        super().__init__()
        torch.manual_seed(seed)
        users, items = [EmbeddingBagConfig(90, 6, "user")], [EmbeddingConfig(item_rows, 8, "item")]
        user_ids = user_ids or recplug.DynamicIds(90, min_count=2, ttl=3)
        self.users = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(users), ManagedCollisionCollection({"user": user_ids}, users)
        )
        self.items = ManagedCollisionEmbeddingCollection(
            EmbeddingCollection(items), ManagedCollisionCollection({"item": recplug.DynamicIds(item_rows)}, items)
        )
        self.over = nn.Linear(14, 1)

    def forward(self, ids):
        users, items = (KeyedJaggedTensor([key], ids, lengths=torch.ones_like(ids)) for key in ("user", "item"))
        return self.over(torch.cat([self.users(users)[0].values(), self.items(items)[0]["item"].values()], dim=1))


def _raw(numbers):
    return (numbers - 40) * 2**55


EVERY_ID = _raw(torch.arange(150))


def _train(model, day, rank=0):
    optimizer = dense_optimizer(model)
    optimizer.zero_grad()
    ids = _raw(4 * day + torch.randint(20, [10], generator=torch.Generator().manual_seed(2 * day + rank)))
    (model.train()(ids) - 1).square().sum().backward()
    optimizer.step()


def _sharded():
    return recplug.shard(Shop(), {"optimizer": {"name": "rowwise_adagrad", "lr": 0.1}})


def _die(_):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


_trainer = []


def _day(folder, day, dies=False):
    """A new process resumes from the last checkpoint. Returns the update's number and the trainer's predictions."""
    if not _trainer or day == 1:
        _trainer[:] = [_sharded()]
        if day > 1:
            recplug.load_checkpoint(folder / "checkpoint", _trainer[0])
    (model,) = _trainer
    _train(model, day, dist.get_rank())
    if dies:  # once it has written its file
        patch("recplug.serving.publish.sync", _die).start()
    number = recplug.publish(folder / "updates", model)
    if day == 10:
        recplug.save_checkpoint(folder / "checkpoint", model)
    return number, model.eval()(EVERY_ID).detach()


def test_a_served_copy_predicts_as_the_trainer_on_each_of_30_days_with_a_kill(tmp_path):
    served, after, updates, expected = Shop(seed=1).eval(), None, tmp_path / "updates", None
    for day in range(1, 31):
        if day == 14:
            with pytest.raises(AssertionError, match=r"died|by peer"):
                on_ranks(2, _day, tmp_path, day, dies=True)
            assert list((updates / "00000014").glob("*/1-0.safetensors"))
            assert recplug.apply_updates(updates, served, after) == 13
            torch.testing.assert_close(served(EVERY_ID), expected)
        (number, expected), _ = on_ranks(2, _day, tmp_path, day)
        assert number == day == (after := recplug.apply_updates(updates, served, after))
        torch.testing.assert_close(served(EVERY_ID), expected)
    assert [day for day in range(1, 31) if manifest(updates, day)["parent"] is None] == [1, 14]
    assert len(list((updates / "00000014").iterdir())) == 2  # what the kill left is gone
    assert all(written(updates, 30, key, field) for key in (USERS, ITEMS) for field in ("ids", "gone"))
    late = Shop(seed=2, item_rows=50).eval()
    assert recplug.apply_updates(updates, late) == 30
    torch.testing.assert_close(late(EVERY_ID), expected)

    # The manual's reader finds the same vectors.
    (block,) = (each for each in PAGES[ROOT / "docs" / "serving.md"].blocks("python") if "def read" in each.text)
    exec(block.text.partition("\n\n\nrecplug.")[0], names := {})
    vectors = names["read_tables"](updates)[ITEMS]
    found = torch.stack([torch.as_tensor(vectors.get(each, torch.zeros(8))) for each in EVERY_ID.tolist()])
    items = served.items(KeyedJaggedTensor(["item"], EVERY_ID, lengths=torch.ones_like(EVERY_ID)))[0]["item"]
    assert torch.equal(found, items.values())


def test_a_served_model_that_has_admitted_ids_of_its_own_starts_over(tmp_path):
    model, served, after = Shop(), Shop(seed=1), None
    for day in range(1, 6):
        _train(model, day)
        recplug.publish(tmp_path, model)
        served.train()(EVERY_ID[100:110])
        after = recplug.apply_updates(tmp_path, served, after)
        torch.testing.assert_close(served.eval()(EVERY_ID), model.eval()(EVERY_ID))


def test_too_few_rows_and_other_collision_modules_are_refused(tmp_path):
    recplug.publish(tmp_path, Shop())
    with pytest.raises(recplug.InputError, match=r"has shape \[24, 8\] in it, and \[20, 8\]"):
        recplug.apply_updates(tmp_path, Shop(item_rows=20))
    with_mch = Shop(user_ids=MCHManagedCollisionModule(90, torch.device("cpu"), LFU_EvictionPolicy(), 1))
    for call in (recplug.publish, recplug.apply_updates):
        with pytest.raises(recplug.ConfigError, match=r"'user' has a MCHManagedCollisionModule.*DynamicIds"):
            call(tmp_path, with_mch)


def _track():
    model = _sharded()
    with pytest.raises(recplug.ConfigError, match="RawIdTracker would see none"):
        RawIdTracker(model)
    tracker = model.init_torchrec_delta_tracker(DeltaTrackerConfig())
    _train(model, 1, dist.get_rank())
    ids = model.module.items.managed_tables["item"].module
    found = tracker.get_unique_ids()[tracker.table_to_fqn["item"]]
    assert found.tolist() == sorted((ids.held()[1] - ids.first_row).tolist())


def test_the_delta_tracker_gets_a_managed_tables_rows():
    on_ranks(2, _track)
