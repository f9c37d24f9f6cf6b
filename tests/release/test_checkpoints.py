"""A release's checkpoints open whole. The expected values are those of the model that was saved, as it trained on."""

import re

import pytest
import torch
import yaml

import recplug
from tests.ranks import logged_warnings, on_ranks
from tests.release import models
from tests.release.records import RELEASES, read_json

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def _load_and_step(folder):
    model, optimizer = models.sharded_tables(lr=1.0)  # the checkpoint has the right rates
    extra = recplug.load_checkpoint(folder, model, optimizer)
    loaded = models.snapshot(model, optimizer)
    models.train_step(model, optimizer, 3)
    return extra, loaded, models.snapshot(model, optimizer)


def test_tables_of_3_ranks_load_on_2_and_train_on(release):
    expected = read_json(release / "tables.json")
    for extra, loaded, stepped in on_ranks(2, _load_and_step, release / "tables"):
        assert extra.pop("seen").tolist() == [3, 4]
        assert extra == {"step": 2, "note": "made up", "sizes": [1, 2.5]}
        for part in ("weights", "accumulators", "dense optimizer"):
            assert loaded[part] == expected["saved"][part]
        assert_close(loaded["predictions"], expected["saved"]["predictions"])
        assert_close(stepped, expected["after step 3"])


def test_tables_load_into_the_unsharded_model(release):
    model, expected = models.Tables(), read_json(release / "tables.json")["saved"]
    recplug.load_checkpoint(release / "tables", model, weights_only=True)
    assert {key: tensor.tolist() for key, tensor in model.state_dict().items()} == expected["weights"]
    assert_close(model(0).tolist(), expected["predictions"])


def _predict_wrapped(folder, config):
    model = models.sharded_wrapped(**config)
    with logged_warnings() as said:
        recplug.load_checkpoint(folder, model)
    return said, models.predictions(model), models.output_keys(model)


def test_managed_collision_and_feature_processed_tables_predict_the_same_in_the_printed_order(release):
    """The dense layer has learnt TorchRec's order of columns under this plan, which is not the modules' order."""
    expected = read_json(release / "wrapped.json")
    ([warning], predictions, _), (said_on_rank_1, *_) = on_ranks(2, _predict_wrapped, release / "wrapped", {})
    assert predictions != pytest.approx(expected["predictions"], abs=1e-3)
    assert not said_on_rank_1
    config = yaml.safe_load(warning.splitlines()[-1])
    for said, predictions, keys in on_ranks(2, _predict_wrapped, release / "wrapped", config):
        assert (said, keys) == ([], expected["keys"])
        assert_close(predictions, expected["predictions"])


def _values_by_id(folder, sharded):
    model = models.sharded_wrapped() if sharded else models.Wrapped()
    with logged_warnings() as said:
        recplug.load_checkpoint(folder, model, weights_only=True)
    values = {}
    for table in models.Wrapped.MANAGED if (state := recplug.full_state_dict(model)) else ():
        slots = f"managed._managed_collision_collection._managed_collision_modules.{table}._mch_"
        weights = state[f"managed._embedding_module.embedding_bags.{table}.weight"]
        pairs = zip(state[f"{slots}sorted_raw_ids"].tolist(), state[f"{slots}remapped_ids_mapping"], strict=True)
        values |= {(table, raw): weights[row].tolist() for raw, row in pairs if raw != 2**63 - 1}
    return values, sum(int(count) for each in said for count in re.findall(r"(\d+) from managed", each))


def test_managed_ids_keep_their_values_on_other_ranks(release):
    expected, _ = on_ranks(2, _values_by_id, release / "wrapped", True)[0]
    assert _values_by_id(release / "wrapped", False) == (expected, 0)
    values, evicted = on_ranks(3, _values_by_id, release / "wrapped", True)[0]
    assert values.items() <= expected.items()
    assert len(values) == len(expected) - evicted > 0
