"""Triton without a GPU: its interpreter runs a kernel, and its compiler builds one."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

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
from tests.triton_tools import speed_up_the_interpreter
speed_up_the_interpreter()
"""


def speed_up_the_interpreter():
    """It patches all of Triton's language again whenever a kernel calls a helper. Once a launch and module will do."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def interpreter_without(*packages):
    """A fixture: a process of its own, as Triton reads TRITON_INTERPRET on import. It cannot import the packages."""

    @pytest.fixture(scope="module")
    def interpreter():
        setup = _WORKER_SETUP, {"blocked": packages}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, setup) as worker:
            yield worker

    return interpreter


def launches_of(call):
    """The kernels that a call would launch, in order, each with its arguments."""
    from triton import JITFunction

    with patch.object(JITFunction, "run", autospec=True) as run:
        call()
    return run.call_args_list


def compiled(launch, capability):
    """Compiles what one of `launches_of` would, by way of Triton's own binding of its arguments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    program, *arguments = launch.args
    keywords = {name: value for name, value in launch.kwargs.items() if name not in ("grid", "warmup")}
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(program.signature, program.params, backend)(*arguments, **keywords)
    options, *source = program._pack_args(backend, keywords, *bound)
    kernel = triton.compile(ASTSource(program, *source), target, options.__dict__)
    assert kernel.asm["cubin"]
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    return kernel
