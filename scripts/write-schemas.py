"""Writes the JSON Schemas in recplug/configs/. The models give the keys, and docs/config.md their descriptions.

.venv/bin/python scripts/write-schemas.py
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from recplug.app.dlrm.config import Job
from recplug.config import ShardingConfig
from recplug.schema import Section

CHECKOUT = Path(__file__).resolve().parents[1]
# Each file's model, and that model's place in a job.
MODELS = {"sharding.schema.json": (ShardingConfig, "sharding"), "job.schema.json": (Job, "")}
REFERENCE = CHECKOUT / "docs" / "config.md"


class Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """A field's own validator takes a short form: one value for a list, or names alone for named entries."""
        full = super().function_before_schema(schema)
        if schema["function"]["function"].__name__ in vars(Section) or schema.get("json_schema_input_schema"):
            return full
        if "items" in full:
            return {"anyOf": [full["items"], full]}
        name = {"type": ["string", "integer"]}
        return {"anyOf": [name, {"type": "array", "items": name}, full]} if full.get("additionalProperties") else full


def documented_keys() -> Iterator[tuple[str, str]]:
    """From the tables that have a column "meaning", and start with "key" or "key under `BLOCK`"."""
    for table in re.findall(r"(?:^\|.*\n)+", REFERENCE.read_text(), re.M):
        head, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in table.splitlines())
        if (under := re.fullmatch(r"key(?: under `(.+)`)?", head[0])) and "meaning" in head:
            for row in rows:
                for key in re.findall("`(.+?)`", row[0]):
                    path = _joined(under[1], key)
                    if path.partition(".")[0] not in Job.model_fields:
                        path = _joined("sharding", path)
                    text = re.sub(r"\[(.+?)\]\(\S+?\)", r"\1", row[head.index("meaning")])
                    yield re.sub(r"\b[A-Z]+\b", "NAME", path), text.replace("\\|", "|").replace("**", "")


def _joined(*parts: str | None) -> str:
    return ".".join(filter(None, parts))


class Writer:
    """Puts each block's schema where it is used, since its keys mean something else in each place."""

    def __init__(self, model: type[Section], path: str) -> None:
        self.undocumented: list[str] = []
        self._meanings = dict(documented_keys())
        generated = model.model_json_schema(schema_generator=Generator)
        self._blocks = generated.pop("$defs")
        self.schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | self._inlined(generated, path)

    def _inlined(self, schema: dict[str, Any], path: str) -> dict[str, Any]:
        if "$ref" in schema:
            schema = self._blocks[schema["$ref"].rpartition("/")[2]]
        schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
        if schema.get("type") == "object":
            schema["type"] = ["object", "null"]  # a key with nothing under it
        if "anyOf" in schema:
            schema["anyOf"] = [self._inlined(each, path) for each in schema["anyOf"]]
        for key, inner in (("items", path), ("additionalProperties", _joined(path, "NAME"))):
            if isinstance(schema.get(key), dict):
                schema[key] = self._inlined(schema[key], inner)
        if "properties" in schema:
            schema["properties"] = {key: self._key(each, path, key) for key, each in schema["properties"].items()}
        return schema

    def _key(self, schema: dict[str, Any], block: str, key: str) -> dict[str, Any]:
        path = _joined(block, key)
        schema = self._inlined(schema, path)
        of_block = self._meanings.get(block.removesuffix(".NAME"), "")
        if path in self._meanings:
            return {"description": self._meanings[path]} | schema
        if re.search(rf"`[^`]*\b{key}\b[^`]*`", of_block):  # the block's own row covers it
            return {"description": of_block} | schema
        if not any(each.startswith(f"{path}.") for each in self._meanings):
            self.undocumented.append(path)
        return schema


if __name__ == "__main__":
    for name, (model, path) in MODELS.items():
        writer = Writer(model, path)
        (CHECKOUT / "recplug" / "configs" / name).write_text(json.dumps(writer.schema, indent=2) + "\n")
        print(f"Wrote {name}", *(f"\n  docs/config.md lacks {key}" for key in writer.undocumented), sep="")
