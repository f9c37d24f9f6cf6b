"""Where each release's records are: a folder beside this file, named for the release's version."""

import json
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FOLDER = Path(__file__).parent


def recorded(pattern):
    """Each release's records of this name. A format has none from the releases before it."""
    paths = sorted(FOLDER.glob(f"*.*.*/{pattern}"))
    assert paths, f"no release has recorded {pattern}"
    return paths


RELEASES = [path.parent for path in recorded("tables")]


def curves(run):
    """A run's TensorBoard scalars, by tag and step."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: {str(each.step): each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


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
