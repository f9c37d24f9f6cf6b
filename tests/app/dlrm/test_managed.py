import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
import yaml

from recplug import ConfigError, InputError, collision_stats, row_lookup
from recplug.app.cli.bench import bench
from recplug.app.cli.score import Dtype, export
from recplug.app.cli.train import _print_summary
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel, build_model, load_model, plan_job
from recplug.app.dlrm.trained import open_run
from recplug.app.dlrm.trainer import Trainer
from recplug.collisions.slots import spread
from tests.app.data.files import CONFIGS, criteo_rows, features, load, row_of, write_ratings_folder, write_rows
from tests.app.dlrm.runs import run, train
from tests.app.dlrm.serve import manuals_scorer
from tests.ranks import on_ranks

MOVIES = CONFIGS / "movies.yaml"


def raw_id(text):
    return (row_of(text, 2**64) + 2**63) % 2**64 - 2**63


def log_job(folder, *overrides):
    """Even users click. There are 20 users, and 3 sites; the 60 tags do not fit their table."""
    rows = [(1 - n % 2, n % 20, n % 3, f"t{n * 7 % 60}|t{n % 11}" if n % 5 else "") for n in range(400)]
    path = write_rows(folder / "log.csv", [("y", "user", "site", "tags"), *rows], ",")
    tables = "ids: {user: {rows: 64, managed: true}, site: {rows: 8}}"
    bags = "multi_hot: {tags: {separator: '|', rows: 16, managed: true}}"
    data = f"data={{source: files, label: y, {tables}, {bags}}}"
    return load_job(MOVIES, [data, "train.batch_size=16", *overrides], path)


def test_a_managed_column_keeps_all_64_bits_of_its_hash(tmp_path):
    _, bags = features(load_dataset(log_job(tmp_path).data))
    assert bags["user"][:20] == [[raw_id(user)] for user in range(20)]
    assert bags["site"][:3] == [[row_of(site, 8)] for site in range(3)]
    assert bags["tags"][:2] == [[], [raw_id("t7"), raw_id("t1")]]


def test_a_preset_hashes_or_manages_the_tables_that_have_an_entry(tmp_path):
    entries = {"ids": {"user": {"rows": 5}}, "multi_hot": {"genres": {"rows": 9, "managed": True}}}
    dataset = load("ratings", write_ratings_folder(tmp_path), **entries)
    assert (dataset.table_rows, dataset.managed) == ({"user": 5, "movie": 10, "genres": 9}, ("genres",))
    _, bags = features(dataset)
    assert bags["user"][:13] == [[row_of(user, 5)] for user in range(13)]
    assert bags["genres"][:3] == [[raw_id("Drama")], [raw_id("Drama"), raw_id("War")], []]

    rows = criteo_rows(50)
    _, bags = features(load("criteo", write_rows(tmp_path / "log", rows), ids={"C2": {"managed": True}}))
    assert (bags["C1"], bags["C2"]) == ([[row_of(row[14])] for row in rows], [[raw_id(row[15])] for row in rows])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.ids.users.rows=5", "no table 'users' here; it has user, movie"),
        ("data.ids.user.managed=true", "give the table's `rows`"),
        ("data.ids.user={rows: 5, column: id}", "`column` needs `source: files`"),
        ("data.ids.user={rows: 5, min_count: 2}", "`min_count` needs `managed: true`"),
        ("data.multi_hot.genres={rows: 5, ttl: 9}", "`ttl` needs `managed: true`"),
        ("data.ids.user={rows: 5, managed: true, ttl: 0}", "ttl"),
        ("data={ids: {user: {managed: true}}}", "`ids` needs `source: files` or"),
    ],
)
def test_an_entry_that_cannot_apply_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load_job(MOVIES, [override])


def test_bench_refuses_a_managed_table():
    with pytest.raises(ConfigError, match="remove `managed` from table 'user'"):
        bench(MOVIES, overrides=["data.ids.user={rows: 5, managed: true}"])


def test_the_plan_has_managed_tables_row_wise_with_their_ids(tmp_path):
    job = log_job(tmp_path, "sharding.tables.*.comm={forward: bf16}")
    report = plan_job(job, 3, "cpu")
    found = {each.table.name: (each.table.sharding, each.memory_bytes.sum()) for each in report.tables}
    row = 32 * 4 + 4  # weights and Adagrad's sum; a managed row adds its id, count, last step and index
    assert found == {
        "site": ("table_wise", 8 * row),
        "user": ("row_wise", 64 * (row + 52)),
        "tags": ("row_wise", 16 * (row + 52)),
    }
    assert {each.table.forward.name for each in report.tables} == {"bf16"}
    again = plan_job(log_job(tmp_path, f"sharding={yaml.safe_dump(report.as_config())}"), 3, "cpu")
    assert [each.table for each in again.tables] == [each.table for each in report.tables]
    with pytest.raises(ConfigError, match="'user' has managed collisions, so it is row_wise"):
        plan_job(log_job(tmp_path, "sharding.tables={user: {sharding: table_wise}}"), 3, "cpu")


def logits_beside_twin(job):
    dataset = load_dataset(job.data)
    model, twin = build_model(job, dataset), ClickModel(job.model, dataset, "cpu")
    batch = as_batch(dataset.in_memory().samples, 1.0)
    model(batch)[0].backward()
    twin.load_state_dict(
        {k: v.local_tensor() if hasattr(v, "local_shards") else v for k, v in model.state_dict().items()}
    )
    with torch.no_grad():
        return [each.eval()(batch)[1][1][:, 0].tolist() for each in (model, twin)]


def test_the_unsharded_model_predicts_the_same(tmp_path):
    found, expected = on_ranks(1, logits_beside_twin, log_job(tmp_path, "sharding.comm={}"))[0]
    assert found == pytest.approx(expected, abs=1e-5)


def logits_of_run(out):
    trained = open_run(out)
    dataset = load_dataset(trained.job.data)
    model = load_model(trained.job, dataset, trained.checkpoint).eval()
    with torch.no_grad():
        return model(as_batch(dataset.in_memory().samples, 1.0))[1][1][:, 0].tolist(), collision_stats(model)[
            "tags"
        ].ids


def start_on_other_ranks(job, larger, checkpoint):
    with pytest.raises(InputError, match=r"table 'tags' needs \d+ rows.*--init-from"):
        Trainer(job, load_dataset(job.data)).load(checkpoint)
    (trainer := Trainer(larger, load_dataset(larger.data))).start_from(open_run(checkpoint.parents[1]))
    return trainer.managed_tables()["tags"].ids


def test_a_mixed_job_learns_reports_and_resumes(tmp_path, capsys):
    job, out = log_job(tmp_path, "train.checkpoint_every=10"), tmp_path / "run"
    out.mkdir()
    run_folder.claim(out, run_folder.identity(job, load_dataset(job.data), "train"), job=job)
    whole = on_ranks(2, run, job, out)[0]
    assert whole.auc > 0.99
    user, tags = (whole.managed_tables[name] for name in ("user", "tags"))
    fullest = int(spread(torch.tensor([raw_id(each) for each in range(20)]), 2).bincount().max())
    assert user == {"ids": 20, "capacity": 62, "fullest_shard": fullest / 31, "evictions": 0}
    assert tags["ids"] == tags["capacity"] == 14 and tags["evictions"] > 0
    assert json.loads((out / "summary.json").read_text())["managed_tables"] == whole.managed_tables
    _print_summary(whole, out)
    assert f"14 of 14 rows in use, {tags['evictions']} evictions" in capsys.readouterr().out

    shutil.rmtree(run_folder.checkpoint_at(out, 20))
    assert run_folder.checkpoints(out) == [run_folder.checkpoint_at(out, 10)]
    resumed = on_ranks(2, run, job, out)[0]
    assert (resumed.ne, resumed.managed_tables) == (whole.ne, whole.managed_tables)

    # 16 rows hold the 14 tags on 2 ranks, and at most 13 on 3.
    expected, _ = on_ranks(2, logits_of_run, out)[0]
    for world_size in (1, 3):
        assert on_ranks(world_size, logits_of_run, out)[0] == (pytest.approx(expected, abs=1e-6), 14)
    larger = log_job(tmp_path, "data.multi_hot.tags.rows=45")
    open_run(out).check_can_start(larger, None)
    assert on_ranks(3, start_on_other_ranks, job, larger, run_folder.checkpoints(out)[-1])[0] == 14


def passing_users_job(folder, *overrides):
    """20 steps in the log's order. Step s has user s 15 times, and a visitor who never comes back."""
    rows = [(n % 2, n // 16 if n % 16 != 9 else f"visitor {n}") for n in range(320)]
    path = write_rows(folder / "log.csv", [("y", "user"), *rows], ",")
    user = "{rows: 64, managed: true, min_count: 2, ttl: 5}"
    data = f"data={{source: files, label: y, eval_fraction: 0, shuffle_rows: 1, ids: {{user: {user}}}}}"
    return load_job(MOVIES, [data, "train.batch_size=16", "train.checkpoint_every=10", *overrides], path)


def run_in(out, job, world_size=2):
    out.mkdir(exist_ok=True)
    run_folder.claim(out, run_folder.identity(job, load_dataset(job.data), "train"), job=job)
    return on_ranks(world_size, run, job, out)[0]


def users_of(out):
    """The exported vector of each id that has a row."""
    export(str(out), str(folder := out.with_name("export")), ["user"])
    found = pq.read_table(folder / "vectors-user.parquet").to_pydict()
    return dict(zip(found["hash"], found["vector"], strict=True))


def test_rare_ids_stay_out_stale_ones_go_and_a_resume_is_exact(tmp_path):
    job, out = passing_users_job(tmp_path), tmp_path / "run"
    whole, users = run_in(out, job), users_of(out)
    assert users.keys() == {raw_id(user) for user in range(15, 20)}
    assert whole.managed_tables["user"]["evictions"] == 15
    shutil.rmtree(run_folder.checkpoint_at(out, 20))
    assert (run_in(out, job).managed_tables, users_of(out)) == (whole.managed_tables, users)
    for key in ("min_count", "ttl"):
        with pytest.raises(ConfigError, match=f"data.ids.user.{key} is .*--init-from"):
            run_in(out, other := passing_users_job(tmp_path, f"data.ids.user.{key}=3"))
        open_run(out).check_can_start(other, None)


@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4)])
def test_ttl_counts_steps_when_a_resume_changes_the_micro_batches(tmp_path, before, after):
    out, ttl = tmp_path / "run", "data.ids.user.ttl=15"
    run_in(out, passing_users_job(tmp_path, ttl, f"train.micro_batches={before}"))
    shutil.rmtree(run_folder.checkpoint_at(out, 20))
    summary = run_in(out, passing_users_job(tmp_path, ttl, f"train.micro_batches={after}"), world_size=3)
    assert summary.managed_tables["user"]["ids"] == (15 if after == 1 else 16)  # micro-batches may add a step


def test_a_table_that_has_admitted_no_id_exports(tmp_path):
    run_in(tmp_path / "run", log_job(tmp_path, "data.ids.user.min_count=999", "data.multi_hot.tags.min_count=999"))
    export(str(tmp_path / "run"), str(tmp_path / "export"), ["tags"], dtype=Dtype.int8)
    assert row_lookup(tmp_path / "export", "user")(range(20)).tolist() == [-1] * 20
    assert pq.read_table(tmp_path / "export/vectors-tags.parquet").num_rows == 0
    samples = [{"user": "1", "site": "0", "tags": "t1|t2"}, {"user": "2", "site": "0", "tags": ""}]
    first, second = manuals_scorer()(tmp_path / "export")(samples).tolist()
    assert 0 < first < 1 and first == pytest.approx(second, abs=1e-7)


def test_every_table_may_be_managed(tmp_path):
    entry = "{rows: 40, managed: true}"
    overrides = [f"data.ids={{user: {entry}, movie: {entry}}}", f"data.multi_hot.genres={entry}", "train.batch_size=8"]
    overrides += ["train.micro_batches=2", "model.interaction=dcn", "sharding.dedup=true"]
    summary = train(tmp_path, 2, *overrides, config=MOVIES, data=write_ratings_folder(tmp_path / "data"))
    assert {name: each["ids"] for name, each in summary.managed_tables.items()} == {
        "user": 13,
        "movie": 10,
        "genres": 2,
    }
    assert summary.auc > 0.99


def test_a_job_that_only_hashes_reports_no_managed_tables(tmp_path):
    job = log_job(tmp_path, "data.ids.user.managed=false", "data.multi_hot={}")
    on_ranks(1, run, job, tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert "managed_tables" not in summary
    assert summary["job"]["data"]["ids"]["user"] == {
        "column": None,
        "table": None,
        "rows": 64,
        "managed": False,
        "min_count": 1,
        "ttl": None,
    }
