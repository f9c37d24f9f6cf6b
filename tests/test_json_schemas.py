import json
import runpy

import jsonschema
import pytest
import yaml

from recplug import ConfigError
from recplug.app.dlrm.config import Job
from recplug.config import ShardingConfig
from recplug.shipped import FOLDER, shipped_names
from tests.app.data.files import CHECKOUT

SCRIPT = runpy.run_path(str(CHECKOUT / "scripts" / "write-schemas.py"))


def stored(name):
    return json.loads((FOLDER / name).read_text())


def is_valid(block):
    kind = "job" if block.keys() & Job.model_fields.keys() else "sharding"
    return jsonschema.Draft7Validator(stored(f"{kind}.schema.json")).is_valid(block)


@pytest.mark.parametrize("name", SCRIPT["MODELS"])
def test_the_schema_is_current_and_the_manual_has_every_key(name):
    writer = SCRIPT["Writer"](*SCRIPT["MODELS"][name])
    assert writer.undocumented == []
    assert stored(name) == writer.schema, "run `python scripts/write-schemas.py`"
    jsonschema.Draft7Validator.check_schema(writer.schema)


@pytest.mark.parametrize("name", shipped_names())
def test_shipped_configs_are_valid(name):
    assert is_valid(yaml.safe_load((FOLDER / f"{name}.yaml").read_text()))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("{comm: , tables: {t: , u: {sharding: grid, ranks: [0]}}, optimizer: null}", True),
        ("data: {source: criteo, hash_rows: 7}", True),
        ("data: {source: criteo, hash_rows: 0}", False),
        ("comm: {foward: mx4}", False),
        ("optimizer: {name: adagard}", False),
        ("tables: {t: {comm: {group_size: 12}}}", False),
        ("sharding: {cluster: {hosts: 0}}", False),
    ],
)
def test_the_schemas_agree_with_the_models(text, valid):
    block = yaml.safe_load(text)
    model = Job if block.keys() & Job.model_fields.keys() else ShardingConfig
    assert is_valid(block) == valid
    if valid:
        model.parse(block, "")
    else:
        with pytest.raises(ConfigError):
            model.parse(block, "")
