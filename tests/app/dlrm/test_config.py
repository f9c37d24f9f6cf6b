from pathlib import Path

import pytest

from recplug import ConfigError
from recplug.app.dlrm.config import DEFAULT_JOB, Job, load_job
from recplug.config import load_config
from recplug.schema import read_yaml
from tests.app.data.files import CONFIGS


@pytest.mark.parametrize("path", [DEFAULT_JOB, *sorted(CONFIGS.rglob("*.yaml"))], ids=lambda path: path.name)
def test_every_shipped_config_loads(path):
    sharding = load_config(path)
    if read_yaml(path).keys() & Job.model_fields.keys():
        assert load_job(path).sharding == sharding


@pytest.mark.parametrize("name", ["movies.yaml", "criteo.yaml"])
def test_presets_use_mx4_both_ways(name):
    comm = load_job(CONFIGS / name).sharding.comm
    assert (comm.forward, comm.backward) == ("mx4", "mx4")


def test_overrides_are_yaml_and_apply_in_order():
    job = load_job(
        overrides=[
            "train.epochs=2",
            "train.epochs=3",
            "train.optimizer.lr=1e-3",
            "model.over_layers=[8, 4]",
            "sharding.tables.user={sharding: table_wise, rank: 1}",
        ]
    )
    assert (job.train.epochs, job.train.optimizer.lr, job.model.over_layers) == (3, 0.001, (8, 4))
    assert job.sharding.tables["user"].rank == 1
    assert job.train.batch_size == load_job().train.batch_size


@pytest.mark.parametrize("text", ["2024", "a: b #c", "[x]=y", "yes"])
def test_a_path_is_taken_as_written(text):
    assert load_job(CONFIGS / "movies.yaml", [f"data.path={text}"]).data.path == Path(text)
    assert load_job(CONFIGS / "movies.yaml", ["data.path=other"], Path(text)).data.path == Path(text)


def test_an_override_leaves_an_alias_alone(tmp_path):
    (tmp_path / "job.yaml").write_text("train: {optimizer: &o {name: sgd, lr: 1}}\nsharding: {optimizer: *o}")
    job = load_job(tmp_path / "job.yaml", ["train.optimizer.lr=2"])
    assert (job.train.optimizer.lr, job.sharding.optimizer.lr) == (2, 1)


def test_tables_default_to_the_dense_optimizer():
    job = load_job(overrides=["sharding.optimizer=null", "train.optimizer={name: sgd, lr: 0.5}"])
    optimizer = job.sharding_for(2).optimizer
    assert (optimizer.name, optimizer.lr) == ("sgd", 0.5)
    assert load_job().sharding_for(2).optimizer.name == "rowwise_adagrad"


def test_shard_knows_every_block_of_a_job():
    assert load_config(dict.fromkeys(Job.model_fields)) == load_config(None)


def test_a_dumped_job_loads_again():
    job = load_job(CONFIGS / "movies.yaml", data=Path("folder"))
    assert Job.parse(job.model_dump(mode="json"), "summary") == job


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "did you mean 'epochs'"),
        ("train.epochs=0", "train.epochs: should be greater than 0"),
        ("train.epochs", "is not key=value"),
        ("train..epochs=1", "is not key=value"),
        ("train.batch_size.x=1", "train.batch_size is 1024, not a block"),
        ("model.over_layers=[1,", "not valid YAML"),
        ("data.path=clicks.tsv", "synthetic data reads no file"),
        ("data.hash_rows=7", "needs `source: criteo`"),
        ("sharding.comm.forward=mx5", "sharding.comm.forward: should be"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        load_job(overrides=[override])


@pytest.mark.parametrize(
    ("text", "message"),
    [("comm: {forward: mx4}", "move it under `sharding:`"), ("- data", "not a job config"), ("trian:", "'train'")],
)
def test_a_file_that_is_no_job_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_job(tmp_path / "job.yaml")
