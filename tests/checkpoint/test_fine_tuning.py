"""`keep_learning_rates` and `grow_tables`."""

import pytest
import torch

import recplug
from tests.checkpoint.training import TABLES, build, step, whole
from tests.embedding.models import Batch, Model
from tests.embedding.twins import T, local_parts, make_batch
from tests.embedding.wrapped import managed
from tests.ranks import on_ranks

LARGER = T("a", dim=8, rows=50), T("b", dim=10, rows=7)


def _keep_rates(folder):
    saved, optimizer = build("row_wise")
    step(saved, optimizer, 0)
    recplug.save_checkpoint(folder, saved, optimizer)
    model, own = build("table_wise", seed=1, lr=0.03)
    own.param_groups[0]["lr"] = 0.5
    recplug.load_checkpoint(folder, model, own, keep_learning_rates=True)
    optimizer.param_groups[0]["lr"] = 0.5
    for group in saved.fused_optimizer.param_groups:
        group["lr"] = 0.03
    step(saved, optimizer, 1)
    step(model, own, 1)
    torch.testing.assert_close(whole(model), whole(saved), rtol=1e-4, atol=1e-4)


def test_the_state_is_loaded_and_the_rates_are_kept(tmp_path):
    on_ranks(2, _keep_rates, tmp_path)


def _grow(folder, name, saved_as, loaded_as):
    saved, optimizer = build(saved_as, name)
    step(saved, optimizer, 0)
    recplug.save_checkpoint(folder, saved, optimizer)
    model, own = build(loaded_as, name, seed=1, tables=LARGER)
    model(Batch(make_batch(LARGER, 64, 0)))[0].backward()  # which leaves state in the new rows
    before = whole(model)
    recplug.load_checkpoint(folder, model, own, grow_tables=True)
    step(saved, optimizer, 1)
    step(model, own, 1)
    expected = {key: torch.cat([each, before[key][len(each) :]]) for key, each in whole(saved).items()}
    torch.testing.assert_close(whole(model), expected, rtol=1e-4, atol=1e-4)
    for table, larger in zip(TABLES, LARGER, strict=True):
        [state] = model.fused_optimizer.state_dict()["state"][f"sparse.embedding_bags.{table.name}.weight"].values()
        for part, place in local_parts(state):
            rows = (torch.arange(state.size(0)) % larger.rows)[place if place is ... else place[0]]
            assert not part[rows >= table.rows].any()


@pytest.mark.parametrize(
    ("name", "saved_as", "loaded_as"),
    [
        ("adagrad", "column_wise", "row_wise"),
        ("rowwise_adagrad", "row_wise", "data_parallel"),
        ("rowwise_adagrad", "column_wise", "column_wise"),
    ],
)
def test_a_table_goes_on_in_the_first_rows_of_a_larger_one(tmp_path, name, saved_as, loaded_as):
    on_ranks(2, _grow, tmp_path, name, saved_as, loaded_as)


def test_a_dense_optimizers_state_grows_with_its_table(tmp_path):
    saved, model = Model(TABLES), Model(LARGER, seed=1)
    optimizer, own = (torch.optim.Adam(each.parameters()) for each in (saved, model))
    step(saved, optimizer, 0)
    recplug.save_checkpoint(tmp_path, saved, optimizer)
    before = whole(model)
    recplug.load_checkpoint(tmp_path, model, own, grow_tables=True)
    step(saved, optimizer, 1)
    step(model, own, 1)
    expected = {key: torch.cat([each, before[key][len(each) :]]) for key, each in whole(saved).items()}
    torch.testing.assert_close(whole(model), expected)


@pytest.mark.parametrize(
    ("make", "table", "grow", "message"),
    [
        (Model, T("t", rows=30), False, "pass grow_tables=True"),
        (Model, T("t", rows=20), True, "cannot lose rows"),
        (Model, T("t", dim=12, rows=30), True, "dim cannot change"),
        (managed, T("t", rows=30), False, "pass grow_tables=True"),
    ],
)
def test_other_shapes_are_refused_by_name(tmp_path, make, table, grow, message):
    recplug.save_checkpoint(tmp_path, make([T("t")]))
    model = make([table])
    before = whole(model)
    with pytest.raises(recplug.InputError, match=rf"embedding_bags.t.weight has shape \[23, 8\] in it.*{message}"):
        recplug.load_checkpoint(tmp_path, model, grow_tables=grow)
    torch.testing.assert_close(whole(model), before, rtol=0, atol=0)
