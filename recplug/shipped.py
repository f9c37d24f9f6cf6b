"""The configs that travel in the package, and how a bare name finds one."""

import difflib
import os
from pathlib import Path

FOLDER = Path(__file__).with_name("configs")
_SUFFIXES = (".yaml", ".yml", ".json")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def find_config(source: str | os.PathLike[str]) -> Path:
    """The shipped config of exactly this name, unless the user may mean a file of their own; else the path as given.

    Only a string is a name, since `Path` drops the `./` that marks a path.
    """
    path = Path(source)
    if isinstance(source, str) and source in shipped_names():
        shipped = FOLDER / f"{source}.yaml"
        is_own = os.path.lexists(path) and not path.is_dir()  # a folder of this name is likely the job's data
        if not is_own and all(each.samefile(shipped) for each in _with_suffix(path)):
            return shipped
    return path


def advice_on_missing(path: Path) -> str:
    names = shipped_names()
    if own := _with_suffix(path):
        shipped = f" The shipped one is {FOLDER / path.name}.yaml" if path.name in names else ""
        return f"did you mean {own[0]}?{shipped}"
    if close := difflib.get_close_matches(path.stem.lower(), names, n=1):
        return f"for the shipped config, give the bare name {close[0]!r}, with no folder or suffix"
    return f"give a file, or the name of a shipped config: {', '.join(names)}"


def _with_suffix(path: Path) -> list[Path]:
    return [Path(f"{path}{suffix}") for suffix in _SUFFIXES if os.path.isfile(f"{path}{suffix}")]
