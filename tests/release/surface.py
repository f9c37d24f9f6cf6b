"""Describes the released surface of the recplug that is imported, as plain JSON values."""

import dataclasses
import importlib
import inspect
import os
import tomllib
from enum import Enum
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import torchx
import typer.main
import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import recplug
import recplug.cli
import recplug.launch
import recplug.shipped

ROOT = Path(recplug.__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def job_model():
    """The job config's model. It is internal, so this is the one place to change when it moves."""
    return importlib.import_module(f"recplug.{'dlrm' if (ROOT / 'recplug/dlrm').is_dir() else 'jobs'}.config").Job


def describe(inherited=False):
    """A record holds only what recplug itself defines. What is checked against it also has what is `inherited`."""
    names = {name: getattr(recplug, name) for name in recplug.__all__}
    stats = inspect.getmodule(recplug.wire_stats)
    return {
        "modules": {name: each.__module__ for name, each in names.items()},
        "signatures": _signatures(names | _public(recplug.launch) | _public(recplug.shipped), inherited),
        "bases": {name: _bases(each, inherited) for name, each in names.items() if inspect.isclass(each)},
        "constants": {"TWA": recplug.TWA.value, "shipped.FOLDER": str(recplug.shipped.FOLDER.relative_to(ROOT))},
        "fields": {
            each.__name__: [field.name for field in dataclasses.fields(each)]
            for each in (stats.WireStats, stats.WireError)
        },
        "commands": commands(recplug.cli.app),
        "sharding keys": config_keys(recplug.ShardingConfig),
        "job keys": config_keys(job_model()),
        "shipped configs": {name: _meaning(name) for name in recplug.shipped.shipped_names()},
        "files": {
            "schemas": sorted(path.name for path in recplug.shipped.FOLDER.glob("*.json")),
            "scripts": sorted(path.name for path in (ROOT / "scripts").iterdir() if path.is_file()),
            "executable scripts": sorted(
                path.name for path in (ROOT / "scripts").iterdir() if path.is_file() and os.access(path, os.X_OK)
            ),
        },
        "entry points": {
            f"{group}: {name}": target
            for group, entries in {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}.items()
            for name, target in entries.items()
        },
    }


def _public(module):
    return {
        f"{module.__name__.removeprefix('recplug.')}.{name}": each
        for name, each in vars(module).items()
        if not name.startswith("_") and inspect.getmodule(each) is module
    }


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "recplug"


def _signatures(names, inherited):
    found = {}
    for name, each in names.items():
        # An exception's constructor is Python's own, and has no signature.
        if callable(each) and not (inspect.isclass(each) and issubclass(each, Exception)):
            found[name] = signature(each)
        if inspect.isclass(each):
            owners = [kind for kind in each.__mro__ if _is_ours(kind) or (inherited and kind is not BaseModel)]
            for key in sorted({key for kind in owners for key in vars(kind) if not key.startswith("_")}):
                if inspect.isfunction(method := getattr(each, key, None)) or inspect.ismethod(method):
                    found[f"{name}.{key}"] = signature(method)
    return found


class _Source(str):
    __repr__ = str.__str__


def signature(function):
    """As Python source, without annotations."""
    parameters = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _default(value):
    if isinstance(value, Enum):
        return _Source(f"{type(value).__name__}.{value.name}")
    if isinstance(value, BaseModel) or repr(value) == "<factory>":  # the config's keys have these defaults
        return _Source("...")
    if isinstance(value, str) and value == torchx.IMAGE:  # it names the installed torchx's version
        return _Source("torchx.IMAGE")
    return value


def _bases(kind, inherited):
    """The classes outside recplug that it derives from."""
    bases = kind.__mro__ if inherited else [base for each in kind.__mro__ if _is_ours(each) for base in each.__bases__]
    return sorted({base.__name__ for base in bases if not _is_ours(base)})


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [each.value for each in annotation]
    return [choice for each in get_args(annotation) for choice in _choices(each)]


def _setting(required, default, annotation):
    entry = {"required": True} if required else {"default": to_jsonable_python(default)}
    return entry | ({"choices": choices} if (choices := _choices(annotation)) else {})


def commands(app):
    """Each command's flags by name, and its arguments by place."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        hints, entries, place = get_type_hints(command.callback), {}, 0
        for parameter in command.params:
            entry = _setting(parameter.required, parameter.default, hints[parameter.name])
            entry |= {"repeatable": True} if parameter.multiple or parameter.nargs == -1 else {}
            if parameter.param_type_name == "argument":
                place += 1
                entries[f"argument {place}"] = {"name": parameter.metavar or parameter.name.upper()} | entry
            else:
                entry |= {"switch": True} if parameter.is_flag else {}
                entries |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], entry)
        found[name] = entries
    return found


def config_keys(model, prefix="", defaults=None):
    """By dotted key, with NAME for a name of the user's. `defaults` is the block that applies if none is given."""
    found = {}
    for name, field in model.model_fields.items():
        key = prefix + name
        default = getattr(defaults, name) if defaults else field.get_default(call_default_factory=True)
        block, path = _block_in(field.annotation, key)
        if not isinstance(default, BaseModel):
            found[key] = _setting(field.is_required() and not defaults, default, field.annotation)
        elif block is recplug.ShardingConfig:  # its keys have a record of their own
            found[key] = {"default": default.model_dump(mode="json", exclude_defaults=True)}
            continue
        if block:
            found |= config_keys(block, f"{path}.", default if isinstance(default, BaseModel) else None)
    return found


def _block_in(annotation, path):
    if inspect.isclass(annotation) and get_origin(annotation) is None and issubclass(annotation, BaseModel):
        return annotation, path
    path += ".NAME" if get_origin(annotation) is dict else ""
    return next((found for each in get_args(annotation) if (found := _block_in(each, path))[0]), (None, path))


def _meaning(name):
    """A shipped config's parsed values, where they differ from the defaults."""
    block = yaml.safe_load(recplug.shipped.find_config(name).read_text())
    model = job_model() if "data" in block else recplug.ShardingConfig
    return model.model_validate(block).model_dump(mode="json", exclude_defaults=True)
