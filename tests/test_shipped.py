from pathlib import Path

import pytest

from recplug import ConfigError, ShardingConfig
from recplug.app.dlrm.config import load_job
from recplug.config import load_config
from recplug.shipped import FOLDER
from tests.app.data.files import CHECKOUT


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_bare_name_finds_the_shipped_config_beside_a_data_folder():
    Path("movies").mkdir()
    job = load_job("movies", data=Path("movies"), sharding="balanced")
    assert (job.data.source, job.data.path, job.sharding.comm.forward) == ("ratings", Path("movies"), "mx8")


def test_the_users_own_file_wins():
    Path("balanced").write_text("indices: int64")
    assert load_config("balanced").indices == "int64"


@pytest.mark.parametrize(
    "source", ["balanced.yaml", "./balanced", "configs/balanced.yaml", "balance", Path("balanced")]
)
def test_a_missing_path_stays_missing(source):
    with pytest.raises(ConfigError, match="give the bare name 'balanced'"):
        load_config(source)


def test_a_name_that_may_be_the_users_file_is_refused():
    Path("balanced.yaml").write_text("indices: int64")
    with pytest.raises(ConfigError, match=r"did you mean balanced\.yaml"):
        load_config("balanced")
    Path("smallest").symlink_to("gone")
    with pytest.raises(ConfigError, match="cannot read config smallest"):
        load_config("smallest")


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(ConfigError, match="shipped config: balanced, criteo, "):
        load_config("other.yaml")


def test_a_clone_has_the_shipped_configs_at_its_root():
    assert load_job(CHECKOUT / "configs/movies.yaml") == load_job(FOLDER / "movies.yaml")


def test_a_loaded_config_gives_the_keys_that_its_file_has():
    loaded = ShardingConfig.load("balanced").model_dump(exclude_unset=True)
    assert loaded == {"comm": {"forward": "mx8", "backward": "mx4", "group_size": 32}, "dedup": True}
