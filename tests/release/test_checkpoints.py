"""A release's checkpoints open whole. The expected values are those of the model that was saved, as it trained on."""

from unittest import mock

import pytest
import torch

import recplug
from recplug.collisions.slots import managed_tables
from tests.ranks import on_ranks
from tests.release import models
from tests.release.records import RELEASES, read_json, recorded

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_training = pytest.mark.parametrize("folder", recorded("training"), ids=lambda path: path.parent.name)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


def _load_and_step(folder):
    model, optimizer = models.sharded_tables(lr=1.0)  # the checkpoint has the right rates
    extra = recplug.load_checkpoint(folder, model, optimizer)
    loaded = models.snapshot(model, optimizer)
    models.train_step(model, optimizer, 3)
    return extra, loaded, models.snapshot(model, optimizer)


@each_release
def test_tables_of_3_ranks_load_on_2_and_train_on(release):
    expected = read_json(release / "tables.json")
    for extra, loaded, stepped in on_ranks(2, _load_and_step, release / "tables"):
        assert extra.pop("seen").tolist() == [3, 4]
        assert extra == {"step": 2, "note": "made up", "sizes": [1, 2.5]}
        for part in ("weights", "accumulators", "dense optimizer"):
            assert loaded[part] == expected["saved"][part]
        assert_close(loaded["predictions"], expected["saved"]["predictions"])
        assert_close(stepped, expected["after step 3"])


@each_release
def test_tables_load_into_the_unsharded_model(release):
    model, expected = models.Tables(), read_json(release / "tables.json")["saved"]
    recplug.load_checkpoint(release / "tables", model, weights_only=True)
    assert {key: tensor.tolist() for key, tensor in model.state_dict().items()} == expected["weights"]
    assert_close(model(0).tolist(), expected["predictions"])


def _load_wrapped(folder, keys):
    model = models.sharded_wrapped(output_order=[key for collection in keys for key in collection])
    recplug.load_checkpoint(folder, model)
    return models.values_by_id(model, models.Wrapped.MANAGED), models.predictions(model), models.output_keys(model)


def test_an_order_that_version_1_leaves_open_is_refused():
    with pytest.raises(recplug.InputError, match=r'does not tell the order(?s:.*)\["views", "clicks"\] under stock'):
        recplug.load_checkpoint(RELEASES[0] / "wrapped", models.Wrapped(), weights_only=True)


@each_release
def test_managed_and_feature_processed_tables_predict_the_same_on_any_ranks(release):
    """Under 0.1.0 the dense layer has learnt TorchRec's order of columns, which is not the modules' order."""
    expected = read_json(release / "wrapped.json")
    loaded = [on_ranks(size, _load_wrapped, release / "wrapped", expected["keys"])[0] for size in (2, 1, 3)]
    for values, predictions, keys in loaded:
        assert len(values) == len(models.Wrapped.MANAGED) * models.ROWS
        assert (values, keys) == (loaded[0][0], expected["keys"])
        assert_close(predictions, expected["predictions"])


def _load_into_dynamic_ids(folder, keys):
    with mock.patch.object(models, "MCHManagedCollisionModule", lambda rows, *_, **__: recplug.DynamicIds(rows)):
        model = models.sharded_wrapped(output_order=[key for collection in keys for key in collection])
    recplug.load_checkpoint(folder, model)
    values, state = {}, recplug.full_state_dict(model)
    for table in managed_tables(model) if state else ():
        for (raw, _, count), row in zip(state[table.prefix + "held_v1"].tolist(), state[table.weight_key], strict=True):
            values |= {f"{table.name} {raw}": [*row.tolist(), float(count)]} if count else {}
    return values, models.predictions(model)


@each_release
def test_mch_tables_load_into_dynamic_ids(release):
    expected = read_json(release / "wrapped.json")
    values, predictions = on_ranks(3, _load_into_dynamic_ids, release / "wrapped", expected["keys"])[0]
    assert values == on_ranks(2, _load_wrapped, release / "wrapped", expected["keys"])[0][0]
    assert_close(predictions, expected["predictions"])


def _resume_training(folder):
    training = models.Training()
    training.load(folder)
    loaded = training.snapshot()
    for step in (3, 4, 5):
        training.step(step)
    return loaded, training.snapshot()


@each_training
def test_a_script_resumes_with_adam_managed_ids_schedulers_and_twa(folder):
    expected = read_json(folder.with_suffix(".json"))
    loaded, stepped = on_ranks(2, _resume_training, folder)[0]
    assert (loaded["weights"], loaded["ids"]) == (expected["saved"]["weights"], expected["saved"]["ids"])
    assert_close(loaded, expected["saved"])
    assert_close(stepped, expected["after step 5"])


def _predict_for_unknown_ids(folder):
    training = models.Training()
    recplug.load_checkpoint(folder, training.model, training.optimizer)
    return models.predictions(training.model, first_id=100)


@each_training
def test_ids_without_a_row_predict_the_same_on_any_ranks(folder):
    assert_close(*(on_ranks(size, _predict_for_unknown_ids, folder)[0] for size in (1, 2)))


@each_training
def test_managed_ids_keep_their_values_in_the_unsharded_model(folder):
    model, expected = models.Mixed(), read_json(folder.with_suffix(".json"))["saved"]
    recplug.load_checkpoint(folder, model, weights_only=True)
    assert models.values_by_id(model, models.Mixed.MANAGED) == expected["ids"]
    assert_close(model.eval()(0).tolist(), expected["predictions"])
