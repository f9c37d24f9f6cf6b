"""Comparisons of the Triton kernels with the reference. Each takes a device: CUDA, or the CPU under the interpreter."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from recplug.formats import reference
from recplug.formats.blocks import FIELDS, IN_ORDER, NONE, ROW_BYTES, RowMap
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.kernels import pack as kernels
from recplug.kernels.checks import check
from tests.formats.cases import CORNERS, assert_same_floats, awkward_values, block

FP32 = WireFormat("fp32")
FORMATS = [*map(WireFormat, FORMAT_NAMES), WireFormat("mx4", 8), WireFormat("mx4", 16), WireFormat("mx8", 8)]
DTYPES = list(reference.FLOAT_DTYPES.values())


class Interpreted:
    """`kernels`, were it to send CPU tensors to Triton."""

    @staticmethod
    def pack(matrices, blocks, wire, row_map=None):
        from recplug.kernels.cuda import pack as cuda

        cuda.run(check(matrices, blocks, wire, row_map, unpacking=False), True, 1.0, wire, row_map)

    @staticmethod
    def unpack(wire, blocks, matrices, row_map=None, divisor=1.0):
        from recplug.kernels.cuda import pack as cuda

        cuda.run(check(matrices, blocks, wire, row_map, unpacking=True), False, divisor, wire, row_map)


def triton_on(device):
    return Interpreted if device == "cpu" else kernels


@contextmanager
def no_host_sync(device):
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def compare(device, wholes, table, row_map=None, divisor=1.0, margin=8, wire_margin=16):
    """Packs, then unpacks both that wire and random bytes. The margins show any write outside a block."""
    blocks = np.array(table, np.int64).reshape(-1, FIELDS)
    size = max((offset + rows * row_bytes for _, _, _, rows, _, _, _, offset, row_bytes, *_ in table), default=0)
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, wire_margin + size + 40, dtype=np.uint8))

    def run(kernel, device):
        wires = [noise.to(device, copy=True) for _ in range(2)]
        sources, *targets = [[whole.to(device, copy=True) for whole in wholes] for _ in range(3)]
        rows = row_map and RowMap(*(tensor.to(device) for tensor in row_map))
        with no_host_sync(device):
            kernel.pack([each[:, margin:] for each in sources], blocks, wires[0][wire_margin:], rows)
            for wire, matrices in zip(wires, targets, strict=True):
                kernel.unpack(wire[wire_margin:], blocks, [each[:, margin:] for each in matrices], rows, divisor)
        return wires[0].cpu(), [each.cpu() for matrices in targets for each in matrices]

    expected_wire, expected = run(reference, "cpu")
    with patch.object(reference, "pack", None), patch.object(reference, "unpack", None):
        wire, actual = run(triton_on(device), device)
    assert torch.equal(wire, expected_wire)
    for one, other in zip(actual, expected, strict=True):
        assert_same_floats(one, other)


def seeded_table(device, seed):
    """Mixed dtypes and formats, row maps and divisors. Even seeds are aligned for vector accesses."""
    rng = np.random.default_rng(seed)
    step, height = (1 if seed % 2 else 8), 14
    formats = [FORMATS[seed // 2 % len(FORMATS)], FORMATS[rng.integers(len(FORMATS))]]
    lengths, table, starts, members, divisors, offset = [0, 0, 0], [], [], [], [], 0
    for matrix in (0, 1, 2, 0):
        rows, width = rng.integers(7), step * rng.integers(270 // step)
        place = {"matrix": matrix, "row": rng.integers(3), "column": lengths[matrix] + step * rng.integers(3)}
        lengths[matrix] = place["column"] + width
        if rng.random() < 0.4:
            place["map"] = len(starts)
            starts += list(len(members) + np.sort(rng.integers(0, 7, rows + 1)))
            members += list(rng.permutation(12)[:6])
        wire_format = formats[int(rng.random() < 0.25)]
        offset += -offset % (step * wire_format.alignment) + step * wire_format.alignment * rng.integers(2)
        place["divisor"] = len(divisors) if rng.random() < 0.4 else NONE
        table.append(block(wire_format, rows, width, offset=offset, padded=rng.random() < 0.5, **place))
        divisors += list(rng.choice([1, 2, 3, 7, -5, 0], rows))
        offset += rows * table[-1][ROW_BYTES]
    row_map = RowMap(torch.tensor(starts).long(), torch.tensor(members).long(), torch.tensor(divisors).float())
    wholes = [awkward_values(rng, height, n + 2 * step).to(dtype) for n, dtype in zip(lengths, DTYPES, strict=True)]
    compare(device, wholes, table, row_map, rng.choice([1.0, 2.0, 3.0]), margin=step, wire_margin=1 if seed % 2 else 32)


def shapes(device, wire_format):
    """Short last groups, padded or not, and blocks that take several tiles down or across."""
    sizes = [(3, 1), (3, 7), (3, 9), (3, 17), (3, 31), (3, 33), (520, 3), (35, 100), (2, 4131)]
    table, column, offset = [], 0, 0
    for index, (rows, width) in enumerate(sizes):
        table.append(block(wire_format, rows, width, column=column, offset=offset, padded=index % 3 == 1))
        column, offset = column + width, offset + rows * table[-1][ROW_BYTES]
    rng = np.random.default_rng(1)
    wholes = [awkward_values(rng, 521, 220), awkward_values(rng, 3, 4350)]
    table[-1][0] = 1
    compare(device, wholes, table)


def rounding_boundaries(device, wire_format):
    """Every exponent and sign, with mantissas on and beside the ties of each format."""
    tops = np.arange(2**12, dtype=np.uint32) << 20
    lows = (0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x18000, 0xFFFFF)
    bits = np.concatenate([tops | low for low in lows])
    if wire_format.grouped:
        # In order, neighbours set the scale. Strided, a group spans many binades and so takes every code.
        bits = np.concatenate([tops, tops | 1, tops | 0xFFFFF])
        bits = np.concatenate([bits, bits.reshape(-1, 32, 2).transpose(0, 2, 1).ravel()])
    values = torch.from_numpy(bits.view(np.float32)).view(-1, 128)
    corners = torch.tensor(CORNERS)[:, None].expand(-1, 128)
    values = torch.cat([values, corners])
    compare(device, [values], [block(wire_format, *values.shape)], margin=0)


def narrow_matrix(device, dtype):
    values = awkward_values(np.random.default_rng(2), 30, 136).to(dtype)
    compare(device, [values], [block(FP32, 30, 128)], divisor=3.0)


def every_code_and_scale(device):
    wire = torch.tensor([[0x10 + 0x22 * pair for pair in range(8)] + [scale] for scale in range(256)]).byte().view(-1)
    blocks = np.array([block(WireFormat("mx4", 16), 256, 16)])
    actual, expected = torch.ones(256, 16, device=device), torch.ones(256, 16)
    triton_on(device).unpack(wire.to(device), blocks, [actual])
    reference.unpack(wire, blocks, [expected])
    assert_same_floats(actual.cpu(), expected)


def _row_map_of(counts, rng):
    starts = torch.tensor(np.cumsum([3, *counts]))
    members = torch.tensor([0, 0, 0, *rng.permutation(sum(counts))])
    return RowMap(starts, members, torch.tensor(rng.integers(1, 8, len(counts))).float())


def long_rows(device, step):
    """Small whole numbers add up alike in any order. Blocks of two formats and dtypes share the map, or have none."""
    rng = np.random.default_rng(step)
    counts = [IN_ORDER + 1, 0, IN_ORDER, 2 * IN_ORDER, *rng.integers(3, size=140), 0, 0, 5 * IN_ORDER + 7]
    wholes = [torch.tensor(rng.integers(1, 9, (sum(counts) + 2, 88))).to(dtype) for dtype in (DTYPES[0], DTYPES[2])]
    table = [
        block(FP32, 3, step, column=72),
        block(FP32, len(counts), 64 + step, row=2, offset=256, map=0, divisor=0),
        block(WireFormat("mx4"), len(counts) - 1, 3 * step, matrix=1, column=step, offset=50_000, map=1),
    ]
    compare(device, wholes, table, _row_map_of(counts, rng), divisor=3.0)


def a_hot_row(device):
    """Its sum repeats, and is as close to float64's as a few roundings allow. Short rows keep the reference's order."""
    rng, counts = np.random.default_rng(3), [IN_ORDER, 70 * IN_ORDER, 5]
    row_map, blocks = _row_map_of(counts, rng), np.array([block(FP32, 3, 8, map=0)])
    values, expected = torch.tensor(rng.random((sum(counts), 8))).float(), torch.empty(3, 8)
    reference.pack([values], blocks, expected.view(-1).view(torch.uint8), row_map)
    exact = values[row_map.members[row_map.starts[1] : row_map.starts[2]]].double().sum(0)
    sums, row_map = torch.empty(2, 3, 8, device=device), RowMap(*(each.to(device) for each in row_map))
    for each in sums:
        triton_on(device).pack([values.to(device)], blocks, each.view(-1).view(torch.uint8), row_map)
    first, second = sums.cpu()
    assert torch.equal(first, second) and torch.equal(first[::2], expected[::2])
    assert not torch.equal(first[1], expected[1]), "one program walked the hot row"
    torch.testing.assert_close(first[1].double(), exact, rtol=5e-7, atol=0)


def a_block_with_most_of_the_members(device):
    """It has too few slots for the shortest step."""
    rng, counts = np.random.default_rng(4), [100, 900, 129, 300]
    row_map = _row_map_of([*counts, 0], rng)
    table = [block(FP32, 4, 8, map=0)]
    table += [block(FP32, 1, 8, offset=128 + 32 * index, map=4) for index in range(9)]
    compare(device, [torch.tensor(rng.integers(1, 9, (sum(counts), 16))).float()], table, row_map)


def far_rows(device):
    """Rows more than 2**32 bytes apart, in the matrix and on the wire. Only the pages in use are touched."""
    values = torch.arange(16.0).view(2, 8)
    memory = torch.empty(2**32 + 256, dtype=torch.uint8, device=device)
    matrix = memory.view(torch.float32).as_strided((2, 8), (2**30 + 8, 1)).copy_(values)
    blocks = np.array([block(FP32, 2, 8, offset=2**32 + 128)])
    triton_on(device).pack([matrix], blocks, memory)
    assert torch.equal(memory[2**32 + 128 : 2**32 + 192].view(torch.float32).cpu(), values.view(-1))
    triton_on(device).unpack(memory, blocks, [matrix], divisor=2.0)
    assert torch.equal(matrix.cpu(), values / 2)


def bad_members_are_skipped(device):
    """The host does not read a row map on a device, so the kernel has to keep within the matrix by itself."""
    from recplug.kernels.cuda import pack as cuda

    whole, blocks = torch.zeros(4, 1, device=device), np.array([block(FP32, 1, 1, map=0)])
    wire = torch.ones(1, device=device).view(torch.uint8)
    good = RowMap(*(torch.tensor(each, device=device) for each in ([0, 1], [0], [1.0])))
    bad = good._replace(starts=torch.tensor([-2, 9], device=device), members=torch.tensor([-1, 1, 2], device=device))
    cuda.run(check([whole[1:3]], blocks, wire, good, unpacking=True), False, 1.0, wire, bad)
    assert whole.flatten().tolist() == [0, 0, 1, 0]
    whole = torch.zeros(102, 1, device=device)
    members = torch.tensor([0, -1, *range(1, 101)], device=device)
    bad = bad._replace(starts=torch.tensor([-2, 900], device=device), members=members)
    cuda.run(check([whole[1:-1]], blocks, wire, good, unpacking=True), False, 1.0, wire, bad)
    assert whole.flatten().tolist() == [0, *[1] * 100, 0]


def _name(wire_format):
    return f"{wire_format.name}-{wire_format.group_size}" if wire_format.grouped else wire_format.name


_SINGLE = (every_code_and_scale, a_hot_row, a_block_with_most_of_the_members, far_rows, bad_members_are_skipped)
CASES = {
    **{f"seeded_table-{seed}": partial(seeded_table, seed=seed) for seed in range(2 * len(FORMATS))},
    **{f"shapes-{_name(each)}": partial(shapes, wire_format=each) for each in FORMATS},
    **{
        f"rounding-{_name(each)}": partial(rounding_boundaries, wire_format=each)
        for each in FORMATS[: len(FORMAT_NAMES)]
    },
    **{f"narrow_matrix-{dtype}": partial(narrow_matrix, dtype=dtype) for dtype in DTYPES[1:]},
    **{f"long_rows-{step}": partial(long_rows, step=step) for step in (1, 8)},
    **{case.__name__: case for case in _SINGLE},
}
