"""When a job evaluates, and on what."""

import json

import numpy as np
import pytest
import torch

import recplug
from recplug.app.cli.start import prepare
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import build_model
from recplug.checkpoint import folder as disk
from tests.app.data.files import CONFIGS, write_ratings_folder, write_rows
from tests.app.dlrm.runs import logged, stopped_at, train
from tests.ranks import on_ranks

COLUMNS = "source: files, label: click, dense: price, ids: user, hash_rows: 50, shuffle_rows: 70"
MANAGED = "data.ids={user: {rows: 16, managed: true}}"
# 193 samples to train on: each epoch has 13 steps, and the last has a sample for rank 0 only.
TRAIN = ["train={epochs: 2, batch_size: 16, lr_schedule: linear}", "metrics.twa.rate.tensor=label"]


def write_log(path, rows=range(241)):
    rng = np.random.default_rng(0)
    users = rng.integers(0, 30, 241)
    table = np.array([users % 2 ^ (rng.random(241) < 0.2), users, rng.integers(0, 9, 241)]).T
    return write_rows(path, [("click", "user", "price"), *table[rows]], ",")


def streamed(folder):
    return [f"data={{{COLUMNS}}}", f"data.path={write_log(folder / 'log.csv')}", *TRAIN]


def _last_weights(job, folders):
    model, found = build_model(job, load_dataset(job.data)), []
    for out in folders:
        recplug.load_checkpoint(run_folder.checkpoints(out)[-1], model)
        found.append(recplug.full_state_dict(model))
    return found


def assert_same_weights(overrides, *folders, world_size=1, **keys):
    first, *others = on_ranks(world_size, _last_weights, load_job(overrides=overrides, **keys), folders)[0]
    assert first
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("world_size", "changes", "every", "steps"),
    [
        (3, [], 6, [6, 12, 13, 18, 24, 26]),
        (3, ["train.micro_batches=2", "sharding.dense_comm=mx8", MANAGED], 12, [12, 13, 24, 26]),
        (2, ["data={samples: 80}"], 1, range(1, 9)),
    ],
    ids=["uneven last steps", "micro-batches, managed", "every step, in memory"],
)
def test_evaluating_inside_an_epoch_changes_no_weight(tmp_path, world_size, changes, every, steps):
    job, never, often = [*streamed(tmp_path), *changes], tmp_path / "never", tmp_path / "often"
    plain, watched = train(never, world_size, *job), train(often, world_size, *job, f"train.eval_every={every}")
    assert_same_weights(job, never, often, world_size=world_size)
    assert watched.train_samples == plain.train_samples
    assert watched.ne == pytest.approx(min(logged(often, "eval/ne").values()))
    assert list(logged(often, "eval/ne")) == list(steps)
    assert logged(never, "eval/ne").items() < logged(often, "eval/ne").items()


@pytest.mark.parametrize(("world_size", "changes"), [(3, []), (2, ["train.micro_batches=2", MANAGED])])
def test_a_run_resumes_at_and_between_evaluations_and_with_another_interval(tmp_path, world_size, changes):
    """In both cases, the first steps of a fresh DDP would round otherwise than its later ones."""
    job = [*streamed(tmp_path), *changes]
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    train(unbroken, world_size, *job)
    broken.mkdir()
    for every, phase, step in [(1, "train", 1), (8, "eval", 8), (25, "train", 23)]:
        started = load_job(overrides=[*job, f"train.eval_every={every}"])
        run_folder.claim(broken, run_folder.identity(started, load_dataset(started.data), "train"))
        on_ranks(world_size, stopped_at, started, broken, phase, step)
    train(broken, world_size, *job, "train.eval_every=5")
    assert list(logged(broken, "eval/ne")) == [8, 13, 25, 26]
    assert_same_weights(job, unbroken, broken, world_size=world_size)


@pytest.mark.parametrize("changes", [[], ["train.micro_batches=2", "sharding.dense_comm=mx8"]])
def test_a_resumed_run_counts_each_byte_once(tmp_path, changes):
    job, broken = [*streamed(tmp_path), "sharding.tables.user.sharding=row_wise", *changes], tmp_path / "broken"
    whole = train(tmp_path / "whole", 2, *job)
    broken.mkdir()
    for phase, step in [("train", 10), ("eval", 13)]:  # with a batch under way, and with an evaluation to repeat
        on_ranks(2, stopped_at, load_job(overrides=job), broken, phase, step)
    resumed = train(broken, 2, *job)
    for key in ("id_bytes", "int64_id_bytes", "wire_bytes", "fp32_wire_bytes", "dense_bytes", "total_bytes"):
        assert getattr(resumed, key) == getattr(whole, key) > 0, key


def test_adam_tables_resume_from_a_checkpoint_that_has_no_counts_of_steps(tmp_path):
    """As those of 0.1.0 have none."""
    job, broken = [*streamed(tmp_path), "train.epochs=1", "sharding.optimizer={name: adam}"], tmp_path / "broken"
    train(tmp_path / "whole", 2, *job)
    broken.mkdir()
    on_ranks(2, stopped_at, load_job(overrides=job), broken, "train", 10)
    manifest = disk.read_manifest(saved := run_folder.checkpoints(broken)[-1]) | {"format_version": 1}
    assert [table.pop("steps") for table in manifest["tables"].values()] == [10]
    (saved / disk.MANIFEST).write_bytes(disk.manifest_bytes(manifest))
    train(broken, 2, *job)
    assert_same_weights(job, tmp_path / "whole", broken, world_size=2)


def test_files_at_eval_path_score_like_the_same_rows_held_out(tmp_path):
    job = streamed(tmp_path)
    held_out = train(tmp_path / "held out", 2, *job)
    first, last = write_log(tmp_path / "first.csv", range(193)), write_log(tmp_path / "last.csv", range(193, 241))
    apart = train(tmp_path / "apart", 2, *job, f"data.path={first}", f"data.eval_path={last}", "train.eval_every=20")
    assert (apart.train_samples, apart.scores.eval_samples) == (2 * 193, 48)
    assert (apart.ne, apart.auc, apart.scores.twa) == (held_out.ne, held_out.auc, held_out.scores.twa)
    assert list(logged(tmp_path / "apart", "eval/ne")) == [13, 20, 26]


def test_ratings_at_eval_path_get_the_rows_of_the_training_ids(tmp_path):
    # Even movies are liked, and only the movie tells. Here the movies come in another order, and a user is new.
    rows = [(99 if row < 5 else row % 13, (7 * row + 3) % 10, 9 if row % 2 else 3, 5000 + row) for row in range(30)]
    write_rows((later := write_ratings_folder(tmp_path / "later")) / "ratings.dat", rows, "::")
    job = ["train.batch_size=16", "train.epochs=2", f"data.eval_path={later}"]
    summary = train(tmp_path, 2, *job, config=CONFIGS / "movies.yaml", data=write_ratings_folder(tmp_path / "first"))
    assert (summary.train_samples, summary.scores.eval_samples) == (400, 30)
    assert summary.auc > 0.99


def test_the_ratings_that_are_trained_on_cannot_be_at_eval_path(tmp_path):
    first, copy = (write_ratings_folder(tmp_path / name) for name in ("first", "copy"))
    with pytest.raises(recplug.InputError, match=r"copy/ratings\.dat, at data\.eval_path, has the samples of"):
        load_dataset(load_job("movies", [f"data.eval_path={copy}"], first).data)


def test_without_held_out_rows_nothing_is_evaluated(tmp_path):
    train(tmp_path, 2, *streamed(tmp_path), "data.eval_fraction=0")
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (summary["train_samples"], summary["eval_samples"]) == (2 * 241, 0)
    assert (summary["ne"], summary["auc"], summary["twa"]) == (None, None, {"rate": None})
    with pytest.raises(KeyError):
        logged(tmp_path, "eval/loss")


@pytest.mark.parametrize(("command", "overrides"), [("compare", []), ("train", ["train.eval_every=5"])])
def test_what_needs_held_out_rows_is_refused_without_them(command, overrides):
    with pytest.raises(recplug.ConfigError, match=r"needs rows to evaluate; set data\.eval_fraction or"):
        prepare(command, None, None, None, ["data.eval_fraction=0", *overrides], None, False)
