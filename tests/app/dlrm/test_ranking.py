"""Several labels, histories and the grouped AUC, from a log to the predictions."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

from recplug import ConfigError, InputError
from recplug.app.data.sources import load_dataset, open_source
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.scores import Scores, check_groups_fit
from tests.app.cli.commands import refusal
from tests.app.data.files import row_of, write_ratings_folder, write_rows
from tests.app.dlrm.runs import labelled, numpy_scores
from tests.ranks import on_ranks
from tests.release.records import FOLDER, read_json

JOB = """
data:
  source: files
  path: log.parquet
  label: {clicked: {}, bought: {column: event, positive: [buy, cart]}}
  weight: weight
  dense: [price]
  ids: {user: {rows: 3}, item: {rows: 99, managed: true}}
  multi_hot: {history: {table: item, pooling: mean, last: 3}}
model: {embedding_dim: 8, dense_layers: [8], over_layers: [16]}
train: {batch_size: 50, epochs: 3}
metrics: {group_by: user, twa: {rate: {tensor: label}, on_buyers: {tensor: prediction_clicked, weight: label_bought}}}
"""
FROZEN = "--set=train.optimizer.lr=0"


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder, rng, count = tmp_path_factory.mktemp("ranking"), np.random.default_rng(0), 1000
    item = rng.integers(20, size=count)
    columns = {
        "user": pa.array(rng.integers(40, size=count), mask=rng.random(count) < 0.1),
        "item": item,
        "history": [rng.integers(25, size=size) for size in rng.integers(6, size=count)],
        "clicked": pa.array(rng.random(count) < 0.2 + 0.6 * (item % 2), mask=rng.random(count) < 0.2),
        "event": pa.array(np.array(["pv", "buy", "cart"])[item % 3 * rng.integers(2, size=count)], mask=item == 7),
        **{name: rng.integers(4, size=count) for name in ("weight", "price", "age", "site", "third")},
    }
    pq.write_table(pa.table(columns), folder / "log.parquet")
    (folder / "job.yaml").write_text(JOB)
    run(folder, "train", "job.yaml", "--out=run")
    return folder


def grouped_auc(groups, logits, labels, weights):
    """From its definition. A group of NaN is none."""
    members = [groups == each for each in np.unique(groups)]
    members = [own for own in members if weights[own] @ labels[own] and weights[own] @ (1 - labels[own])]
    aucs = [numpy_scores(logits[own], labels[own], weights[own])["auc"] for own in members]
    return np.average(aucs, weights=[weights[own].sum() for own in members])


def predict(run, folder, name, *arguments):
    run(folder, "predict", name, "--data=log.parquet", "--out=p.parquet", *arguments)
    table = pq.read_table(folder / "p.parquet")
    return {name: table[name].to_numpy() for name in table.column_names}


def test_the_scores_are_those_of_the_predictions(run, folder):
    rows = predict(run, folder, "run", *(f"--keep={name}" for name in ("user", "clicked", "event", "weight")))
    assert list(rows)[4:] == ["prediction_clicked", "prediction_bought"]
    rows = {name: values[800:] for name, values in rows.items()}
    labels = {
        "clicked": rows["clicked"].astype(float),
        "bought": np.array([{"pv": 0, "buy": 1, "cart": 1, None: np.nan}[each] for each in rows["event"]]),
    }
    summary = read_json(folder / "run/summary.json")
    run(folder, "eval", "run", "--out=scores.json", world_size=3)
    for found in (summary, read_json(folder / "scores.json")):
        for name, values in labels.items():
            known, predicted = ~np.isnan(values), rows[f"prediction_{name}"]
            own = np.log(predicted / (1 - predicted))[known], values[known], rows["weight"][known]
            expected = numpy_scores(*own) | {
                "gauc": grouped_auc(rows["user"][known], *own),
                "eval_samples": known.sum(),
            }
            assert {key: found["tasks"][name][key] for key in expected} == pytest.approx(expected, abs=1e-6)
            assert found["twa"][f"rate_{name}"] == pytest.approx(np.nanmean(values))
            assert found["twa"][f"loss_{name}"] == pytest.approx(found["tasks"][name]["loss"])
            assert 0 < known.sum() < 200 == found["eval_samples"] and expected["auc"] > 0.6
        for key in ("ne", "auc", "gauc"):
            assert found[key] == pytest.approx(np.mean([each[key] for each in found["tasks"].values()]))
        buyers = (labels["bought"] == 1) & ~np.isnan(labels["clicked"])
        assert found["twa"]["on_buyers"] == pytest.approx(rows["prediction_clicked"][buyers].mean())


def test_a_resume_cannot_regroup_the_stored_scores_and_eval_can(run, folder):
    errors, _ = run(folder, "train", "job.yaml", "--out=run", "--set=metrics.group_by=site", status=1)
    assert "whose metrics.group_by is user, not site" in errors
    run(folder, "eval", "run", "--out=scores.json", "--set=metrics.group_by=site")
    assert read_json(folder / "scores.json")["gauc"] != pytest.approx(read_json(folder / "run/summary.json")["gauc"])


def _check_model(job):
    dataset = load_dataset(job.data).in_memory()
    model, batch = ClickModel(job.model, dataset, "cpu"), as_batch(dataset.samples, 1.0)
    loss, (_, logits, _) = model(batch)
    tables = model.dlrm.sparse_arch.embedding_bag_collection.embedding_bags
    log = pq.read_table(job.data.path).to_pydict()

    def vectors(table, ids):
        return table.weight[[row_of("" if each is None else each, len(table.weight)) for each in ids]]

    means = torch.stack([vectors(tables["item"], bag[-3:]).sum(0) / max(len(bag[-3:]), 1) for bag in log["history"]])
    sparse = torch.stack([vectors(tables["user"], log["user"]), vectors(tables["item"], log["item"]), means], dim=1)
    expected = model.dlrm.over_arch(model.dlrm.inter_arch(model.dlrm.dense_arch(batch.dense), sparse))
    torch.testing.assert_close(logits, expected)
    known = ~batch.labels.isnan()
    losses = torch.nn.BCEWithLogitsLoss(reduction="none")(expected[known], batch.labels[known])
    by_hand = losses @ batch.weights[:, None].expand(-1, 2)[known]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, list(model.parameters())) for each in (loss, by_hand)), rtol=1e-4, atol=1e-4
    )


def test_a_history_is_the_mean_of_its_last_items_and_an_empty_label_has_no_gradient(folder):
    on_ranks(1, _check_model, load_job(folder / "job.yaml", ["data.ids.item={rows: 99}"], folder / "log.parquet"))


def _grouped(groups, logits, labels, weights):
    scores = Scores(grouped=True)
    for rows in np.array_split(np.arange(len(groups)), 80)[dist.get_rank() :: 2] if dist.get_rank() < 2 else ():
        scores.update(logits[rows], labelled(labels[rows], weights[rows], groups[rows]))
    return scores.compute()[0].gauc


@pytest.mark.parametrize("groups", [1, 30, 10**9], ids=["one group", "some", "single samples"])
def test_the_grouped_auc_with_ties_weights_and_an_idle_rank(groups):
    rng = np.random.default_rng(0)
    columns = rng.integers([groups, 5, 2, 3], size=(300, 4)).T
    logits, labels, weights = torch.tensor(columns[1:]).float()
    found = on_ranks(3, _grouped, columns[0] - 7, logits[:, None], labels[:, None], weights)
    assert found == [None if groups > 300 else pytest.approx(grouped_auc(*columns))] * 3


def _refuse_groups(job):
    check_groups_fit(job, 1000)
    with pytest.raises(ConfigError, match="keeps all 10,000,000,000,000 held-out samples"):
        check_groups_fit(job, 10**13)


def test_more_samples_than_the_grouped_auc_can_keep_are_refused():
    on_ranks(2, _refuse_groups, load_job(overrides=["metrics.group_by=user"]))


@pytest.mark.parametrize("source", ["synthetic", "ratings"])
def test_the_presets_are_grouped_by_a_feature(tmp_path, source):
    data = {"synthetic": "{samples: 500}", "ratings": f"{{source: ratings, path: {write_ratings_folder(tmp_path)}}}"}
    samples = open_source(load_job(overrides=[f"data={data[source]}"]).data, group_by="user").samples
    pairs = set(zip(samples.groups, samples.sparse["user"].ids, strict=True))
    assert len(pairs) == len(set(samples.groups)) == len(set(samples.sparse["user"].ids)) > 1


GROWN = [
    "data.label={third: {positive: 3}, clicked: {}, bought: {column: event, positive: [buy, cart]}}",
    "data.dense=[age, price]",
    "data.ids={site: {rows: 9}, user: {rows: 3}, shop: {column: site, rows: 20, managed: true}}",
    "data.ids.item={rows: 99, managed: true}",
    "data.multi_hot.seen={column: history, table: user}",
]


@pytest.mark.parametrize(
    "changes",
    [[], ["model={embedding_dim: 4, interaction: dcn, cross_rank: 3}", "data.dense=[]", "train.optimizer.name=adam"]],
    ids=["dot", "dcn without dense features"],
)
def test_new_features_and_labels_leave_the_first_predictions_and_then_train(run, folder, changes):
    job = "train", "job.yaml", *(f"--set={each}" for each in changes)
    names = [f"{name}{len(changes)}" for name in ("old", "frozen", "grown")]
    run(folder, *job, f"--out={names[0]}")
    grown = *job, *(f"--set={each}" for each in GROWN), f"--init-from={names[0]}"
    # No id is admitted either, so nothing changes.
    run(folder, *grown, f"--out={names[1]}", FROZEN, "--set=data.ids.item.min_count=9999", world_size=3)
    old, new = (predict(run, folder, name) for name in names[:2])
    assert (new.pop("prediction_third") == 0.5).all()
    np.testing.assert_allclose(list(new.values()), list(old.values()), rtol=0, atol=1e-6)
    run(folder, *grown, f"--out={names[2]}")
    assert np.ptp(predict(run, folder, names[2])["prediction_third"]) > 0.01


def test_the_dense_optimizers_state_moves_with_its_weights(run, folder):
    run(folder, "train", "job.yaml", "--out=sums", "--init-from=run", FROZEN)
    run(folder, "train", "job.yaml", "--out=more-sums", "--init-from=run", FROZEN, "--set=data.dense=[age, price]")
    paths = (next(folder.glob(f"{name}/checkpoints/*/*/state.pt")) for name in ("sums", "more-sums"))
    same, wider = (next(iter(torch.load(path)["dense"][0]["state"].values()))["sum"] for path in paths)
    assert same.any()
    torch.testing.assert_close(wider[:, 1:], same)


@pytest.mark.parametrize("name", ["0.1.0/files", "0.2.0/managed"])
def test_a_released_run_takes_a_new_feature(run, tmp_path, name):
    released = FOLDER / name
    new = (
        "--set=data.ids.a={column: user_id}",
        "--set=data.ids.b={column: user_id, rows: 99, managed: true}",
        "--set=data.ids.c={column: user_id, table: b}",
        FROZEN,
        "--set=sharding.optimizer.lr=0",
    )
    run(released, "train", "job.yaml", "--init-from=run", f"--out={tmp_path}", *new)
    expected = read_json(released / "run/summary.json")["ne"]
    assert read_json(tmp_path / "summary.json")["ne"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.label=clicked", "data.label.bought is a label in run, and absent"),
        ("data.multi_hot={}", "the table of history is item in run, and absent"),
        ("data.multi_hot.history.pooling=sum", "the pooling of history is mean in run, and sum"),
        ("data.multi_hot.history.table=user", "the table of history is item in run, and user"),
        ("sharding.output_order=[user, history, item]", "the order of the features is"),
    ],
)
def test_what_would_change_the_old_weights_meaning_is_refused(folder, monkeypatch, capsys, change, message):
    monkeypatch.chdir(folder)
    assert message in refusal(capsys, "train", "job.yaml", "--init-from=run", "--set=metrics={}", f"--set={change}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.multi_hot.history.table=items", "shares 'items', which is no feature with a table of its own; did you"),
        ("data.multi_hot.history.table=history", "shares 'history', which is no feature with a table"),
        ("data.multi_hot.history.rows=5", "`rows` belongs to the table, so give it under 'item'"),
        ("data.ids.kind.column=event", "the label 'event' is also a feature"),
        ("data.label.bought.positive=[]", "data.label.bought.positive"),
        ("metrics.group_by=history", "has a bag of ids"),
        ("metrics.twa.rate_bought.tensor=weight", "makes a task 'rate_bought', and that name is taken"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(folder, change, message):
    with pytest.raises(ConfigError, match=message):
        load_job(folder / "job.yaml", [change])


def events(folder, label, *cells):
    path = write_rows(folder / "log.csv", [("event", "y", "user"), *((e, n % 2, n) for n, e in enumerate(cells))], ",")
    data = {"source": "files", "label": label, "ids": "user", "eval_fraction": 0}
    return load_dataset(load_job(overrides=[f"data={json.dumps(data)}"], data=path).data)


def test_positive_names_the_values_that_count_and_the_error_points_to_it(tmp_path):
    with pytest.raises(InputError, match=r"line 2: event is 'buy'.*`label: \{event: \{positive: \[VALUE\]\}\}`"):
        events(tmp_path, "event", "buy", "pv")
    with pytest.raises(InputError, match=r"only the label 0.*`positive: \['by'\]` is spelled as in the data"):
        events(tmp_path, {"event": {"positive": "by"}}, "buy", "pv")
    with pytest.raises(InputError, match=r"line 4: event is 'Buy'; expected the case of `positive: \['buy'\]`"):
        events(tmp_path, {"event": {"positive": "buy"}}, "buy", "pv", "Buy")
    with pytest.raises(InputError, match="line 4: event is empty"):
        events(tmp_path, {"event": {"positive": "buy"}}, "buy", "pv", "")
    found = events(tmp_path, {"event": {"positive": ["buy", 2.0]}, "y": {}}, " buy", "none", "2", "", "NA")
    np.testing.assert_array_equal(found.in_memory().samples.labels.T, [[1, 0, 1, np.nan, np.nan], [0, 1, 0, 1, 0]])
    assert any("no value for event, left out of that task" in note for note in found.notes)
