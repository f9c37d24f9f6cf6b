"""Where each release's records are: a folder beside this file, named for the release's version."""

import json
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def read_json(path):
    return json.loads(path.read_text())


def write_json(content, path):
    path.write_text(_compact(content) + "\n")


def _compact(value, indent=""):
    """JSON with each list, and each short dict, on one line."""
    text = json.dumps(value)
    if not isinstance(value, dict) or len(text) <= 100:
        return text
    lines = ",\n".join(f"{indent} {json.dumps(key)}: {_compact(each, indent + ' ')}" for key, each in value.items())
    return f"{{\n{lines}\n{indent}}}"
