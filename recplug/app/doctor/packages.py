"""What lies on disk of torch, FBGEMM and TorchRec. Nothing here imports them."""

import csv
import importlib.util
import os
import site
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from recplug.app.doctor.releases import FBGEMM_BUILDS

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


def find_packages() -> dict[str, Package]:
    importlib.invalidate_caches()
    return {module: _find(module) for module in TITLES}


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def count_lost_files(package: Package) -> int:
    """Of those that the installer recorded. `metadata.files` leaves the lost ones out."""
    lost = 0
    for distribution in map(metadata.distribution, package.owners):
        names = (row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row)
        lost += sum(not os.path.exists(str(distribution.locate_file(name))) for name in names if name[-4:] != ".pyc")
    return lost


def _find(module: str) -> Package:
    owners = {name: version for name in _OWNERS[module] if (version := installed_version(name))}
    spec = importlib.util.find_spec(module)
    if spec is None:
        return Package(owners, None)
    path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    homes = [*site.getsitepackages(), site.getusersitepackages()]
    homes += [str(metadata.distribution(name).locate_file("")) for name in owners]
    outside = all(path.parent.resolve() != Path(home).resolve() for home in homes)
    return Package(owners, str(path), hollow=spec.origin is None, outside=outside)
