"""Gathers what a diagnosis rests on: what lies on disk of torch, FBGEMM and TorchRec, and whether they run."""

import csv
import importlib.util
import os
import shutil
import site
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from recplug.app.doctor.probe import Imports, run_module, try_imports
from recplug.app.doctor.releases import FBGEMM_BUILDS, TORCHREC_NEEDS

# By module, in the order in which they need each other.
TITLES = {"torch": "torch", "fbgemm_gpu": "FBGEMM", "torchrec": "TorchRec"}
_OWNERS = {
    "torch": ("torch",),
    "fbgemm_gpu": (*FBGEMM_BUILDS.values(), "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu"),
    "torchrec": ("torchrec", "torchrec-nightly"),
}


@dataclass(frozen=True)
class Package:
    owners: Mapping[str, str]  # the version of each installed distribution that writes the module's folder
    path: str | None  # where an import finds it
    hollow: bool = False  # a folder with no __init__.py, which imports as an empty module
    outside: bool = False  # not among the environment's packages

    @property
    def version(self) -> str | None:
        return next(iter(self.owners.values()), None)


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
        lost_files=_count_lost_files(packages[imports.failed]) if imports.failed in packages else 0,
        unmet_needs=_unmet(TORCHREC_NEEDS),
        unmet_own_needs=_unmet(metadata.requires("recplug") or ()) if _installed_version("recplug") else (),
        check_error=None if imports.failed else _check(timeout_seconds),
    )


def find_packages() -> dict[str, Package]:
    """Imports none of them."""
    importlib.invalidate_caches()
    return {module: _find(module) for module in TITLES}


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _count_lost_files(package: Package) -> int:
    """Of those that the installer recorded. `metadata.files` leaves the lost ones out."""
    lost = 0
    for distribution in map(metadata.distribution, package.owners):
        names = (row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row)
        lost += sum(not os.path.exists(str(distribution.locate_file(name))) for name in names if name[-4:] != ".pyc")
    return lost


def _find(module: str) -> Package:
    owners = {name: version for name in _OWNERS[module] if (version := _installed_version(name))}
    spec = importlib.util.find_spec(module)
    if spec is None:
        return Package(owners, None)
    path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    homes = [*site.getsitepackages(), site.getusersitepackages()]
    homes += [str(metadata.distribution(name).locate_file("")) for name in owners]
    outside = all(path.parent.resolve() != Path(home).resolve() for home in homes)
    return Package(owners, str(path), hollow=spec.origin is None, outside=outside)


def _unmet(needs: Iterable[str]) -> tuple[str, ...]:
    return tuple(str(need) for need in map(Requirement, needs) if not need.marker and not _is_met(need))


def _is_met(need: Requirement) -> bool:
    version = _installed_version(need.name)
    return version is not None and need.specifier.contains(version, prereleases=True)


def _check(timeout_seconds: float) -> str | None:
    outcome = run_module("recplug.app.doctor.two_ranks", timeout_seconds, {"OMP_NUM_THREADS": "1"})
    return outcome.failure and "\n".join([outcome.failure, *outcome.output.splitlines()[-12:]])
