"""Configs as people write them: each works, or is refused with its file, line and fix."""

import json
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from recplug import ConfigError, ShardingConfig
from recplug.app.dlrm.config import load_job, parse_override
from recplug.config import load_config
from recplug.schema import Section, read_yaml, syntax

CLEAN = """\
# café
comm:
  forward: mx4
  group_size: 16
dedup: true
optimizer: {name: rowwise_adagrad, lr: 0.001}
cluster: {batch_size_per_rank: 100000}
tables:
  user: {sharding: grid_shard, ranks: [0, 1]}
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(text, encoding="utf-8"):
        Path("c.yaml").write_bytes(text.encode(encoding))
        return "c.yaml"

    return save


def refusal(source, load=load_config):
    with pytest.raises(ConfigError) as raised:
        load(source)
    assert len(str(raised.value)) < 1000
    return str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encodings_and_line_ends(saved, encoding, line_end):
    text = CLEAN.replace("user", "année")
    assert load_config(saved(text.replace("\n", line_end), encoding)) == ShardingConfig(**yaml.safe_load(text))


@pytest.mark.parametrize(("text", "encoding"), [("piña: 5 €", "cp1252"), ("# 大阪、東京", "shift_jis")])
def test_a_config_that_is_not_unicode_is_refused(saved, text, encoding):
    message = "c.yaml, line 2 is not utf-8 text; save the config as UTF-8"
    assert refusal(saved(f"dedup: true\n{text}", encoding)) == message


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        *(("0.001", each) for each in ("1e-3", "1E-03", ".001", "0.0010", "'0.001'", "!!float 1e-3")),
        *(("100000", each) for each in ("1e5", "100_000", "1.0e+5", "100000.0", '"100000"', "0x186A0")),
        *(("rowwise_adagrad", each) for each in ("RowWiseAdagrad", "row-wise Adagrad", "ROW_WISE_ADAGRAD")),
        *(("grid_shard", each) for each in ("Grid-Shard", "GRID")),
        *(("true", each) for each in ("yes", "True", "ON")),
        ("mx4", "MX4"),
        ("16", "'16'"),
        ("[0, 1]", "[00, 01,]"),
        ("dedup: ", "dedup:\t"),
        ("# café", "%YAML 1.1\n---"),
        ("1]}\n", "1]}\n---\n# nothing more\n"),
        ("  forward: mx4", "  <<: [&a {forward: mx4, group_size: 8}, {forward: mx8}, *a]"),
        (CLEAN, json.dumps(yaml.safe_load(CLEAN), indent="\t")),
        (CLEAN, json.dumps(yaml.safe_load(CLEAN), separators=(",", ":"))),
    ],
)
def test_other_spellings_mean_the_same(saved, clean, written):
    assert load_config(saved(CLEAN.replace(clean, written))) == ShardingConfig(**yaml.safe_load(CLEAN))


def test_dicts_and_overrides_take_them_too():
    config = load_config({"comm": {"forward": "MX4"}, "optimizer": "None", "tables": {7: {"sharding": "Table-Wise"}}})
    assert (config.comm.forward, config.optimizer, config.table("7").sharding) == ("mx4", None, "table_wise")
    job = load_job("criteo", ["data.hash_rows=1e6", "train.optimizer.name=SGD", "train.seed=9007199254740993e0"])
    assert (job.data.hash_rows, job.train.optimizer.name, job.train.seed) == ((10**6,), "sgd", 2**53 + 1)


@pytest.mark.parametrize(
    ("clean", "written", "line", "fix"),
    [
        ("  forward", "\tforward", 3, "indented with a tab; use spaces"),
        ("  group_size", "\tgroup_size", 4, "indented with a tab; use spaces"),
        ("  forward", "\xa0\xa0forward", 3, "non-breaking"),
        ("dedup: ", "dedup:\xa0", 5, "non-breaking"),
        ("mx4", "mx4\u200b", 3, "invisible"),
        ("user", "\u201cuser\u201d", 9, "curly quotes"),
        ("name: ", "name:", 6, "a colon and a space"),
        ("forward: ", "forward:", 3, "a colon and a space"),
        ("dedup: ", "dedup = ", 5, "a colon and a space"),
        ("user", "*", 9, "glob in quotes"),
        ("user", "*_id", 9, "glob, put it in quotes"),
        ("group_size: 16", "forward: mx8", 4, "'forward' is repeated; remove this one, or that of c.yaml, line 3"),
        ("# café", "```yaml", 1, "remove the lines of backticks"),
        ("dedup", "// why\ndedup", 5, "a comment starts with `#`"),
        ("dedup", "---\ndedup", 5, "second document"),
        ("dedup", "\0dedup", 5, "is no text"),
        ("true", "!!python/name:os.getcwd", 5, "no tag"),
        ("0.001}", "0.001", 7, "from line 6"),
        ("0.001", "0,001", 6, "no comma"),
        ("100000", "'100,000'", 7, "no comma"),
        ("100000", "100.000", 7, "no dot"),
        ("100000", "0100", 7, "octal"),
        ("100000", "1:30", 7, "should be a valid integer, not '1:30'"),
        ("100000", "2024-13-45", 7, "should be a valid integer, not '2024-13-45'"),
        ("100000", "1.5e0", 7, "should be a valid integer"),
        ("100000", "1e9999", 7, "64 bits"),
        ("100000", "yes", 7, "not 'yes'"),
        ("[0, 1]", "[0, true]", 9, "ranks: cannot be true"),
        ("[0, 1]", "2", 9, "square brackets"),
        ("mx4", "", 3, "has no value"),
        ("group_size", "group-size", 4, "did you mean 'group_size'?"),
        ("rowwise_adagrad", "adagard", 6, "did you mean 'adagrad'?"),
        ("grid_shard", "row_wise", 9, "tables.user: `ranks` needs"),
    ],
)
def test_a_slip_is_named_with_its_line(saved, clean, written, line, fix):
    message = refusal(saved(CLEAN.replace(clean, written)))
    assert message.startswith(f"c.yaml, line {line}: ") and fix in message


def test_pyyaml_without_its_c_parser(saved, monkeypatch):
    monkeypatch.setattr(syntax, "_Parser", yaml.SafeLoader)
    assert load_config(saved(CLEAN)) == ShardingConfig(**yaml.safe_load(CLEAN))
    assert "line 3: not valid YAML: this line is indented with a tab" in refusal(saved(CLEAN.replace("  f", "\tf")))


def test_a_line_is_named_only_for_what_the_file_says(saved):
    path = saved("train:\n  epochs: 0\n  seed: 1\nsharding:\n  dedup: 2")
    assert refusal(path).startswith("c.yaml, line 5: dedup")
    message = refusal(path, lambda path: load_job(path, ["train.seed=-1"]))
    assert "c.yaml, line 2: train.epochs" in message and "c.yaml with its overrides: train.seed" in message


class Columns(Section):
    one: str = ""
    many: tuple[str, ...] = ()
    named: dict[str, str] | None = None
    either: int | str | Literal["auto"] = 0


@pytest.mark.parametrize(
    "name", ["7", "010", "1.10", "1.5", "1e3", "1_0", "-0", "1:30", "2024-01-01", "no", "true", "AUTO"]
)
def test_names_stay_as_written(saved, name):
    text = f"one: {name}\nmany: [{name}]\nnamed: {{{name}: {name}, null: x}}\neither: {name}"
    found = Columns.parse(read_yaml(saved(text)), "")
    assert (found.one, found.many, found.named) == (name, (name,), {name: name, "null": "x"})
    assert found.either == (7 if name == "7" else name)


@pytest.mark.parametrize("character", "\t ,;|:#-")
def test_a_value_of_one_character(saved, character):
    assert Columns.parse(read_yaml(saved(f"one: {json.dumps(character)}")), "").one == character
    assert parse_override(f"one={character}") == (["one"], character)


def test_a_plan_of_many_tables_loads(saved):
    names = [f"t{index}" for index in range(10_000)]
    entries = "".join(f"  {name}: {{sharding: table_wise, rank: {rank}}}\n" for rank, name in enumerate(names))
    config = load_config(saved(f"tables:\n{entries}"))
    config.check_patterns(names)
    assert config.table("t9999").rank == 9999


def _doubled(times):
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(times))


TOO_MUCH = {
    "nesting": ("[" * 100_000, "may nest 32 deep"),
    "aliases": (_doubled(60), "500,000 keys and values"),
    "recursion": ("tables: &a {t: *a}", "no anchor of that name ends before it"),
    "text": ("indices: " + "9" * 20_000, "10,000 characters"),
}


@pytest.mark.parametrize(("text", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_limits_on_files_and_overrides(saved, text, message):
    assert message in refusal(saved(text))
    assert message in refusal([f"sharding={text}"], lambda overrides: load_job(overrides=overrides))


def test_limits_on_size_and_dicts(saved):
    assert "16 MB" in refusal(saved("#" * 16_000_001))
    assert "32 deep" in refusal(["a." * 5000 + "a=1"], lambda overrides: load_job(overrides=overrides))
    endless = {}
    endless["tables"] = endless
    assert "contains itself" in refusal(endless)
    assert "500,000 keys and values" in refusal({"tables": [[0] * 2000] * 10**6})


@pytest.mark.parametrize(
    "source",
    [
        {"x" * 9000: 1},
        {"indices": "x" * 9000},
        {"dedup": 10**9000},
        {"comm": [["x" * 9000] * 50] * 50},
        {"tables": {"x" * 9000: {"rank": -1}}},
        {"tables": {str(index): {"rank": -1} for index in range(1000)}},
        "x" * 9000,
        "a\0b",
    ],
    ids=range(8),
)
def test_messages_stay_short(source):
    refusal(source)


@given(st.integers(0, len(CLEAN)), st.integers(0, 8), st.text("\t\n :,#&*!|>'\"%@`{}[]<?-=.~\\0e\xa0é", max_size=5))
def test_a_damaged_config_raises_no_other_error(start, length, inserted):
    try:
        ShardingConfig.parse(syntax.parse_yaml(CLEAN[:start] + inserted + CLEAN[start + length :], str), "1")
    except ConfigError as error:
        assert str(error).partition(":")[0].isdigit()  # the line
