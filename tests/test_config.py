import pytest

from recplug import ConfigError, ShardingConfig
from recplug.config import load_config
from recplug.formats.spec import WireFormat


def test_the_empty_config_is_lossless(tmp_path):
    (tmp_path / "empty.yaml").write_text("")
    for source in (None, {}, tmp_path / "empty.yaml", {"comm": None, "tables": None}, {"data": {}}):
        comm = load_config(source).comm_of("any")
        assert comm.forward_format == comm.backward_format == WireFormat("fp32")


def test_the_first_match_wins_and_inherits_the_rest():
    tables = {"tag_a": {"comm": {"group_size": 8}}, "tag_*": {"comm": {"forward": "bf16"}}}
    config = load_config({"sharding": {"comm": {"forward": "mx4", "backward": "fp16"}, "tables": tables}})
    assert config.comm_of("tag_a").forward_format == WireFormat("mx4", 8)
    assert (config.comm_of("tag_b").forward, config.comm_of("tag_b").backward) == ("bf16", "fp16")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"tabels": {}}, "unknown key 'tabels'; did you mean 'tables'?"),
        (
            {"tables": {"t": {"comm": {"foward": "mx4"}}}},
            "tables.t.comm: unknown key 'foward'; did you mean 'forward'?",
        ),
        ({"comm": {"forward": "fp8"}}, "comm.forward: .*'fp8'"),
        ({"comm": {"group_size": 12}}, "comm.group_size: should be 8, 16 or 32, not 12"),
        ({"comm": "mx4"}, "comm: expected a block of keys"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr"),
        ({"tables": {"t": {"rank": 1}}}, "`rank` needs `sharding: table_wise`"),
        ({"tables": {"t": {"sharding": "table_wise", "rank": True}}}, "rank: cannot be true"),
        ({"tables": {"t": {"sharding": "table_wise", "ranks": [1]}}}, "`ranks` needs"),
        ({"tables": {"t": {"sharding": "data_parallel", "comm": {"backward": "mx4"}}}}, "remove its `comm`"),
        ({"data": {}, "comm": {}}, "move it under `sharding:`"),
        ({"data": {}, "shardng": {}}, "did you mean 'sharding'?"),
    ],
)
def test_mistakes_are_named(block, message):
    with pytest.raises(ConfigError, match=message):
        load_config(block)


@pytest.mark.parametrize(
    ("text", "message"),
    [("indices: auto\nindices: int64\n", "line 2: key 'indices' is repeated"), ("comm: {forward\n", "line 2")],
)
def test_broken_files_are_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"bad.yaml, {message}"):
        load_config(tmp_path / "bad.yaml")
    with pytest.raises(ConfigError, match="cannot read config"):
        load_config(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("tables", "message"),
    [({"usr": {}}, "'usr' matches no table; did you mean 'user'?"), ({"*": {}, "user": {}}, "'user' never applies")],
)
def test_patterns_must_take_effect(tables, message):
    with pytest.raises(ConfigError, match=message):
        ShardingConfig(tables=tables).check_patterns(["user", "movie"])
