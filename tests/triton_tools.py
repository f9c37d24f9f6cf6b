"""Triton without a GPU: its interpreter runs a kernel, and its compiler builds one."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")

# The interpreter's worker runs this before it imports recplug.
_WORKER_SETUP = """
import os, sys, warnings
os.environ["TRITON_INTERPRET"] = "1"
sys.modules.update(dict.fromkeys(blocked))
import torch
torch.set_num_threads(1)
warnings.simplefilter("ignore", RuntimeWarning)
"""


def interpreter_without(*packages):
    """A fixture: a process of its own, as Triton reads TRITON_INTERPRET on import. It cannot import the packages."""

    @pytest.fixture(scope="module")
    def interpreter():
        setup = _WORKER_SETUP, {"blocked": packages}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, setup) as worker:
            yield worker

    return interpreter


def ptx_of(program, capability, arguments, keywords):
    """Compiles what a launch with these arguments would, by way of Triton's own binding of them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(program.signature, program.params, backend)(*arguments, **keywords)
    options, *source = program._pack_args(backend, keywords, *bound)
    compiled = triton.compile(ASTSource(program, *source), target, options.__dict__)
    assert compiled.asm["cubin"]
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    return compiled.asm["ptx"]
