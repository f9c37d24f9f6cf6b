"""Times each kernel beside a device copy of as many bytes. A case returns rows of the report's table."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from recplug.formats import bench, kernels
from recplug.formats.blocks import MAP, ROW_BYTES, RowMap
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.utils import segments
from tests.embedding import input_cases

HEADER = "kernel", "MB", "µs", "GB/s", "of a copy", f"target of {bench.TARGET:.0%}"
# Features, samples, a row's width, and timed rounds. The GPU's outgrow its cache.
_SIZES = {"cuda": (26, 32768, 128, 20), "cpu": (2, 16, 32, 1)}


def _row(name, call, moved_bytes, device):
    source, target = torch.zeros(2, -(-moved_bytes // 32) * 16, dtype=torch.uint8, device=device)
    calls = call, partial(target.copy_, source)
    # The two take turns, so that they share any drift. The first round compiles.
    rounds = [[bench._time(each, source.device)[0] for each in calls] for _ in range(_SIZES[device][3] + 1)]
    seconds, copy_seconds = np.median(rounds[1:], axis=0)
    share = copy_seconds / seconds
    verdict = "not judged" if device == "cpu" else "met" if share >= bench.TARGET else "missed"
    figures = f"{moved_bytes / 1e6:.1f}", f"{1e6 * seconds:.0f}", f"{moved_bytes / seconds / 1e9:.0f}", f"{share:.0%}"
    return name, *figures, verdict


def pack_and_unpack(device, name, mapped=False):
    features, samples, width, _ = _SIZES[device]
    matrix, rows, row_map = torch.randn(samples, features * width, device=device), samples, None
    if mapped:  # as dedup leaves Zipf ids: one wire row stands for a sixth of the batch, and most for one sample
        distinct, inverse = np.unique(np.random.default_rng(0).zipf(1.2, samples), return_inverse=True)
        rows = len(distinct)
        row_map = RowMap(*segments.group(torch.tensor(inverse, device=device), rows), matrix.new_empty(0))
    blocks = bench.permuted_blocks(WireFormat(name), rows, features, width)
    if mapped:
        blocks[:, MAP] = 0
    wire = matrix.new_empty(features * rows * int(blocks[0, ROW_BYTES]), dtype=torch.uint8)
    calls = {
        "pack": partial(kernels.pack, [matrix], blocks, wire, row_map),
        "unpack": partial(kernels.unpack, wire, blocks, [matrix], row_map),
    }
    label = f"{name}, with a row map" if mapped else name
    return [_row(f"`{way}` {label}", call, matrix.nbytes + wire.nbytes, device) for way, call in calls.items()]


def input_kernels(device):
    """Repeats each kernel's largest launch on a batch of 8 ids a bag, for tables of 2**20 rows in 8 shards."""
    (features, samples, *_), programs = _SIZES[device], input_cases.kernels()
    bags = input_cases.make_bags([samples] * features, 16, 2**20, 0)
    bags = replace(bags, lengths=bags.lengths.to(device), ids=bags.ids.to(device))
    with ExitStack() as stack:
        spies = {name: stack.enter_context(mock.patch.object(k, "run", wraps=k.run)) for name, k in programs.items()}
        input_cases.launch_every_kernel(bags, 2**20, 8)

    def tensor_bytes(launch):
        return sum(each.nbytes for each in launch.args if torch.is_tensor(each))

    largest = {name: max(spy.call_args_list, key=tensor_bytes) for name, spy in spies.items()}
    sizes = {name: tensor_bytes(launch) for name, launch in largest.items()}
    sizes["scan._id_runs"] -= largest["scan._id_runs"].args[0].nbytes  # of the bags' ends, it reads one for each key
    return [
        _row(f"`{name}`", partial(programs[name].run, *launch.args, **launch.kwargs), sizes[name], device)
        for name, launch in largest.items()
    ]


CASES = {
    **{name: partial(pack_and_unpack, name=name) for name in FORMAT_NAMES},
    "row_map": partial(pack_and_unpack, name="bf16", mapped=True),
    "input_kernels": input_kernels,
}
