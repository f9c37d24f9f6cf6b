"""From causes to the commands that mend them. Pure functions."""

from recplug.doctor.diagnosis import Cause, Finding, release_of
from recplug.doctor.facts import Facts
from recplug.doctor.packages import TITLES
from recplug.doctor.releases import DEFAULT, FBGEMM_BUILDS, TORCHREC_NEEDS

Command = tuple[str, ...]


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
