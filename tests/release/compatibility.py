"""The rules by which a surface may grow. Each yields a sentence for whatever would break a user's program."""

import ast


def breaks(recorded, current):
    return [
        f"{section}: {name}: {problem}"
        for section, entries in recorded.items()
        for name, problem in _RULES[section](entries, current[section])
    ]


def _each(rule):
    """Every recorded name has to stay, and to pass the rule."""

    def check(old, new):
        for name in old:
            for problem in rule(old[name], new[name]) if name in new else ["is gone"]:
                yield name, problem

    return check


def _same(old, new):
    if old != new:
        yield f"was {old!r}, and is now {new!r}"


def _none_lost(old, new):
    yield from (f"has lost {each!r}" for each in old if each not in new)


def _same_start(old, new):
    yield from _same(old, new[: len(old)])


def _parameters(signature):
    """The positional names, the names that work as keywords, each name's default or None, and the `*` and `**`."""
    args = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [each.arg for each in (*args.posonlyargs, *args.args)]
    names = [*positional, *(each.arg for each in args.kwonlyargs)]
    values = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    stars = [star for star, each in (("*args", args.vararg), ("**kwargs", args.kwarg)) if each]
    return positional, names[len(args.posonlyargs) :], defaults, stars


def signature_breaks(old, new):
    positional, keywords, defaults, stars = _parameters(old)
    new_positional, new_keywords, new_defaults, new_stars = _parameters(new)
    # A new parameter in front of `*args` would take the first of them.
    yield from (_same if "*args" in stars else _same_start)(positional, new_positional)
    yield from _none_lost([*keywords, *stars], [*new_keywords, *new_stars])
    for name, default in new_defaults.items():
        if name not in defaults and default is None:
            yield f"has a new required parameter {name!r}"
        elif defaults.get(name) not in (None, default):
            yield f"the default of {name!r} was {defaults[name]}, and is now {default or 'gone'}"


def _setting(old, new):
    """A config key, a flag or an argument. It may gain choices, become optional, or become repeatable."""
    if "choices" in new:
        yield from _none_lost(old.get("choices", ["its free choice of values"]), new["choices"])
    for fact in ("name", "default", "repeatable"):
        if fact in old:
            yield from (f"its {fact} {problem}" for problem in _same(old[fact], new.get(fact, "gone")))
    if old.get("switch") != new.get("switch"):
        yield "has changed whether it takes a value"


def _settings(old, new):
    yield from _each(_setting)(old, new)
    # A new block may have required keys, since no released config has the block.
    blocks = {key.rpartition(".")[0] for key in old} | {""}
    for key, entry in new.items():
        if key not in old and entry.get("required") and key.rpartition(".")[0] in blocks:
            yield key, "is new and required"


def _command(old, new):
    yield from (f"{name} {problem}" for name, problem in _settings(old, new))


_RULES = {
    "modules": _each(_same),
    "signatures": _each(signature_breaks),
    "bases": _each(_none_lost),
    "constants": _each(_same),
    "fields": _each(_same_start),
    "commands": _each(_command),
    "sharding keys": _settings,
    "job keys": _settings,
    "shipped configs": _each(_same),
    "files": _each(_none_lost),
    "entry points": _each(_same),
}
