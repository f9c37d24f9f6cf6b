"""Gathers all that a diagnosis rests on."""

import importlib.util
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from recplug.doctor.child import run_module
from recplug.doctor.packages import Package, count_lost_files, find_packages, installed_version
from recplug.doctor.probe import Imports, try_imports
from recplug.doctor.releases import TORCHREC_NEEDS


@dataclass(frozen=True)
class Facts:
    python: str
    has_pip: bool
    uv: str | None
    packages: Mapping[str, Package]
    imports: Imports
    lost_files: int = 0  # of the package that does not import
    unmet_needs: tuple[str, ...] = ()  # of TORCHREC_NEEDS
    unmet_own_needs: tuple[str, ...] = ()  # of recplug's dependencies
    check_error: str | None = None  # the check runs only if everything imports

    @property
    def works(self) -> bool:
        return not self.imports.failed and not self.check_error


def gather(timeout_seconds: float) -> Facts:
    packages, imports = find_packages(), try_imports(timeout_seconds)
    return Facts(
        python=sys.executable,
        has_pip=importlib.util.find_spec("pip") is not None,
        uv=shutil.which("uv"),
        packages=packages,
        imports=imports,
        lost_files=count_lost_files(packages[imports.failed]) if imports.failed in packages else 0,
        unmet_needs=_unmet(TORCHREC_NEEDS),
        unmet_own_needs=_unmet(metadata.requires("recplug") or ()) if installed_version("recplug") else (),
        check_error=None if imports.failed else _check(timeout_seconds),
    )


def _unmet(needs: Iterable[str]) -> tuple[str, ...]:
    return tuple(str(need) for need in map(Requirement, needs) if not need.marker and not _is_met(need))


def _is_met(need: Requirement) -> bool:
    version = installed_version(need.name)
    return version is not None and need.specifier.contains(version, prereleases=True)


def _check(timeout_seconds: float) -> str | None:
    outcome = run_module("recplug.doctor.two_ranks", timeout_seconds, {"OMP_NUM_THREADS": "1"})
    return outcome.failure and "\n".join([outcome.failure, *outcome.output.splitlines()[-12:]])
