"""What a user's program can name in the recplug that is imported, as a set of short facts for each subject.

surface.json has those facts that the user docs of some release show.
"""

import inspect
import json
import os
import pkgutil
import re
import tomllib
from enum import Enum
from pathlib import Path
from typing import get_args, get_type_hints

import typer.main

import recplug
import recplug.launch
import recplug.shipped

ROOT = Path(recplug.__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_NOT_FOR_USERS = {"architecture.md", "upgrading.md"}  # the second names what is gone
_NEEDS = "needs "


def breaks(recorded, current):
    """A program breaks if a fact is lost, or if it has to give something that it could leave out before."""
    found = []
    for subject, old in recorded.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        old, new = set(old), set(current[subject])
        found += [f"{subject} has lost `{fact}`" for fact in sorted(old - new) if not fact.startswith(_NEEDS)]
        found += [f"{subject} now {fact}" for fact in sorted(new - old) if fact.startswith(_NEEDS)]
    return found


def describe():
    return {subject: {fact for fact, _ in facts} for subject, _, facts in _subjects()}


def documented():
    """The part of `describe` whose names stand in the README, the manual or the examples."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
    text = "\n".join(page.read_text() for page in pages if page.name not in _NOT_FOR_USERS)

    def shown(*names):
        return all(re.search(rf"(?<![\w-]){re.escape(str(name))}(?![\w-])", text) for name in names)

    return {
        subject: {fact for fact, names in facts if shown(*names)} for subject, name, facts in _subjects() if shown(name)
    }


def _subjects():
    """Each subject, its name in the docs, and its facts, each of those with the names that it involves."""
    for name in recplug.__all__:
        yield f"recplug.{name}", f"recplug.{name}", _object(getattr(recplug, name))
    for name in ("recplug.accelerate.RecplugAccelerator", "recplug.lightning.RecplugStrategy"):
        yield name, name, _object(pkgutil.resolve_name(name))
    yield "torchx run recplug.dlrm", "recplug.dlrm", _component(recplug.launch.dlrm)
    app = inspect.getmodule(pkgutil.resolve_name(PROJECT["scripts"]["recplug"])).app
    for name, command in typer.main.get_command(app).commands.items():
        yield f"recplug {name}", f"recplug {name}", _command(command)
    for kind in ("sharding", "job"):
        schema = json.loads((recplug.shipped.FOLDER / f"{kind}.schema.json").read_text())
        schema["properties"].get("sharding", {}).pop("properties", None)  # they have a schema of their own
        yield from _blocks(schema, f"{kind} config", kind)
    yield "shipped configs", "recplug", [(path.stem, [path.stem]) for path in recplug.shipped.FOLDER.glob("*.yaml")]
    yield "extras", "recplug", [(name, [name]) for name in PROJECT["optional-dependencies"]]
    for path in sorted((ROOT / "scripts").iterdir()):
        yield f"scripts/{path.name}", f"scripts/{path.name}", [("executable", [])] * os.access(path, os.X_OK)


def _setting(name, default=None, required=False, choices=()):
    yield name, [name]
    if required:
        yield _NEEDS + name, []
    elif isinstance(default, bool | int | float | str | list | Enum):
        yield f"{name} = {default.name if isinstance(default, Enum) else default}", [name]
    yield from ((f"{name}: {choice}", [name, choice]) for choice in choices)


def _object(value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if base.__name__ in ("ValueError", "RecMetric")]
        yield from ((f"is a {base}", [base]) for base in bases)
    # The config's arguments are its keys, and an exception's constructor is Python's own.
    if not callable(value) or value in (recplug.ShardingConfig, recplug.ConfigError, recplug.InputError):
        return
    for place, each in enumerate(inspect.signature(value).parameters.values(), 1):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield from _setting(each.name, each.default, each.default is each.empty)
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{each.name} is argument {place}", [each.name]


def _component(function):
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY:  # the default image names the version of torchx
            yield from _setting(
                f"--{name}", None if name == "image" else each.default or None, each.default is each.empty
            )


def _choices(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [each.value for each in annotation]
    return [choice for each in get_args(annotation) for choice in ([each] if type(each) is str else _choices(each))]


def _command(command):
    hints = get_type_hints(command.callback)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for place, each in enumerate(arguments, 1):
        yield from ((fact, []) for fact, _ in _setting(f"argument {place}", required=each.required))
    for each in command.params:
        for flag in () if each in arguments else (*each.opts, *each.secondary_opts):
            yield from _setting(flag, None if each.is_flag else each.default, each.required, _choices(hints[each.name]))
            yield from [(f"{flag} is repeatable", [flag])] * each.multiple


def _alternatives(schema):
    return [schema, *(inner for each in schema.get("anyOf", ()) for inner in _alternatives(each))]


def _blocks(schema, subject, name):
    """Each block of a config's JSON Schema is a subject, with NAME for a name of the user's."""
    for block in _alternatives(schema):
        if isinstance(block.get("additionalProperties"), dict):
            yield from _blocks(block["additionalProperties"], f"{subject} NAME", name)
        facts = []
        for key, value in block.get("properties", {}).items():
            choices = [choice for each in _alternatives(value) for choice in each.get("enum", ())]
            facts += _setting(key, value.get("default"), key in block.get("required", ()), choices)
            yield from _blocks(value, f"{subject} {key}", key)
        if facts:
            yield subject, name, facts
