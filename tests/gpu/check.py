"""Checks every kernel and the exchange against their references, times the kernels, and prints a Markdown report.

Progress goes to stderr. The exit status is 1 if a check failed; a missed bandwidth target is only reported.
"""

import argparse
import multiprocessing
import os
import platform
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from recplug.utils import devices
from tests.gpu import bandwidth, chain
from tests.gpu.parts import Part, run_cases, run_module
from tests.kernels import input_cases, triton_cases

# The interpreter is slow, and the suite takes it through all of the kernels' cases.
REHEARSED = {"seeded_table-6", "every_code_and_scale", "gradient_of_runs", "equal_hashes"}
REHEARSED |= {"embeddings-mx4-mx8", "dense_comm-mx8", "message_gradient", "packed_bytes"}
BENCH = {
    "cuda": "--only embedding --only dlrm --rounds 3",
    "cpu": "--only embedding --rounds 1 --nproc 1 --tables 2 --rows 100 --dim 32 --batch-size 8",
}


def check_references(device, deadline):
    """All at once, since most of their time is Triton's compiler on the host."""
    on_gpu = device == "cuda"
    backend, spare_cores = "nccl" if on_gpu else "gloo", min(max(len(os.sched_getaffinity(0)) - 2, 2), 8)

    def run(title, cases, **how):
        chosen = {name: case for name, case in cases.items() if on_gpu or name in REHEARSED}
        assert chosen, f"REHEARSED has no case of {title}"
        part = run_cases(title, chosen, device, deadline, **how)
        part.note = "" if on_gpu else f"a GPU runs {len(cases)}"
        return part

    with ThreadPoolExecutor(4) as threads:
        futures = [
            threads.submit(run, "pack and unpack", triton_cases.CASES, groups=spare_cores if on_gpu else 1),
            threads.submit(run, "input kernels", input_cases.CASES),
            threads.submit(run, f"exchange, one rank over {backend}", chain.CASES, backend=backend),
            threads.submit(run, "exchange, two ranks on one device over gloo", chain.CASES, ranks=2),
        ]
    return [future.result() for future in futures]


def run_with_torchrec(title, arguments, deadline, *needs):
    if missing := [name for name in ("torchrec", "fbgemm_gpu", "pydantic", *needs) if not find_spec(name)]:
        return Part(title, note=f"needs {', '.join(missing)}")
    return run_module(title, arguments, deadline)


def check_gpu_tests(deadline):
    files = sorted(str(path) for path in Path("tests").rglob("test_*.py") if "mark.gpu" in path.read_text())
    # `test_on_a_gpu` is the kernels' cases, which have just run.
    arguments = ["pytest", "-q", "-m", "gpu", "-k", "not test_on_a_gpu", *files]
    part = run_with_torchrec("`gpu` tests", arguments, deadline, "hypothesis")
    for output in part.passed.values():
        part.note = output.splitlines()[-1]
    return part


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _quoted(text):
    return "\n".join(f"    {line}".rstrip() for line in text.strip().splitlines())


def _result(part):
    total = len(part.passed) + len(part.failed)
    words = f"**{len(part.failed)} of {total} FAILED**" if part.failed else f"{total} passed" if total > 1 else ""
    return "; ".join(filter(None, [words if total else "not run", part.note])) or "passed"


def report(heading, parts, timings, bench):
    rows = [row for rows in timings.passed.values() for row in rows]
    summary = [(part.title, _result(part), f"{part.seconds:.0f}") for part in parts]
    sections = [heading, _table(("check", "result", "seconds"), summary)]
    sections += ["### Bandwidth", _table(bandwidth.HEADER, rows)] if rows else []
    for output in bench.passed.values():
        sections += [f"### {bench.title}", _quoted(output)]
    for part in parts:
        for error in dict.fromkeys(part.failed.values()):
            names = ", ".join(f"`{name}`" for name, each in part.failed.items() if each == error)
            sections += [f"### Failed: {part.title}", names, _quoted("\n".join(error.splitlines()[-40:]))]
    return "\n\n".join(sections)


def _heading(device):
    software = (
        f"Python {platform.python_version()}, torch {torch.__version__}, Triton {import_module('triton').__version__}"
    )
    if device == "cpu":
        said = "Nothing here ran on a GPU, and the times are those of Triton's interpreter."
        return f"## Rehearsal on CPU\n\n`scripts/check-gpu --device cpu`, with {software}. {said}"
    gpu = torch.cuda.get_device_properties(0)
    hardware = f"sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, one of {torch.cuda.device_count()}"
    return f"## {gpu.name}\n\n`scripts/check-gpu` on {hardware}, with {software}, CUDA {torch.version.cuda}."


def main():
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at tiny sizes")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit, 7.5 by default")
    options, start = parser.parse_args(), time.monotonic()
    device = options.device
    if not options.minutes > 0:
        parser.error(f"--minutes must be above 0, not {options.minutes}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device cpu rehearses without one")
    if (problem := devices.triton_problem()) and (device == "cuda" or not find_spec("triton")):
        parser.error(problem)
    os.environ |= (
        {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {"TRITON_INTERPRET": "0"}
    )
    multiprocessing.set_forkserver_preload(["torch", "numba"])  # in place of TorchRec
    # Whatever a library prints in a rank stays out of the report.
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def by(share):
        """A part ends by then, so that one that hangs leaves time for the next."""
        return start + 60 * options.minutes * share

    shares = (0.55, 0.7) if find_spec("torchrec") else (0.8, 1)
    heading, parts = _heading(device), check_references(device, by(shares[0]))
    timings = run_cases("bandwidth", bandwidth.CASES, device, by(shares[1]))
    tests, arguments = check_gpu_tests(by(0.88)), f"recplug bench {BENCH[device]}"
    bench = run_with_torchrec(f"`{arguments}`", arguments.split(), by(1), "typer")
    parts += [timings, tests, bench]
    print(
        report(f"{heading} It took {time.monotonic() - start:.0f} s.", parts, timings, bench), file=output, flush=True
    )
    return int(any(part.failed for part in parts))


if __name__ == "__main__":
    sys.exit(main())
