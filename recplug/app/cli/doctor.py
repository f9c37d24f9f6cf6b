"""`recplug doctor`, the guard that points the other commands to it, and `recplug warm`."""

import functools
import os
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Callable
from typing import Annotated, ParamSpec

import typer

from recplug.app.cli.console import console
from recplug.app.doctor.diagnosis import Command, diagnose, needs_mending, read_from_disk, release_of, remedy
from recplug.app.doctor.facts import TITLES, Facts, find_packages, gather
from recplug.app.doctor.probe import try_imports
from recplug.app.runner.errors import EXPLAINED_ERRORS, RankCrash

Arguments = ParamSpec("Arguments")


class InstallError(RuntimeError):
    """An install that cannot run, or that the doctor's commands have not mended."""


def doctor(
    fix: Annotated[bool, typer.Option("--fix", help="Runs the commands that it shows, in this environment.")] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long the imports, and then the check, may take.")
    ] = 600,
) -> None:
    """Check the install of torch, FBGEMM and TorchRec, and show the commands that mend it."""
    tried: list[list[Command]] = []
    while True:
        console.print(f"Checking {sys.executable}")
        commands = _examine(gather(timeout))
        if commands is None:
            return
        if not commands:
            raise InstallError("recplug cannot run here, and no install command would mend that")
        if not fix:
            raise InstallError("the install needs mending; `recplug doctor --fix` runs the commands above")
        # One fault can hide the next, so it goes on for as long as there is something new to try.
        if commands in tried:
            raise InstallError("these commands have run, and the fault is still there; try a new virtual environment")
        tried.append(commands)
        for command in commands:
            _run(command)
        console.print()


def _examine(facts: Facts) -> list[Command] | None:
    """Prints the report. Returns the commands to run, or None if the install is fit for use."""
    for module, package in facts.packages.items():
        owners = ", ".join(f"{name} {version}" for name, version in package.owners.items())
        console.print(f"  {TITLES[module]:<10}{owners or 'none on record'}")
    console.print(f"  {'GPUs':<10}{facts.imports.gpus}{'' if facts.imports.driver else ', and no NVIDIA driver'}\n")

    findings = diagnose(facts)
    broken, commands = needs_mending(facts, findings), remedy(facts, findings)
    for finding in findings:
        console.print(f"{'Problem' if broken else 'Note'}: {textwrap.indent(finding.text, '    ').lstrip()}")
    if facts.works:
        device = "cuda" if facts.imports.gpus else "cpu"
        console.print(f"The {facts.imports.check_name} passed on {device}: sharded equals unsharded.")
    if commands:
        console.print("To mend it:" if broken else "It works, so --fix leaves it alone. To move to tested versions:")
        for command in commands:
            console.print(f"  {shlex.join(command)}")
        if (torch := facts.packages["torch"].version) and not release_of(facts.packages, "torch"):
            console.print(f"That replaces torch {torch}. If other work needs it, give recplug its own environment.")
    return commands if broken else None


def _run(command: Command) -> None:
    console.print(f"\n$ {shlex.join(command)}")
    if status := subprocess.run(command, check=False).returncode:
        raise InstallError(f"`{shlex.join(command)}` failed with status {status}; its output above says why")


def guarded(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Makes a command on a broken install point to the doctor. A healthy start only reads three versions."""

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


def warm() -> None:
    """Compile all CPU kernels into the cache, as when building an image, so that no later start has to."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these are the CPU's kernels

    from recplug.app.runner.run import run_on_ranks
    from recplug.app.warm import warm_cache

    run_on_ranks(warm_cache, nproc=1)
    console.print("The kernel cache is warm.")
