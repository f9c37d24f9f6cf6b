"""The Triton kernels: in the interpreter, through the compiler, and on a GPU where there is one."""

import re
from unittest.mock import patch

import numpy as np
import pytest
import torch

from recplug.formats import reference
from recplug.formats.blocks import IN_ORDER, RowMap
from recplug.formats.spec import WireFormat
from recplug.kernels import pack
from recplug.kernels.checks import check
from recplug.kernels.cuda import schedule as scheduling
from recplug.kernels.cuda.schedule import schedule
from tests.formats.cases import block
from tests.gpu.bandwidth import WIRES
from tests.gpu.resources import CAPABILITIES, MOST_REGISTERS, kernels_of, resources_of
from tests.kernels.triton_cases import CASES, no_host_sync
from tests.triton_tools import compiled, interpreter_without, launches_of, needs_triton

FP32, BF16, MX4 = WireFormat("fp32"), WireFormat("bf16"), WireFormat("mx4")
interpreter = interpreter_without("numba", "torchrec", "fbgemm_gpu")


@needs_triton
@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(interpreter, name):
    interpreter.submit(CASES[name], "cpu").result()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    CASES[name]("cuda")


@pytest.mark.gpu
def test_kernels_queue_on_the_current_stream_without_waiting_for_it():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    values = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    blocks, expected = np.array([block(MX4, 64, 128)]), torch.empty(64 * 68, dtype=torch.uint8)
    reference.pack([values], blocks, expected)
    source, matrix, wire = values.to(device), torch.zeros(64, 128, device=device), expected.to(device)
    pack.pack([matrix], blocks, wire)  # compiles the kernel, and leaves a pinned buffer to use again
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), no_host_sync("cuda"):
        torch.cuda._sleep(2**31)
        matrix.copy_(source)
        pack.pack([matrix], blocks, wire)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(wire.cpu(), expected)


def _launched(unpacking, matrices, table, wire, row_map=None, divisor=2.0):
    from recplug.kernels.cuda import pack as cuda

    work = check(matrices, np.array(table), wire, row_map, unpacking)
    return launches_of(lambda: cuda.run(work, not unpacking, divisor, wire, row_map))


def _compiled(call, capability):
    kernel = compiled(call, capability)
    # The interpreter cannot show any of these, and each would change the bytes.
    assert not re.findall(r"\S*\.ftz\S*|fma\.\S*f32|div\.(?:full|approx)\S*|\b(?:atom|red)\.\S*", kernel.asm["ptx"])
    return kernel


@needs_triton
@pytest.mark.parametrize(
    ("capability", "name", "mapped"),
    [(CAPABILITIES[index % 2], *wire) for index, wire in enumerate(WIRES)] + [(80, "mx4", True)],
)
def test_the_timed_kernels_fit_their_registers_and_move_words(capability, name, mapped):
    for label, launch in kernels_of(name, mapped).items():
        registers, spilled_bytes, loads, stores = resources_of(_compiled(launch, capability))
        assert registers <= MOST_REGISTERS and spilled_bytes == 0, label
        of_matrix, of_wire = (stores, loads) if "unpack" in label else (loads, stores)
        assert of_matrix[16] >= 4, label
        assert of_wire[1] <= 4, f"{label}: only a group's edges and its scale are single bytes"


@needs_triton
@pytest.mark.parametrize("unpacking", [False, True], ids=["pack", "unpack"])
@pytest.mark.parametrize(("capability", "wire_format"), [(80, BF16), (90, WireFormat("mx4", 8))], ids=str)
def test_row_maps_mixed_dtypes_and_an_unaligned_wire_compile(capability, wire_format, unpacking):
    matrices = [torch.zeros(99, 8), torch.zeros(2, 8).half()]
    table = [block(wire_format, 1, 8, map=0, divisor=0), block(wire_format, 1, 8, matrix=1, offset=16)]
    row_map = RowMap(torch.tensor([0, 99]), torch.arange(99), torch.ones(1))
    calls = _launched(unpacking, matrices, table, torch.zeros(64, dtype=torch.uint8)[1:], row_map, divisor=3.0)
    pieces, rows = (_compiled(call, capability).asm["ptx"] for call in (calls[::-1] if unpacking else calls))
    assert "div.rn.f32" in rows
    assert ("st.global.v4.b32" if unpacking else "ld.global.v4.b32") in pieces


@needs_triton
@pytest.mark.parametrize(("height", "launches"), [(IN_ORDER, 2), (IN_ORDER + 1, 3)])
def test_long_rows_take_one_launch_and_only_where_there_can_be_any(height, launches):
    table = [block(MX4, 1, 8, map=0), block(BF16, 1, 8, column=8, offset=16, map=0)]
    row_map = RowMap(torch.tensor([0, height]), torch.arange(height), torch.ones(0))
    for unpacking in (False, True):
        assert len(_launched(unpacking, [torch.zeros(height, 16)], table, torch.zeros(32).byte(), row_map)) == launches


def _work(matrices, table):
    return check(matrices, np.array(table), torch.empty(2**20, dtype=torch.uint8), None, unpacking=False)


def test_a_format_takes_one_launch_whatever_its_blocks_and_matrices():
    table = [block(MX4, 2048, 128, matrix=matrix) for matrix in range(3)]
    table += [block(BF16, 2048, 16), block(FP32, 0, 16), block(WireFormat("bf16", 8), 1, 5000, matrix=3)]
    launches = schedule(_work([*torch.empty(3, 2048, 128), torch.empty(1, 5000)], table)).launches
    assert [(each.wire_format, each.tiles) for each in launches] == [(BF16, 16 + 3), (MX4, 3 * 128)]  # of 2,048 values


def test_the_compiled_schedule_is_the_one_that_the_interpreter_runs():
    rng = np.random.default_rng(0)
    table = [block(each, *rng.integers(40, size=2), column=rng.integers(8)) for each in (FP32, BF16, MX4) * 20]
    work = _work([torch.empty(40, 48)], table)
    compiled = schedule(work)
    with patch.multiple(scheduling, _survey=scheduling._survey.py_func, _fill=scheduling._fill.py_func):
        plain = schedule(work)
    assert compiled.table.tolist() == plain.table.tolist() and compiled[1:] == plain[1:]
