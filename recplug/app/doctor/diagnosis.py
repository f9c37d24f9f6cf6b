"""From the facts of an install to the causes of its faults, and from those to the commands that mend them.

All of it is pure functions.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from recplug.app.doctor.facts import TITLES, Facts, Package
from recplug.app.doctor.releases import DEFAULT, FBGEMM_BUILDS, TESTED, TORCHREC_NEEDS, Release, series

Command = tuple[str, ...]


class Cause(Enum):
    MISSING = auto()
    LEFTOVER = auto()
    BOTH_BUILDS = auto()
    WRONG_BUILD = auto()
    MISMATCH = auto()
    UNTESTED = auto()
    SHADOWED = auto()
    DEPENDENCY = auto()
    IMPORT_ERROR = auto()
    CHECK_FAILED = auto()
    NO_TRITON = auto()


@dataclass(frozen=True)
class Finding:
    cause: Cause
    module: str
    text: str


def diagnose(facts: Facts) -> list[Finding]:
    findings = [*read_from_disk(facts.packages), *_wrong_build(facts)]
    if failed := facts.imports.failed:
        findings += _import_failure(facts, failed, explained=any(each.module == failed for each in findings))
    findings += _untested(facts.packages, named={each.module for each in findings})
    if problem := facts.imports.triton_problem:
        text = f"recplug will run plain torch on CUDA, far more slowly than its kernels. {problem}."
        findings.append(Finding(Cause.NO_TRITON, "triton", text))
    if facts.check_error:
        text = f"The {facts.imports.check_name} failed: {facts.check_error}"
        findings.append(Finding(Cause.CHECK_FAILED, "recplug", text))
    return findings


def needs_mending(facts: Facts, findings: list[Finding]) -> bool:
    """An install that passes the check keeps an untested torch, and any version that is only untested.

    It works without Triton too, if slowly.
    """
    if not facts.works:
        return True
    keeps_torch = release_of(facts.packages, "torch") is not None
    return keeps_torch and any(each.cause not in (Cause.UNTESTED, Cause.NO_TRITON) for each in findings)


def remedy(facts: Facts, findings: list[Finding]) -> list[Command]:
    """Commands that lead to a tested release. They keep a torch of a tested series, and all else that is sound."""

    def modules_with(*causes: Cause) -> set[str]:
        return {each.module for each in findings if each.cause in causes}

    wanted = _wanted(facts, rebuild=bool(modules_with(Cause.WRONG_BUILD, Cause.BOTH_BUILDS)))
    owners = {module: package.owners for module, package in facts.packages.items()}
    pins = {module: f"{name}=={version}" for module, (name, version) in wanted.items()}
    changed = {module for module, (name, version) in wanted.items() if owners[module] != {name: version}}
    # Two distributions of one module share its files, so all of them have to go before one comes.
    unwanted = [name for module in TITLES if set(owners[module]) != {wanted[module][0]} for name in owners[module]]
    damaged = modules_with(Cause.LEFTOVER, Cause.IMPORT_ERROR, Cause.WRONG_BUILD) - changed
    lacking = modules_with(Cause.DEPENDENCY)

    install, uninstall = _installer(facts)
    commands = []
    if unwanted:
        commands.append((*uninstall, *unwanted))
    if again := [pins[module] for module in TITLES if module in damaged]:
        commands.append((*install, "--force-reinstall", "--no-deps", *again))
    needs = TORCHREC_NEEDS if "torchrec" in lacking else facts.unmet_needs if "torchrec" in changed | damaged else ()
    if "recplug" in lacking:
        needs += facts.unmet_own_needs
    if needs or (changed | lacking) & {"torch", "fbgemm_gpu"}:
        # torch is named even where it stays, so that no other package moves it.
        commands.append((*install, pins["torch"], pins["fbgemm_gpu"], *needs))
    if "torchrec" in changed:
        commands.append((*install, "--no-deps", pins["torchrec"]))
    if commands and not facts.has_pip and not facts.uv:
        commands.insert(0, (facts.python, "-m", "ensurepip"))
    return commands


def release_of(packages: Mapping[str, Package], module: str) -> Release | None:
    """The tested release that the installed version belongs to."""
    version = packages[module].version
    return next((each for each in TESTED.values() if version and each.has(module, version)), None)


def read_from_disk(packages: Mapping[str, Package]) -> Iterator[Finding]:
    """The causes that show without an import."""
    for module, package in packages.items():
        title = TITLES[module]
        if len(package.owners) > 1:
            builds = " and ".join(f"{name} {version}" for name, version in package.owners.items())
            text = f"Both builds of {title} are in one folder, where they overwrite each other: {builds}."
            yield Finding(Cause.BOTH_BUILDS, module, text)
        elif package.path and not package.hollow:
            continue
        elif package.owners:
            text = f"{title} is half uninstalled: {package.version} is on record, but its files are gone."
            yield Finding(Cause.LEFTOVER, module, text)
        elif package.path and not package.outside:
            yield _leftover_folder(module, package)
        else:
            yield Finding(Cause.MISSING, module, f"{title} is not installed.")
    yield from _mismatches(packages)


def _leftover_folder(module: str, package: Package) -> Finding:
    text = f"{TITLES[module]} is half uninstalled: {package.path} is a leftover folder."
    return Finding(Cause.LEFTOVER, module, text)


def _mismatches(packages: Mapping[str, Package]) -> Iterator[Finding]:
    torch = packages["torch"].version
    for module in ("fbgemm_gpu", "torchrec"):
        version = packages[module].version
        # A nightly's date, or a build from source, says nothing of the torch that it was built for.
        if not torch or not version or not re.fullmatch(r"\d\.\d+\.\d+(\.post\d+)?(\+(cpu|cu\d+))?", version):
            continue
        release = release_of(packages, "torch") or release_of(packages, module)
        if release and not (release.has("torch", torch) and release.has(module, version)):
            text = (
                f"Mismatched versions: {TITLES[module]} {version} is not built for torch {torch}. "
                f"torch {series(release.torch)} goes with {TITLES[module]} {series(getattr(release, module))}."
            )
            yield Finding(Cause.MISMATCH, module, text)


def _wrong_build(facts: Facts) -> Iterator[Finding]:
    imports, owners = facts.imports, facts.packages["fbgemm_gpu"].owners
    is_cuda = any(not name.endswith("-cpu") for name in owners) or "libcuda.so" in imports.error
    if imports.failed == "fbgemm_gpu" and is_cuda and not imports.driver:
        text = "FBGEMM is the CUDA build, and this machine has no NVIDIA driver. `pip install torchrec` brings it in."
    elif imports.failed == "fbgemm_gpu" and is_cuda and imports.cpu_torch:
        text = "FBGEMM is the CUDA build, and torch is not."
    elif imports.gpus and owners and not is_cuda:
        text = "FBGEMM is the CPU build, and torch sees a GPU, on which jobs would run."
    else:
        return
    yield Finding(Cause.WRONG_BUILD, "fbgemm_gpu", text)


def _import_failure(facts: Facts, module: str, explained: bool) -> Iterator[Finding]:
    imports, package, title = facts.imports, facts.packages.get(module), TITLES.get(module, module)
    if package and package.outside and not package.hollow:
        text = (
            f"{title} is imported from {package.path}, which is outside this environment, and fails: {imports.error}. "
            "Rename it, or take its folder off Python's path."
        )
        yield Finding(Cause.SHADOWED, module, text)
    elif explained:
        return
    elif imports.lacks and imports.lacks.partition(".")[0] not in (module, *TITLES):
        yield Finding(Cause.DEPENDENCY, module, f"{title} needs the module {imports.lacks}, which is not installed.")
    elif package and not package.owners:
        yield _leftover_folder(module, package)
    elif facts.lost_files:
        text = f"{title} is half uninstalled: {facts.lost_files:,} of its files are gone. {imports.error}"
        yield Finding(Cause.LEFTOVER, module, text)
    else:
        yield Finding(Cause.IMPORT_ERROR, module, f"{title} will not import: {imports.error}")


def _untested(packages: Mapping[str, Package], named: set[str]) -> Iterator[Finding]:
    for module, package in packages.items():
        if not release_of(packages, module) and (package.version or module not in named):
            tested = " and ".join(series(getattr(release, module)) for release in TESTED.values())
            version = package.version or "of no recorded version"
            yield Finding(Cause.UNTESTED, module, f"{TITLES[module]} {version} is untested; {tested} are tested.")


def _wanted(facts: Facts, rebuild: bool) -> dict[str, tuple[str, str]]:
    """The distribution and version that each module should come from."""
    packages, imports = facts.packages, facts.imports
    release = next(filter(None, (release_of(packages, module) for module in TITLES)), DEFAULT)
    keeps_torch = release_of(packages, "torch") is not None
    fbgemm = FBGEMM_BUILDS["cuda" if imports.driver and not (imports.cpu_torch and keeps_torch) else "cpu"]
    if not rebuild and imports.failed not in ("torch", "fbgemm_gpu"):
        fbgemm = next((name for name in packages["fbgemm_gpu"].owners if name in FBGEMM_BUILDS.values()), fbgemm)
    wanted = {}
    for module, name in {"torch": "torch", "fbgemm_gpu": fbgemm, "torchrec": "torchrec"}.items():
        version = packages[module].owners.get(name, "")
        wanted[module] = name, version if release.has(module, version) else getattr(release, module)
    return wanted


def _installer(facts: Facts) -> tuple[Command, Command]:
    """How commands that install and uninstall begin."""
    if facts.uv and not facts.has_pip:
        target = "--python", facts.python
        return (facts.uv, "pip", "install", *target), (facts.uv, "pip", "uninstall", *target)
    pip = facts.python, "-m", "pip"
    return (*pip, "install"), (*pip, "uninstall", "--yes")
