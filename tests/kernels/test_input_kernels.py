"""The input dist's Triton kernels: in the interpreter, through the compiler, and on a GPU where there is one."""

from unittest.mock import call

import pytest
import torch

from tests.kernels.input_cases import CASES, kernels, launches
from tests.triton_tools import compiled, interpreter_without, needs_triton

interpreter = interpreter_without("torchrec", "fbgemm_gpu")


@needs_triton
@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(interpreter, name):
    interpreter.submit(CASES[name], "cpu").result()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    CASES[name]("cuda")


@needs_triton
@pytest.mark.parametrize(("capability", "weighted", "dtype"), [(80, True, torch.int64), (90, False, torch.int32)])
def test_every_kernel_compiles(interpreter, capability, weighted, dtype):
    launched = interpreter.submit(launches, weighted, dtype).result()
    assert [name for name, arguments in launched.items() if arguments is None] == []
    for name, program in kernels().items():
        arguments = [torch.empty(1, dtype=each) if isinstance(each, torch.dtype) else each for each in launched[name]]
        assert "st.global" in compiled(call(program, *arguments), capability).asm["ptx"]
