import tomllib
from pathlib import Path

import pytest

from recplug.app.doctor.diagnosis import Cause, diagnose, needs_mending, remedy
from recplug.app.doctor.facts import Facts, Package
from recplug.app.doctor.probe import Imports
from recplug.app.doctor.releases import DEFAULT, TESTED

ROOT = Path(__file__).parents[3]
ABSENT = Package({}, None)
NO_DRIVER = Imports("fbgemm_gpu", "OSError: libcuda.so.1: cannot open shared object file")
CPU_BUILD = "install torch==2.13.0+cpu fbgemm-gpu-cpu==1.8.0"


def package(*owners, **keys):
    return Package(dict(owner.split() for owner in owners), "/env/site/package", **keys)


def facts(imports=None, torch="torch 2.13.0+cpu", fbgemm="fbgemm-gpu-cpu 1.8.0", torchrec="torchrec 1.8.0", **keys):
    given = {"torch": torch, "fbgemm_gpu": fbgemm, "torchrec": torchrec}
    packages = {module: package(each) if isinstance(each, str) else each for module, each in given.items()}
    return Facts("py", keys.pop("has_pip", True), keys.pop("uv", None), packages, imports or Imports(), **keys)


def commands_for(state):
    return [" ".join(command).removeprefix("py -m pip ") for command in remedy(state, diagnose(state))]


BROKEN = {
    "nothing installed": (
        facts(Imports("torch", lacks="torch"), ABSENT, ABSENT, ABSENT, unmet_needs=("tqdm",)),
        {Cause.MISSING},
        ["install torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tqdm", "install --no-deps torchrec==1.8.0"],
    ),
    "nothing installed, and a driver": (
        facts(Imports("torch", lacks="torch", driver=True), ABSENT, ABSENT, ABSENT),
        {Cause.MISSING},
        ["install torch==2.13.0 fbgemm-gpu==1.8.0", "install --no-deps torchrec==1.8.0"],
    ),
    "the cpu extra alone": (
        facts(Imports("torchrec", lacks="torchrec"), torchrec=ABSENT),
        {Cause.MISSING},
        ["install --no-deps torchrec==1.8.0"],
    ),
    "the user's own torch alone": (
        facts(Imports("fbgemm_gpu", lacks="fbgemm_gpu"), "torch 2.14.0+cu130", ABSENT, ABSENT),
        {Cause.MISSING},
        ["install torch==2.14.0+cu130 fbgemm-gpu-cpu==1.9.0", "install --no-deps torchrec==1.9.2"],
    ),
    "no torch beside the newer release": (
        facts(Imports("torch", lacks="torch"), ABSENT, "fbgemm-gpu-cpu 1.9.0", "torchrec 1.9.1"),
        {Cause.MISSING},
        ["install torch==2.14.1 fbgemm-gpu-cpu==1.9.0"],
    ),
    "the CUDA build without a driver": (
        facts(NO_DRIVER, fbgemm="fbgemm-gpu 1.8.0"),
        {Cause.WRONG_BUILD},
        ["uninstall --yes fbgemm-gpu", CPU_BUILD],
    ),
    "the CUDA build beside torch's CPU build": (
        facts(Imports("fbgemm_gpu", "OSError: libc10_cuda.so", driver=True, cpu_torch=True), fbgemm="fbgemm-gpu 1.8.0"),
        {Cause.WRONG_BUILD},
        ["uninstall --yes fbgemm-gpu", CPU_BUILD],
    ),
    "the CPU build beside a GPU": (
        facts(Imports(driver=True, gpus=1), "torch 2.13.0"),
        {Cause.WRONG_BUILD},
        ["uninstall --yes fbgemm-gpu-cpu", "install torch==2.13.0 fbgemm-gpu==1.8.0"],
    ),
    "both builds": (
        facts(fbgemm=package("fbgemm-gpu-cpu 1.8.0", "fbgemm-gpu 1.8.0")),
        {Cause.BOTH_BUILDS},
        ["uninstall --yes fbgemm-gpu-cpu fbgemm-gpu", CPU_BUILD],
    ),
    "both builds, and then one uninstalled": (
        facts(Imports("fbgemm_gpu"), fbgemm=package("fbgemm-gpu-cpu 1.8.0", hollow=True)),
        {Cause.LEFTOVER},
        ["install --force-reinstall --no-deps fbgemm-gpu-cpu==1.8.0"],
    ),
    "a folder that nothing owns": (
        facts(Imports("fbgemm_gpu"), fbgemm=package(hollow=True)),
        {Cause.LEFTOVER},
        [CPU_BUILD],
    ),
    "lost files": (
        facts(Imports("torchrec", lacks="torchrec.sparse"), lost_files=3),
        {Cause.LEFTOVER},
        ["install --force-reinstall --no-deps torchrec==1.8.0"],
    ),
    "a newer FBGEMM": (
        facts(Imports("fbgemm_gpu", "OSError: undefined symbol"), fbgemm="fbgemm-gpu-cpu 1.9.0"),
        {Cause.MISMATCH},
        [CPU_BUILD],
    ),
    "an older TorchRec that happens to work": (
        facts(torchrec="torchrec 1.7.0"),
        {Cause.MISMATCH, Cause.UNTESTED},
        ["install --no-deps torchrec==1.8.0"],
    ),
    "an untested release that fails the check": (
        facts(None, "torch 2.1.3", "fbgemm-gpu-cpu 0.5.0", "torchrec 0.5.0", check_error="it fell over"),
        {Cause.UNTESTED, Cause.CHECK_FAILED},
        ["install torch==2.13.0 fbgemm-gpu-cpu==1.8.0", "install --no-deps torchrec==1.8.0"],
    ),
    "a dependency of TorchRec": (
        facts(Imports("torchrec", lacks="torchmetrics")),
        {Cause.DEPENDENCY},
        [f"{CPU_BUILD} tensordict torchmetrics==1.0.3 tqdm pyre-extensions"],
    ),
    "a dependency of recplug": (
        facts(Imports("recplug", lacks="numba"), unmet_own_needs=("numba>=0.61",)),
        {Cause.DEPENDENCY},
        [f"{CPU_BUILD} numba>=0.61"],
    ),
    "a crash": (
        facts(Imports("torch", "Python crashed (Bus error)")),
        {Cause.IMPORT_ERROR},
        ["install --force-reinstall --no-deps torch==2.13.0+cpu"],
    ),
    "a file of the user's with the module's name": (
        facts(Imports("torchrec"), torchrec=package("torchrec 1.8.0", outside=True)),
        {Cause.SHADOWED},
        [],
    ),
    "a tested release that fails the check": (facts(check_error="it fell over"), {Cause.CHECK_FAILED}, []),
}


@pytest.mark.parametrize(("state", "causes", "commands"), BROKEN.values(), ids=BROKEN)
def test_a_broken_install_gets_its_cause_and_its_commands(state, causes, commands):
    findings = diagnose(state)
    assert {each.cause for each in findings} == causes
    assert needs_mending(state, findings)
    assert commands_for(state) == commands


@pytest.mark.parametrize(
    "state",
    [
        facts(),
        facts(None, "torch 2.14.0", "fbgemm-gpu-cpu 1.9.0", "torchrec 1.9.1"),
        facts(Imports(driver=True, gpus=8), "torch 2.13.0+cu126", "fbgemm-gpu 1.8.0+cu126"),
        facts(Imports(gpus=8, cpu_torch=True), "torch 2.13.0+rocm7.1", "fbgemm-gpu 1.8.0+rocm7.1"),
        facts(Imports(driver=True, gpus=0), "torch 2.13.0"),
    ],
)
def test_a_tested_install_gets_no_advice(state):
    assert diagnose(state) == commands_for(state) == []
    assert not needs_mending(state, [])


@pytest.mark.parametrize(
    "state",
    [
        facts(None, "torch 2.15.0", "fbgemm-gpu-cpu 1.10.0", "torchrec 1.10.0"),
        facts(None, "torch 2.15.0.dev20261201", "fbgemm-gpu-cpu 1.9.0", "torchrec 1.9.2"),
        facts(fbgemm="fbgemm-gpu-nightly-cpu 2026.12.1"),
        facts(torchrec="torchrec 1.9.0a0+git1234"),
        facts(torchrec=package(outside=True)),
    ],
)
def test_an_untested_install_that_works_is_left_alone(state):
    assert not needs_mending(state, diagnose(state))


def test_an_environment_without_pip_uses_uv_or_gets_pip():
    state = {"fbgemm": "fbgemm-gpu 1.8.0", "has_pip": False}
    assert commands_for(facts(NO_DRIVER, uv="/bin/uv", **state)) == [
        "/bin/uv pip uninstall --python py fbgemm-gpu",
        "/bin/uv pip install --python py torch==2.13.0+cpu fbgemm-gpu-cpu==1.8.0",
    ]
    assert commands_for(facts(NO_DRIVER, **state)) == ["py -m ensurepip", "uninstall --yes fbgemm-gpu", CPU_BUILD]


def test_the_extras_and_the_manual_repeat_the_tested_versions():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["cpu"] == DEFAULT.before_torchrec("cpu")
    assert extras["cuda"] == [*DEFAULT.before_torchrec("cuda")[:2], f"torchrec=={DEFAULT.torchrec}"]
    manual = (ROOT / "docs" / "start.md").read_text()
    for release in TESTED.values():
        assert f"| {release.torchrec} | {release.fbgemm_gpu} | {release.torch} |" in manual
