"""A program that was written against a release keeps working. A failure here is mended in recplug, not in a record."""

import pkgutil
from copy import deepcopy

import pytest

from tests.release.compatibility import breaks, signature_breaks
from tests.release.records import RELEASES, read_json
from tests.release.surface import describe, signature

GONE = object()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_surface_has_only_grown(release):
    recorded = read_json(release / "surface.json")
    problems = breaks(recorded, describe(inherited=True))
    assert not problems, "\n".join(problems)
    for target in recorded["entry points"].values():
        assert pkgutil.resolve_name(target)


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, d=3, *, c=2: None, False),
        (lambda a, b=1, *, d=3, c=2: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
    ids=lambda each: signature(each) if callable(each) else None,
)
def test_a_planted_signature_is_judged(now, is_break):
    assert bool(list(signature_breaks("(a, b=1, *, c=2)", signature(now)))) == is_break


def planted(path, value):
    """What breaks if the first release's surface gets this value at this path."""
    recorded = read_json(RELEASES[0] / "surface.json")
    block = changed = deepcopy(recorded)
    *parents, last = path.split("/")
    for key in parents:
        block = block[key]
    if value is GONE:
        del block[last]
    else:
        block[last] = value
    return breaks(recorded, changed)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("modules/shard", GONE),
        ("modules/shard", "recplug.elsewhere"),
        ("signatures/shard", "(config, model=None)"),
        ("signatures/TWAMetric.compute", GONE),
        ("bases/ConfigError", ["Exception"]),
        ("fields/WireError", ["backward", "forward"]),
        ("commands/plan", GONE),
        ("commands/train/--out", GONE),
        ("commands/train/--set/repeatable", GONE),
        ("commands/train/--overwrite/switch", GONE),
        ("commands/train/argument 2", {"name": "RUN", "required": True}),
        ("commands/compare/--seeds/default", 4),
        ("sharding keys/dedup/default", True),
        ("sharding keys/indices/choices", ["auto", "int64"]),
        ("job keys/train.epochs", GONE),
        ("job keys/train.steps", {"required": True}),
        ("shipped configs/balanced/comm/forward", "mx4"),
        ("shipped configs/lossless/indices", "int64"),
        ("files/scripts", ["setup"]),
        ("entry points/console_scripts: recplug", GONE),
    ],
)
def test_a_planted_break_is_found(path, value):
    assert planted(path, value)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("modules/new", "recplug.new"),
        ("fields/WireError", ["forward", "backward", "new"]),
        ("commands/new", {"argument 1": {"name": "RUN", "required": True}}),
        ("commands/train/--new", {"default": None}),
        ("sharding keys/indices/choices", ["auto", "int16", "int32", "int64"]),
        ("job keys/train.new", {"default": 1}),
        ("job keys/train.new.NAME.size", {"required": True}),
        ("shipped configs/new", {"dedup": True}),
    ],
)
def test_planted_growth_passes(path, value):
    assert planted(path, value) == []
