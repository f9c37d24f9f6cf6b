"""The CPU kernels against the reference, and both against sums worked out by hand."""

import multiprocessing
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recplug.formats import blocks as fields
from recplug.formats import reference
from recplug.formats.blocks import NONE, RowMap
from recplug.formats.spec import FORMAT_NAMES, WireFormat
from recplug.kernels import pack as kernels
from recplug.kernels.cpu import threads
from tests.formats.cases import assert_same_floats, awkward_values, block

FP32, MX4 = WireFormat("fp32"), WireFormat("mx4")
FORMATS = [*map(WireFormat, FORMAT_NAMES), WireFormat("mx4", 8), WireFormat("mx4", 16), WireFormat("mx8", 8)]
both_kernels = pytest.mark.parametrize("kernel", [kernels, reference], ids=["numba", "reference"])


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with patch.object(threads, "VALUES_PER_THREAD", 1):
            yield
    finally:
        torch.set_num_threads(before)


rectangles = st.fixed_dictionaries(
    {
        "matrix": st.integers(0, 2),
        "rows": st.integers(0, 9),
        "width": st.integers(0, 270) | st.sampled_from([8, 16, 32, 128]),
        "format": st.sampled_from(FORMATS),
        "padded": st.booleans(),
        "mapped": st.booleans(),
        "divided": st.booleans(),
    }
)


@settings(max_examples=150)
@given(
    st.lists(rectangles, max_size=5),
    st.lists(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), min_size=2, max_size=2),
    st.integers(1, 4),
    st.sampled_from([1.0, 2.0, 3.0]),
    st.integers(0, 2**32),
)
def test_numba_equals_the_reference(rectangles, dtypes, thread_count, divisor, seed):
    rng = np.random.default_rng(seed)
    dtypes, height = [torch.float32, *dtypes], 14
    lengths, table, starts, members, divisors, offset = [0, 0, 0], [], [], [], [], 0
    for each in rectangles:
        matrix, rows, width = each["matrix"], each["rows"], each["width"]
        place = {"matrix": matrix, "row": rng.integers(3), "column": lengths[matrix] + rng.integers(3)}
        lengths[matrix] = place["column"] + width
        if each["mapped"]:
            place["map"] = len(starts)
            starts += list(len(members) + np.sort(rng.integers(0, 13, rows + 1)))
            members += list(rng.permutation(12))
        wire_format, place["divisor"] = each["format"], len(divisors) if each["divided"] else NONE
        offset += -offset % wire_format.alignment + wire_format.alignment * rng.integers(2)
        table.append(block(wire_format, rows, width, offset=offset, padded=each["padded"], **place))
        divisors += list(rng.integers(1, 8, rows))
        offset += rows * table[-1][fields.ROW_BYTES]
    blocks = np.array(table, np.int64).reshape(-1, fields.FIELDS)
    row_map = RowMap(torch.tensor(starts).long(), torch.tensor(members).long(), torch.tensor(divisors).float())
    # The margins of the wire and of the matrices show any write outside a block.
    wholes = [awkward_values(rng, height, n + 3).to(dtype) for n, dtype in zip(lengths, dtypes, strict=True)]
    noise = torch.from_numpy(rng.integers(0, 256, offset + 40, dtype=np.uint8))

    def run(kernel):
        wire = noise.clone()
        kernel.pack([whole[:, 1:-2] for whole in wholes], blocks, wire[1:-39], row_map)
        results = []
        for source in (wire, noise):
            targets = [whole.clone() for whole in wholes]
            kernel.unpack(source[1:-39], blocks, [target[:, 1:-2] for target in targets], row_map, divisor)
            results += targets
        return wire, results

    expected_wire, expected = run(reference)
    with on_threads(thread_count), patch.object(reference, "pack", None), patch.object(reference, "unpack", None):
        wire, actual = run(kernels)
    assert torch.equal(wire, expected_wire)
    for one, other in zip(actual, expected, strict=True):
        assert_same_floats(one, other)


@pytest.mark.parametrize("wire_format", FORMATS, ids=str)
def test_every_width_equals_the_reference(wire_format):
    values = awkward_values(np.random.default_rng(0), 24, 66)
    for width in range(1, 67):
        for padded in (False, True):
            blocks = np.array([block(wire_format, 24, width, padded=padded)])
            wires = torch.full((2, 24 * blocks[0, fields.ROW_BYTES]), 99, dtype=torch.uint8)
            results = torch.ones(2, 24, 66)
            for kernel, wire, result in zip((kernels, reference), wires, results, strict=True):
                kernel.pack([values], blocks, wire)
                kernel.unpack(wire, blocks, [result])
            assert torch.equal(*wires), width
            assert_same_floats(*results)


@pytest.mark.parametrize("wire_format", FORMATS, ids=str)
def test_every_exponent_and_rounding_boundary_equals_the_reference(wire_format):
    tops = np.arange(2**16, dtype=np.uint32) << 16
    bits = np.concatenate([tops | low for low in (0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF)])
    # In order, neighbours set the scale. Strided, a group spans eight binades and so takes every code.
    bits = np.concatenate([bits, bits.reshape(-1, 32, 32).transpose(0, 2, 1).ravel()])
    values = torch.from_numpy(bits.view(np.float32)).view(-1, 128)
    blocks = np.array([block(wire_format, *values.shape)])
    wires = torch.empty(2, len(values) * wire_format.row_bytes(128), dtype=torch.uint8)
    kernels.pack([values], blocks, wires[0])
    reference.pack([values], blocks, wires[1])
    assert torch.equal(*wires)


@both_kernels
def test_a_short_group_goes_without_the_codes_of_its_padding(kernel):
    values = torch.tensor([[1.0, -6.0, 0.5]])
    for padded, expected in [(False, [0xF2, 0x01, 127]), (True, [0xF2, 0x01, 0, 0, 127])]:
        wire = torch.full((len(expected),), 99, dtype=torch.uint8)
        kernel.pack([values], np.array([block(WireFormat("mx4", 8), 1, 3, padded=padded)]), wire)
        assert wire.tolist() == expected


@both_kernels
def test_a_row_map_sums_in_pack_and_repeats_in_unpack(kernel):
    row_map = RowMap(torch.tensor([9, 0, 2, 2, 3]), torch.tensor([2, 0, 1]), torch.tensor([2.0, 1.0, 4.0]))
    blocks = np.array([block(FP32, 3, 1, row=1, map=1, divisor=0)])
    wire = torch.empty(12, dtype=torch.uint8)
    # 256 + 1 is not a bf16 number.
    kernel.pack([torch.tensor([[7.0], [256.0], [10.0], [1.0]], dtype=torch.bfloat16)], blocks, wire, row_map)
    assert wire.view(torch.float32).tolist() == [128.5, 0, 2.5]
    result = torch.full((5, 1), -1.0)
    kernel.unpack(wire, blocks, [result], row_map, divisor=0.5)
    assert result.flatten().tolist() == [-1, 128.5, 1.25, 128.5, -1]


@both_kernels
def test_the_divisor_is_not_a_multiplication_by_its_reciprocal(kernel):
    values = np.arange(1, 101, dtype=np.float32)
    result = torch.empty(1, 100)
    kernel.unpack(torch.from_numpy(values).view(torch.uint8), np.array([block(FP32, 1, 100)]), [result], divisor=3)
    assert result[0].tolist() == (values / np.float32(3)).tolist() != (values * np.float32(1 / 3)).tolist()


@both_kernels
def test_pack_reads_a_repeated_row(kernel):
    wire = torch.empty(24, dtype=torch.uint8)
    kernel.pack([torch.tensor([1.0, 2.0]).expand(3, 2)], np.array([block(FP32, 3, 2)]), wire)
    assert wire.view(torch.float32).tolist() == [1, 2] * 3


@both_kernels
@pytest.mark.parametrize("table", [[], [block(MX4, 0, 16)]])
def test_no_work_needs_no_matrix(kernel, table):
    wire = torch.tensor([5], dtype=torch.uint8)
    kernel.pack([], np.array(table, np.int64), wire)
    kernel.unpack(wire, np.array(table, np.int64), [])
    assert wire.tolist() == [5]


@both_kernels
@pytest.mark.parametrize("outlier", [1e30, torch.inf, torch.nan])
def test_an_outlier_changes_no_other_row_or_block(kernel, outlier):
    blocks = np.array([block(MX4, 4, 10, column=10 * i, offset=24 * i) for i in range(3)])
    values = torch.randn(4, 30, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1)
    values[1, 2, 19] = outlier
    results, wire = torch.empty_like(values), torch.empty(72, dtype=torch.uint8)
    for matrix, result in zip(values, results, strict=True):
        kernel.pack([matrix], blocks, wire)
        kernel.unpack(wire, blocks, [result])
    changed = results[0] != results[1]
    assert changed[2, 19]
    changed[2, 10:20] = False
    assert not changed.any()


def _pack_ones():
    wire = torch.from_numpy(np.zeros(64, np.uint8))
    kernels.pack([torch.from_numpy(np.ones((4, 4), np.float32))], np.array([block(FP32, 4, 4)]), wire)
    assert (wire.numpy().view(np.float32) == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork():
    with on_threads(2):
        _pack_ones()
        child = multiprocessing.get_context("fork").Process(target=_pack_ones, daemon=True)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_another_device_takes_the_reference():
    blocks, wire = np.array([block(MX4, 2, 8)]), torch.empty(10, dtype=torch.uint8, device="meta")
    with patch.object(reference, "pack", wraps=reference.pack) as pack:
        kernels.pack([torch.empty(2, 8, device="meta")], blocks, wire)
    pack.assert_called_once()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({fields.MATRIX: 1}, "names a matrix"),
        ({fields.MATRIX: -1}, "names a matrix"),
        ({fields.KIND: len(FORMAT_NAMES)}, "unknown KIND"),
        ({fields.GROUP: 0}, "unknown KIND or GROUP"),
        ({fields.ROW: 3}, "outside its matrix"),
        ({fields.ROW: -1}, "outside its matrix"),
        ({fields.ROWS: -1}, "negative size"),
        ({fields.ROWS: 2**63 - 1}, "outside its matrix"),
        ({fields.COLUMN: 5}, "outside its matrix"),
        ({fields.COLUMN: 2**63 - 1}, "outside its matrix"),
        ({fields.ROW_BYTES: 12}, "ROW_BYTES"),
        ({fields.OFFSET: 36}, "outside the wire"),
        ({fields.OFFSET: -4}, "outside the wire"),
        ({fields.OFFSET: 2**63 - 4}, "outside the wire"),
        ({fields.OFFSET: 2}, "not aligned"),
        ({fields.DIVISOR: 1}, "outside RowMap.divisors"),
        ({fields.DIVISOR: -2}, "outside RowMap.divisors"),
        ({fields.MAP: 6}, "outside RowMap.starts"),
        ({fields.MAP: -2}, "outside RowMap.starts"),
        ({fields.MAP: 1}, "starts that decrease"),
        ({fields.MAP: 5}, "point outside RowMap.members"),
        ({fields.MAP: 0, fields.ROW: 1}, "members outside its matrix"),
        ({fields.MAP: 3}, "members outside its matrix"),
    ],
)
def test_a_bad_block_is_refused_before_anything_is_written(change, message):
    blocks = np.array([block(FP32, 2, 4)] * 2)
    blocks[1, list(change)] = list(change.values())
    row_map = RowMap(torch.tensor([0, 1, 2, 1, 2, 3, 3, 4]), torch.tensor([0, 3, -1]), torch.ones(2))
    matrix, wire = torch.ones(4, 8), torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(ValueError, match=f"block 1 .*{message}"):
        kernels.pack([matrix], blocks, wire, row_map)
    with pytest.raises(ValueError, match=f"block 1 .*{message}"):
        kernels.unpack(wire, blocks, [matrix], row_map)
    assert matrix.all() and not wire.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wire": torch.zeros(32)}, "wire must be"),
        ({"wire": torch.zeros(64, dtype=torch.uint8)[::2]}, "wire must be"),
        ({"blocks": np.zeros((1, 3), np.int64)}, "blocks must be"),
        ({"blocks": np.array([block(FP32, 2, 4, map=0)])}, "outside RowMap.starts"),
        ({"matrices": [torch.zeros(2, 4).double()]}, "must be 2-D fp32"),
        ({"matrices": [torch.zeros(2, 4, device="meta")]}, "on cpu, not"),
        ({"matrices": [torch.zeros(4, 2).T]}, "column stride"),
        ({"matrices": [torch.zeros(4).expand(2, 4)]}, "rows overlap"),
        ({"row_map": RowMap(torch.zeros(3).int(), torch.zeros(3).long(), torch.ones(2))}, "RowMap.starts must be"),
    ],
)
def test_bad_tensors_are_refused(change, message):
    good = {
        "wire": torch.zeros(32, dtype=torch.uint8),
        "blocks": np.array([block(FP32, 2, 4)]),
        "matrices": [torch.zeros(2, 4)],
    }
    with pytest.raises(ValueError, match=message):
        kernels.unpack(**good | change)
