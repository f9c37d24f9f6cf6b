"""Times pack and unpack in each format, beside a copy on the same device. On CUDA it needs torch, Triton and NumPy."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

import numpy as np
import torch

from recplug.formats.blocks import ROW_BYTES, Blocks, block, work_list
from recplug.formats.reference import FLOAT_DTYPES
from recplug.formats.spec import FORMAT_NAMES, GROUP_SIZES, WireFormat
from recplug.kernels import pack
from recplug.utils.compat import keep_gpu_busy

TARGET = 0.8
# About 2 ms of GPU clock, in which the host queues the whole call.
_HEAD_START_CYCLES = 4_000_000


def permuted_blocks(wire_format: WireFormat, rows: int, features: int, width: int) -> Blocks:
    """A block for each feature of a [rows, features * width] matrix, sent in a shuffled order."""
    order, size = np.random.default_rng(0).permutation(features).tolist(), rows * wire_format.row_bytes(width)
    return work_list(
        block(wire_format, rows, width, column=feature * width, offset=place * size)
        for place, feature in enumerate(order)
    )


def _time(call: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The seconds that the device spends on a call, and those that the host does."""
    if device.type == "cpu":
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        return seconds, seconds
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(_HEAD_START_CYCLES)
    before.record()
    start = time.perf_counter()
    call()
    host_seconds = time.perf_counter() - start
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3, host_seconds


def _report(matrix: torch.Tensor, features: int, group_size: int, repeats: int) -> None:
    (rows, columns), device, result = matrix.shape, matrix.device, torch.empty_like(matrix)
    calls: dict[str, tuple[Callable[[], object], int]] = {"copy": (partial(result.copy_, matrix), 2 * matrix.nbytes)}
    for name in FORMAT_NAMES:
        blocks = permuted_blocks(WireFormat(name, group_size), rows, features, columns // features)
        wire = torch.empty(features * rows * int(blocks[0, ROW_BYTES]), dtype=torch.uint8, device=device)
        calls[f"{name} pack"] = partial(pack.pack, [matrix], blocks, wire), matrix.nbytes + wire.nbytes
        calls[f"{name} unpack"] = partial(pack.unpack, wire, blocks, [result]), matrix.nbytes + wire.nbytes
    # The calls take turns, so that they share any drift. The first round compiles.
    rounds = [[_time(call, device) for call, _ in calls.values()] for _ in range(repeats + 1)][1:]
    copy_rate = calls["copy"][1] / statistics.median(each[0][0] for each in rounds)

    print(f"{'':12}{'ms':>9}{'p10':>9}{'p90':>9}{'host ms':>9}{'GB/s':>9}{'of copy':>9}  CUDA target {TARGET:.0%}")
    for (name, (_, moved_bytes)), samples in zip(calls.items(), zip(*rounds, strict=True), strict=True):
        seconds, host_seconds = np.array(samples).T
        times = *np.quantile(seconds, [0.5, 0.1, 0.9]), np.median(host_seconds)
        rate = moved_bytes / times[0]
        line = (
            f"{name:12}" + "".join(f"{1e3 * each:9.3f}" for each in times) + f"{rate / 1e9:9.1f}{rate / copy_rate:9.0%}"
        )
        if name != "copy" and device.type == "cuda":
            line += "  met" if rate >= TARGET * copy_rate else "  missed"
        print(line)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("scripts/bench-kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=_positive, help="2,048 on CPU, and 32,768 on CUDA to outgrow its cache")
    parser.add_argument("--features", type=_positive, default=26)
    parser.add_argument("--width", type=_positive, default=128, help="of each feature")
    parser.add_argument("--dtype", choices=list(FLOAT_DTYPES), default="fp32", help="of the matrix")
    parser.add_argument("--group-size", type=int, choices=GROUP_SIZES, default=32)
    parser.add_argument("--repeats", type=_positive, default=20)
    options = parser.parse_args(arguments)
    on_cuda = options.device == "cuda"
    if on_cuda and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")

    rows = options.rows or (32768 if on_cuda else 2048)
    matrix = torch.randn(
        rows, options.features * options.width, dtype=FLOAT_DTYPES[options.dtype], device=options.device
    )
    hardware = (
        torch.cuda.get_device_name() if on_cuda else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    compiler = "triton" if on_cuda else "numba"
    print(f"{hardware}; torch {torch.__version__}, {compiler} {version(compiler)}")
    print(f"{rows} rows of {options.features} x {options.width} {options.dtype}; GB/s counts bytes read and written")
    _report(matrix, options.features, options.group_size, options.repeats)


if __name__ == "__main__":
    main()
