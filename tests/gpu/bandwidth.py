"""Times each kernel beside a device copy of as many bytes. A case returns rows of the report's table."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from recplug.app.bench import kernels as bench
from recplug.formats.blocks import MAP, OFFSET, ROW_BYTES, ROWS, RowMap, aligned
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.kernels import pack
from recplug.utils.arrays import bounds_of, ints, starts_of
from tests.kernels import input_cases

HEADER = "kernel", "MB", "µs", "GB/s", "of a copy", f"target of {bench.TARGET:.0%}"
# Features, samples, a row's width, and timed rounds. The GPU's outgrow its cache.
_SIZES = {"cuda": (26, 32768, 128, 20), "cpu": (2, 16, 32, 1)}
# A format, and whether there is a row map. The shipped configs all have dedup, so one end of an exchange has one.
WIRES = [*((name, False) for name in FORMAT_NAMES), *((name, True) for name in ("fp32", "mx8", "mx4"))]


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


def _zipf_map(features, samples, device):
    """Each feature's count of wire rows, and their row map, as dedup leaves Zipf ids.

    One wire row stands for a sixth of the batch, and most for one sample.
    """
    rng, counts, inverses = np.random.default_rng(0), [], []
    for ids in rng.zipf(1.2, (features, samples)):
        _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
        inverses.append(sum(counts) + first.argsort().argsort()[inverse])  # in the order of their first samples
        counts.append(len(first))
    inverse = np.concatenate(inverses)
    starts, members = bounds_of(np.bincount(inverse)), inverse.argsort(kind="stable") % samples
    return ints(counts), RowMap(*(torch.tensor(each, device=device) for each in (starts, members, np.float32([]))))


def wire_calls(name, mapped, device, features, samples, width):
    """A pack and an unpack of a batch's embeddings, by their labels, and the bytes that each reads and writes."""
    matrix, row_map = torch.randn(samples, features * width, device=device), None
    blocks = bench.permuted_blocks(WireFormat(name), samples, features, width)
    if mapped:
        blocks[:, ROWS], row_map = _zipf_map(features, samples, device)
        blocks[:, MAP] = starts_of(blocks[:, ROWS])
    sizes = aligned(blocks[:, ROWS] * blocks[:, ROW_BYTES])
    blocks[:, OFFSET] = starts_of(sizes)
    wire, label = matrix.new_empty(sizes.sum(), dtype=torch.uint8), f"{name}, with a row map" if mapped else name
    calls = {
        f"`pack` {label}": partial(pack.pack, [matrix], blocks, wire, row_map),
        f"`unpack` {label}": partial(pack.unpack, wire, blocks, [matrix], row_map),
    }
    return calls, matrix.nbytes + wire.nbytes


def pack_and_unpack(device, name, mapped):
    calls, moved_bytes = wire_calls(name, mapped, device, *_SIZES[device][:3])
    return [_row(label, call, moved_bytes, device) for label, call in calls.items()]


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
    **{f"{name}{'-mapped' * mapped}": partial(pack_and_unpack, name=name, mapped=mapped) for name, mapped in WIRES},
    "input_kernels": input_kernels,
}
