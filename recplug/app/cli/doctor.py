"""`recplug doctor`."""

import os
import shlex
import subprocess
import sys
import textwrap
from typing import Annotated

import typer

from recplug.app.cli.console import console
from recplug.app.doctor.diagnosis import Command, Facts, diagnose, gather, needs_mending, release_of, remedy
from recplug.app.doctor.guard import InstallError
from recplug.app.doctor.packages import TITLES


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


# MERGED: `recplug warm`.


def warm() -> None:
    """Compile all CPU kernels into the cache, as when building an image, so that no later start has to."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these are the CPU's kernels

    from recplug.app.runner.run import run_on_ranks
    from recplug.app.warm import warm_cache

    run_on_ranks(warm_cache, nproc=1)
    console.print("The kernel cache is warm.")
