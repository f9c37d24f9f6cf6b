"""Makes a command on a broken install point to the doctor. A healthy start pays only for reading three versions."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec

from recplug.app.doctor.diagnosis import read_from_disk
from recplug.app.doctor.packages import TITLES, find_packages
from recplug.app.doctor.probe import try_imports
from recplug.app.runner.errors import EXPLAINED_ERRORS, RankCrash

Arguments = ParamSpec("Arguments")


class InstallError(RuntimeError):
    """An install that cannot run, or that the doctor's commands have not mended."""


def guarded(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(command)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        # Mismatched libraries can crash the process that loads them, so they are tried in another one first.
        if any(read_from_disk(find_packages())):
            _require_imports()
        try:
            command(*args, **kwargs)
        except Exception as error:
            if isinstance(error, ImportError) and (module := (error.name or "").partition(".")[0]) in TITLES:
                raise _broken(module, str(error)) from None
            if _may_come_from_an_import(error):
                _require_imports()
            raise

    return run


def _may_come_from_an_import(error: Exception) -> bool:
    if isinstance(error, EXPLAINED_ERRORS):
        return isinstance(error, RankCrash)
    return isinstance(error, ImportError) or not sys.modules.get("torchrec")


def _require_imports() -> None:
    imports = try_imports()
    if imports.failed:
        raise _broken(imports.failed, imports.error) from None


def _broken(module: str, error: str) -> InstallError:
    first_line = error.partition("\n")[0]
    return InstallError(
        f"{TITLES.get(module, module)} will not import: {first_line}\n"
        "Run `recplug doctor` for the cause, or `recplug doctor --fix` to mend it."
    )
