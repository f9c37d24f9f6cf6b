"""The Triton kernels: in the interpreter, through the compiler, and on a GPU where there is one."""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch

from recplug.formats import kernels, reference
from recplug.formats.blocks import ADD, RowMap
from recplug.formats.checks import check
from recplug.formats.cuda.schedule import schedule
from recplug.formats.spec import WireFormat
from tests.formats.cases import block
from tests.formats.triton_cases import CASES, no_host_sync

# The interpreter's worker runs this before it imports recplug.
_WORKER_SETUP = """
import os, sys, warnings
os.environ["TRITON_INTERPRET"] = "1"
sys.modules.update(numba=None, torchrec=None, fbgemm_gpu=None)
import torch
torch.set_num_threads(1)
warnings.simplefilter("ignore", RuntimeWarning)
"""

FP32, BF16, MX4 = WireFormat("fp32"), WireFormat("bf16"), WireFormat("mx4")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, as Triton reads TRITON_INTERPRET on import. It cannot import Numba, TorchRec or FBGEMM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (_WORKER_SETUP, {})) as worker:
        yield worker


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
    kernels.pack([matrix], blocks, wire)  # compiles the kernel, and leaves a pinned buffer to use again
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), no_host_sync("cuda"):
        torch.cuda._sleep(2**31)
        matrix.copy_(source)
        kernels.pack([matrix], blocks, wire)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(wire.cpu(), expected)


def _ptx(unpacking, capability, matrices, table, wire, row_map=None, divisor=2.0):
    """Compiles what a launch with these arguments would, by way of Triton's own binding of them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from recplug.formats.cuda import launch, programs

    program, target = programs.unpack if unpacking else programs.pack, GPUTarget("cuda", capability, 32)
    work = check(matrices, np.array(table), wire, row_map, unpacking)
    with patch.object(program, "run") as run:
        launch.unpack(work, wire, row_map, divisor) if unpacking else launch.pack(work, wire, row_map)
    run.assert_called_once()
    keywords = {name: value for name, value in run.call_args.kwargs.items() if name not in ("grid", "warmup")}
    backend = make_backend(target)
    bound = create_function_from_signature(program.signature, program.params, backend)(*run.call_args.args, **keywords)
    options, *source = program._pack_args(backend, keywords, *bound)
    compiled = triton.compile(ASTSource(program, *source), target, options.__dict__)
    assert compiled.asm["cubin"]
    ptx = compiled.asm["ptx"]
    assert f".target sm_{capability}" in ptx
    # The interpreter cannot show any of these, and each would change the bytes.
    assert not re.findall(r"\S*\.ftz\S*|fma\.\S*f32|div\.(?:full|approx)\S*", ptx)
    return ptx


@needs_triton
@pytest.mark.parametrize("unpacking", [False, True], ids=["pack", "unpack"])
@pytest.mark.parametrize(
    ("capability", "name"),
    [(80, "mx4"), (80, "fp16"), (90, "mx4"), (80, "mx8"), (90, "mx8"), (90, "bf16"), (90, "fp32")],
)
def test_aligned_blocks_compile_to_vector_accesses(capability, name, unpacking):
    table = [block(WireFormat(name), 4, 128)]
    ptx = _ptx(unpacking, capability, [torch.zeros(4, 128)], table, torch.zeros(2048, dtype=torch.uint8))
    assert ("st.global.v4.b32" if unpacking else "ld.global.v4.b32") in ptx


@needs_triton
@pytest.mark.parametrize("unpacking", [False, True], ids=["pack", "unpack"])
@pytest.mark.parametrize(("capability", "wire_format"), [(80, BF16), (90, WireFormat("mx4", 8))], ids=str)
def test_row_maps_mixed_dtypes_and_an_unaligned_wire_compile(capability, wire_format, unpacking):
    matrices = [torch.zeros(2, 8), torch.zeros(2, 8).half()]
    table = [block(wire_format, 1, 8, map=0, divisor=0), block(wire_format, 1, 8, matrix=1, offset=16)]
    table.append(block(wire_format, 1, 8, offset=32, add=1, map=0))
    table[0][ADD] = 1
    row_map = RowMap(torch.tensor([0, 2]), torch.tensor([1, 0]), torch.ones(1))
    wire = torch.zeros(64, dtype=torch.uint8)[1:]
    assert "div.rn.f32" in _ptx(unpacking, capability, matrices, table, wire, row_map, divisor=3.0)


def test_a_format_takes_one_launch_whatever_its_blocks_and_matrices():
    table = [block(MX4, 2048, 128, matrix=matrix, add=min(link, 1)) for link in range(4) for matrix in range(3)]
    table += [block(BF16, 2048, 16, matrix=3), block(WireFormat("bf16", 8), 0, 16), block(BF16, 1, 5000, matrix=4)]
    launches = schedule(np.array(table), unpacking=True).launches
    # 4,096 values a tile, and the four blocks of a chain share theirs.
    assert [(each.wire_format, each.tiles) for each in launches] == [(BF16, 8 + 2), (MX4, 3 * 64)]


def test_a_chain_that_changes_format_keeps_its_order():
    table = [block(each, 1, 8, add=min(link, 1)) for link, each in enumerate([MX4, FP32, FP32, MX4])]
    assert [each.wire_format for each in schedule(np.array(table), unpacking=True).launches] == [MX4, FP32, MX4]
