import json
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from recplug import ConfigError
from recplug.app.data.dataset import EpochSpec
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm.batches import as_batch, batches
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel, build_model
from recplug.app.dlrm.scores import Scores
from recplug.app.dlrm.tables import collection
from recplug.app.runner.errors import JobError
from tests.app.data.files import CONFIGS, criteo_rows, real_data, write_ratings_folder, write_rows
from tests.app.dlrm.runs import epoch_order, labelled, logged, numpy_scores, run, train
from tests.ranks import on_ranks

MOVIES = CONFIGS / "movies.yaml"


def score(logits, labels, rows_by_rank):
    scores = Scores()
    for rows in rows_by_rank[dist.get_rank()]:
        scores.update(torch.from_numpy(logits[rows, None]), labelled(torch.from_numpy(labels[rows, None])))
    return {name: value for name, value in vars(scores.compute()[0]).items() if name in ("ne", "auc")}


@pytest.mark.parametrize(
    "sizes", [[[700, 1, 299]], [[990, 7], [3, 0]], [[0, 0], [1, 998], [1, 0]]], ids=["1 rank", "2 ranks", "3 ranks"]
)
def test_scores_count_uneven_batches_once(sizes):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 1000).astype(np.float32)
    labels = (rng.logistic(size=1000) < logits).astype(np.float32)
    logits[:3], labels[:3] = (20, 60, -60), (0, 0, 1)  # a sigmoid would make these certainties
    parts = iter(np.split(np.arange(1000), np.cumsum(sizes)))
    rows_by_rank = [[next(parts) for _ in rank] for rank in sizes]
    for values in on_ranks(len(sizes), score, logits, labels, rows_by_rank):
        assert values == pytest.approx(numpy_scores(logits, labels), abs=1e-6)


def test_auc_tells_saturated_predictions_apart():
    logits, labels = np.float32([18, 19, 20, 21]), np.float32([0, 0, 1, 1])
    assert on_ranks(1, score, logits, labels, [[np.arange(4)]])[0]["auc"] == 1


def test_ranks_share_each_step():
    dataset = load_dataset(load_job(overrides=["data.samples=100"]).data)
    samples, rows = dataset.samples, epoch_order(range(30, 38), 5, 1)
    steps = list(
        zip_longest(
            *(batches(dataset, EpochSpec(range(30, 38), 7, rank, 3, (5, 1))) for rank in range(3)),
            fillvalue=as_batch(dataset.no_samples, 0),
        )
    )
    assert [[len(batch.labels) for batch in step] for step in steps] == [[3, 2, 2], [1, 0, 0]]
    in_order = [batch for step in steps for batch in step]
    assert torch.cat([batch.dense for batch in in_order]).tolist() == samples.dense[rows].tolist()
    tags = np.split(samples.sparse["tags"].ids, np.cumsum(samples.sparse["tags"].lengths))
    found = [bag.tolist() for batch in in_order if len(batch.labels) for bag in batch.sparse["tags"].to_dense()]
    assert found == [tags[row].tolist() for row in rows]


def train_unsharded(job):
    """Plain SGD on whole batches of the unsharded model, from the job's initial weights."""
    dataset = load_dataset(job.data)
    model = ClickModel(job.model, dataset, table_device="cpu")
    state = build_model(job, dataset).state_dict()
    model.load_state_dict({k: v.local_tensor() if hasattr(v, "local_shards") else v for k, v in state.items()})
    train_rows, eval_rows = dataset.split(job.data.eval_fraction)
    rates = iter(np.linspace(job.train.optimizer.lr, 0, 10, endpoint=False))
    dense = [weights for name, weights in model.named_parameters() if "embedding_bags" not in name]
    tables = model.dlrm.sparse_arch.parameters()
    optimizer = torch.optim.SGD([{"params": dense}, {"params": tables}], job.train.optimizer.lr)
    (held_out,), scores = batches(dataset, EpochSpec(eval_rows, len(eval_rows))), []
    for epoch in range(job.train.epochs):
        for batch in batches(dataset, EpochSpec(train_rows, 53, shuffle=(job.train.seed, epoch))):
            optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.zero_grad()
            logits = model.dlrm(batch.dense, batch.sparse).squeeze(1)
            (torch.nn.BCEWithLogitsLoss(reduction="none")(logits, batch.labels[:, 0]) @ batch.weights / 53).backward()
            optimizer.step()
        logits = model.dlrm(held_out.dense, held_out.sparse).detach()
        scores.append(numpy_scores(logits[:, 0], held_out.labels[:, 0], held_out.weights))
    return scores


def own_log(path):
    """The `data:` block of a log with weights, and a column to average that some rows lack."""
    rng = np.random.default_rng(0)
    table = {"user": rng.integers(0, 9, 267), "w": rng.integers(0, 9, 267) / 4, "seconds": rng.integers(0, 99, 267)}
    table |= {"click": (table["user"] + rng.normal(0, 3, 267) > 4).astype(int), "price": rng.normal(size=267)}
    table["seconds"] = np.where(table["seconds"] % 5, table["seconds"], np.nan)
    table["region"] = ["|".join("abc"[:count]) for count in rng.integers(0, 4, 267)]
    write_rows(path, [table, *zip(*table.values(), strict=True)], ",")
    columns = "label: click, weight: w, dense: price, ids: user, multi_hot: {region: {separator: '|'}}, twa: seconds"
    return [f"data={{source: files, {columns}, hash_rows: 50, shuffle_rows: 110}}", f"data.path={path}"], table


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("source", ["synthetic", "files"])
def test_a_lossless_job_equals_unsharded_training(tmp_path, world_size, source):
    # 213 samples to train and 54 to evaluate: both end in a step of one sample, which leaves ranks without any.
    overrides = [
        *(own_log(tmp_path / "log")[0] if source == "files" else ["data.samples=267"]),
        "data.eval_fraction=0.202",
        "train={epochs: 2, batch_size: 53, seed: 3, optimizer: {name: sgd, lr: 0.5}, lr_schedule: linear}",
        "sharding=",
    ]
    (expected,) = on_ranks(
        1, train_unsharded, load_job(overrides=[*overrides, "sharding.tables.*.sharding=table_wise"])
    )
    others = "'*': {sharding: table_wise}"  # a row-wise shard would answer only some of the bags
    plan = f"sharding.tables={{user: {{sharding: column_wise}}, region: {{sharding: data_parallel}}, {others}}}"
    summary = train(tmp_path, world_size, *overrides, plan, "sharding.dedup=false")
    assert (summary.train_samples, summary.scores.eval_samples) == (2 * 213, 54)
    best = min(expected, key=lambda scores: scores["ne"])
    assert {"ne": summary.ne, "auc": summary.auc} == pytest.approx(best, abs=2e-6)
    for key in ("ne", "auc"):
        assert list(logged(tmp_path, f"eval/{key}").values()) == pytest.approx([e[key] for e in expected], abs=2e-6)
    assert summary.wire_bytes == summary.fp32_wire_bytes


def test_a_seed_repeats_a_run(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    first, again, other = (
        train(out, 2, "data.samples=8000", f"train.seed={seed}") for out, seed in zip(folders, (1, 1, 2), strict=True)
    )
    assert (first.ne, first.auc) == (again.ne, again.auc)
    assert logged(folders[0], "train/loss") == logged(folders[1], "train/loss")
    assert first.ne != other.ne


def test_outputs(tmp_path):
    folder = write_ratings_folder(tmp_path / "ratings")
    train(tmp_path, 2, "train.batch_size=16", "train.epochs=2", config=MOVIES, data=folder)
    summary = json.loads((tmp_path / "summary.json").read_text())
    # A feature of a sample crosses between two ranks half the time, there and back in training.
    rows_sent = 3 * 2 * (2 * 160 + 40) // 2
    assert (summary["wire_bytes"], summary["fp32_wire_bytes"]) == (17 * rows_sent, 128 * rows_sent)
    assert (summary["format_version"], summary["train_samples"], summary["eval_samples"]) == (1, 320, 40)
    assert summary["auc"] > 0.99
    assert summary["samples_per_second"] > 0
    assert Path(summary["job"]["data"]["path"]) == folder
    assert list(logged(tmp_path, "train/loss")) == list(logged(tmp_path, "eval/auc")) == [10, 20]
    assert logged(tmp_path, "eval/ne")[20] == pytest.approx(summary["ne"])


@pytest.mark.parametrize("mode", ["fused", "per_task"])
def test_twa_tasks_are_logged(tmp_path, mode):
    tasks = "{rate: {tensor: label}, mean_loss: {tensor: loss}, sure: {tensor: label, weight: label}}"
    overrides = ["data.samples=1001", "train.batch_size=100", f"metrics={{mode: {mode}, window: 200, twa: {tasks}}}"]
    summary = train(tmp_path, 2, *overrides)
    labels = load_dataset(load_job(overrides=overrides).data).samples.labels
    loss = logged(tmp_path, "eval/loss")[9]
    assert summary.scores.twa == pytest.approx({"rate": labels[801:].mean(), "mean_loss": loss, "sure": 1})
    assert logged(tmp_path, "eval/twa/rate") == pytest.approx({9: labels[801:].mean()})
    # The last step has one sample, for rank 0. Each rank keeps the whole batches that fit in its 100 samples.
    order = epoch_order(np.arange(801), 0, 0)
    window = np.concatenate([order[650:700], order[700:]])
    assert logged(tmp_path, "train/twa/rate") == pytest.approx({9: labels[window].mean()})


@pytest.mark.parametrize("mode", ["fused", "per_task"])
def test_twa_columns_are_averaged_over_the_rows_that_have_them(tmp_path, mode):
    data, table = own_log(tmp_path / "log")
    tasks = "{plain: {tensor: seconds}, by_time: {tensor: label, weight: seconds}}"
    summary = train(tmp_path, 2, *data, f"metrics={{mode: {mode}, twa: {tasks}}}", "train.batch_size=16")
    rows = 214 + np.flatnonzero(~np.isnan(table["seconds"][214:]))
    seconds, weights, clicks = (table[name][rows] for name in ("seconds", "w", "click"))
    means = np.average(seconds, weights=weights), seconds.mean(), np.average(clicks, weights=seconds)
    assert summary.scores.twa == pytest.approx(dict(zip(("seconds", "plain", "by_time"), means, strict=True)))


@pytest.mark.parametrize("name", ["type", "user.id"])
def test_a_name_that_torch_refuses_is_explained(name):
    with pytest.raises(ConfigError, match=f"OTHER: {{column: '{name}'}}"):
        collection({name: (10, 4)})


def test_a_table_past_torchs_sizes_is_refused():
    with pytest.raises(ConfigError, match="more than any memory holds"):
        collection({"t": (10**18, 32)})


def failure(job, out):
    with pytest.raises(JobError) as error:
        run(job, out)
    return str(error.value)


@pytest.mark.parametrize(
    ("samples", "message"), [(4000, "the loss is nan at step 2"), (1000, "the evaluation loss is nan after step 1")]
)
def test_a_diverged_job_stops_on_every_rank(tmp_path, samples, message):
    (tmp_path / "summary.json").write_text("from an earlier run")
    job = load_job(overrides=[f"data.samples={samples}", "train.optimizer.lr=1e30"])
    assert [text.split(";")[0] for text in on_ranks(2, failure, job, tmp_path)] == [message] * 2
    assert not (tmp_path / "summary.json").exists()


def test_the_criteo_job_runs(tmp_path):
    path = write_rows(tmp_path / "log", criteo_rows(400))
    summary = train(tmp_path, 2, "data.hash_rows=100", config=CONFIGS / "criteo.yaml", data=path)
    assert (summary.train_samples, summary.scores.eval_samples) == (320, 80)
    assert 0 < 7 * summary.wire_bytes <= summary.fp32_wire_bytes


def test_accuracy_on_movietweetings(tmp_path):
    summary = train(tmp_path, 2, config=MOVIES, data=real_data("movietweetings-100k"))
    assert (summary.train_samples, summary.scores.eval_samples) == (80_000, 20_000)
    assert summary.auc >= 0.76
    assert summary.ne <= 0.845
    assert 0 < 7 * summary.wire_bytes <= summary.fp32_wire_bytes


def _loss_on_threads(threads):
    job = load_job(overrides=["data.samples=200"])
    dataset = load_dataset(job.data)
    torch.set_num_threads(threads)
    try:
        torch.manual_seed(0)
        model = ClickModel(job.model, dataset, table_device="cpu")
    finally:
        torch.set_num_threads(1)
    (batch,) = batches(dataset, EpochSpec(range(50), 50))
    torch.testing.assert_close(model(batch)[1][1], model.dlrm(batch.dense, batch.sparse))


@pytest.mark.parametrize("threads", [1, 2])
def test_the_model_is_torchrecs_dlrm(threads):
    on_ranks(1, _loss_on_threads, threads)


SMALL = ["data.samples=3000", "train.checkpoint_every=0", "sharding.comm={forward: fp32, backward: fp32}"]


@pytest.mark.parametrize("clipping", [[], ["train.max_grad_norm=0.01"]])
def test_micro_batches_give_the_steps_of_whole_batches(tmp_path, clipping):
    adagrad = [
        *SMALL,
        "train.optimizer={name: sgd, lr: 0.5}",
        "sharding.optimizer={name: adagrad, lr: 0.1, eps: 0.001}",
    ]
    whole = train(tmp_path / "whole", 1, *adagrad, *clipping)
    parts = train(tmp_path / "parts", 2, *adagrad, *clipping, "train.micro_batches=3")
    assert parts.ne == pytest.approx(whole.ne, abs=1e-5) and parts.train_samples == whole.train_samples
    assert logged(tmp_path / "parts", "train/loss") == pytest.approx(logged(tmp_path / "whole", "train/loss"), abs=1e-5)
    if clipping:
        assert abs(train(tmp_path / "free", 1, *adagrad).ne - whole.ne) > 1e-3


def test_autocast_rounds_but_trains_alike(tmp_path):
    full, half = train(tmp_path / "full", 2, *SMALL), train(tmp_path / "half", 2, *SMALL, "train.autocast=bf16")
    assert 0 < abs(half.ne - full.ne) < 0.02


def test_a_block_that_only_says_how_to_step_keeps_the_jobs_optimizer():
    manual = "sharding.optimizer={step: manual}"
    assert (
        load_job(overrides=[manual]).sharding.optimizer.name == load_job().sharding.optimizer.name == "rowwise_adagrad"
    )
    job = load_job(overrides=["train.optimizer={name: adagrad, lr: 0.3}", "sharding.optimizer=null", manual])
    optimizer = job.sharding_for(1).optimizer
    assert (optimizer.name, optimizer.lr, optimizer.step) == ("adagrad", 0.3, "manual")
    with pytest.raises(ConfigError, match="need `step: manual`"):
        load_job(overrides=["train.micro_batches=2", "sharding.optimizer={step: backward}"])
