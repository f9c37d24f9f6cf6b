"""Runs a GPU's branches on CPU tensors, counts their work, and fails where CUDA would fail or race.

A storage is on the device if it came from a call that was given a `torch.device`, or from tensors that are there. All
others are on the host: those from NumPy, from `.cpu()`, or from a factory with no device or with "cpu".
TBEs have their CUDA form: see cuda_tbe.py. A lookup and its backward count as one launch each.
"""

import math
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Tbe
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer

import recplug
from recplug.kernels import pack
from recplug.utils import arrays, buffers, devices, distributed
from tests.cuda_tbe import around, cuda_tbes
from tests.streams import Stream, Streams

HOST, DEVICE = torch.device("cpu"), torch.device("cpu")  # equal, and told apart by identity
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_", "detach_"}
_WAITS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class DeviceFault(AssertionError):
    pass


@dataclass(eq=False)
class _Memory:
    """What is known of a storage on the device."""

    home: Stream  # on which it was allocated
    lasting: bool  # made with the model, so that no step frees it
    writes: dict = field(default_factory=dict)  # the last on each stream
    recorded: set = field(default_factory=set)
    assumed: bool = False  # made from nothing by autograd or DDP, which put it where the tensors that it meets are


@contextmanager
def as_device(kernels):
    """Inside, `kernels` ("triton" or "torch") serve the device. Raises a DeviceFault with all faults at its end."""
    device = Device(kernels)
    with ExitStack() as stack:
        stack.enter_context(cuda_tbes(DEVICE))
        for each in (*device.patches(), device.functions, _Operators(device)):
            stack.enter_context(each)
        yield device
    for (memory, stream), place in device.crossings.items():
        if stream not in memory.recorded:
            device.faults.append(f"a tensor of {memory.home} is used on {stream} without record_stream, at {place}")
    if device.faults:
        raise DeviceFault("\n".join(dict.fromkeys(device.faults)))


class Device:
    def __init__(self, kernels):
        self.kernels, self.streams, self.functions = kernels, Streams(), _Functions(self)
        self.collectives = self.streams.new("NCCL")
        self.log, self.faults, self.crossings = [], [], {}
        self.building = False
        self.thread = threading.get_ident()
        self.asked = None  # whether the running call names the device or the host, if it names either
        self.implied = None  # whether its other tensors go to the device; None outside a call from Python

    @contextmanager
    def counted(self):
        """Gives the (kind, name) of each launch, upload, sync and collective inside."""
        before, self.log = self.log, []
        try:
            yield self.log
        finally:
            self.log = before + self.log

    def note(self, kind, name):
        self.log.append((kind, name))
        if kind == "syncs":
            self.streams.current.synchronize()

    def fault(self, problem):
        if not self.building:
            self.faults.append(f"{problem}, at {_place()}")

    def allocate(self, tensor):
        with torch._C.DisableTorchFunction():
            tensor.untyped_storage().memory = memory = _Memory(self.streams.current, self.building)
        memory.writes[memory.home] = memory.home.tick()
        return tensor

    def use(self, name, tensors, written=()):
        """Checks work on the current stream."""
        stream = self.streams.current
        for tensor in tensors:
            if not (memory := _memory(tensor)):
                self.fault(f"{name} is given a host tensor")
                continue
            if stream not in (memory.home, self.collectives) and not memory.lasting:
                self.crossings.setdefault((memory, stream), _place())
            for writer, tick in memory.writes.items():
                if not stream.follows(writer, tick):
                    self.fault(f"{name} runs on {stream}, which has not waited for a write on {writer}")
        for memory in filter(None, map(_memory, written)):
            memory.writes[stream] = stream.tick()

    def moved(self, tensor, to_device, blocking=True):
        if to_device:
            self.note("uploads", _place())
        else:
            self.use("a copy to the host", [tensor])
        if blocking:
            self.note("syncs", _place())
        with _unseen():
            copy = tensor.clone()
        return self.allocate(copy) if to_device else copy

    def patches(self):
        streams = self.streams
        yield patch.object(devices, "kernels_for", lambda device: "numba" if device is HOST else self.kernels)
        yield patch.object(distributed, "is_gloo", lambda *_: False)
        yield patch.object(buffers, "_SMALLEST_POOLED_BYTES", math.inf)
        yield patch.object(Tensor, "record_stream", lambda tensor, stream: self._record(tensor, stream))
        yield patch.multiple(
            torch.cpu,
            current_stream=streams.current_stream,
            stream=streams.stream,
            synchronize=streams.synchronize,
            Event=streams.event,
        )
        yield around(recplug, "shard", self._shard)
        yield around(pack, "check", self._check_matrices)
        yield around(dist, "all_to_all_single", self._all_to_all)
        yield around(torch.autograd, "_engine_run_backward", self._backward)
        yield around(Tbe, "__init__", self._build_tbe)
        yield around(Tbe, "forward", self._look_up)
        yield around(Tbe, "flush", self._flush)
        yield around(EmbeddingFusedOptimizer, "__init__", self._describe_state)
        apply = vars(torch.autograd.Function)["apply"]  # a class method, in Python or in C
        on_stream = classmethod(lambda cls, *args: self._on_its_stream(apply.__get__(None, cls)(*args)))
        yield patch.object(torch.autograd.Function, "apply", on_stream)
        if self.kernels == "triton":
            from triton.runtime.interpreter import InterpretedFunction

            yield around(InterpretedFunction, "run", self._launch)

    def _record(self, tensor, stream):
        if memory := _memory(tensor):
            memory.recorded.add(stream)
        else:
            self.fault("record_stream is given a host tensor")

    def _shard(self, shard, *args, **kwargs):
        with patch.object(self, "building", True):
            model = shard(*args, **kwargs)
        self.streams.synchronize()
        return model

    def _build_tbe(self, build, tbe, *args, **kwargs):
        build(tbe, *args, **kwargs)
        for name in ("learning_rate_tensor", "iter_cpu"):  # on the host under CUDA too
            if hasattr(tbe, name):
                getattr(tbe, name).untyped_storage().memory = None

    def _look_up(self, forward, tbe, *args):
        self.note("launches", "FBGEMM's forward")
        self.use("FBGEMM's forward", _tensors(args))
        with _unseen():
            return self.allocate(forward(tbe, *args))

    def _flush(self, flush, tbe):
        with _unseen():
            flush(tbe)

    def _describe_state(self, describe, *args, **kwargs):
        """TorchRec gives each state its table's placement, and a ShardedTensor refuses a shard that is elsewhere."""
        if not all(map(_memory, _tensors([kwargs.get("all_optimizer_states")]))):
            raise DeviceFault(f"a ShardedTensor on the device is given a host tensor, at {_place()}")
        describe(*args, **kwargs)

    def _launch(self, run, program, *args, **kwargs):
        self.note("launches", program.fn.__name__)
        with _unseen():
            self.use(program.fn.__name__, [each for each in _tensors([args, kwargs]) if each.numel()])
            return run(program, *args, **kwargs)

    def _check_matrices(self, check, matrices, blocks, wire, *args, **kwargs):
        """The kernels of pack and unpack get their matrices by address, which no launch shows."""
        if any(map(_memory, tensors := [wire, *matrices])):
            self.use("pack or unpack", tensors)
        return check(matrices, blocks, wire, *args, **kwargs)

    def _all_to_all(self, all_to_all, output, input, *args, async_op=False, **kwargs):
        """NCCL has a stream of its own, which waits for the caller's, and keeps the tensors alive."""
        self.note("collectives", _place())
        self.collectives.wait_stream(self.streams.current)
        with self.streams.stream(self.collectives), _unseen():
            self.use("all_to_all_single", [output, input], [output])
            work, done = all_to_all(output, input, *args, async_op=True, **kwargs), self.collectives.record_event()

        def wait():
            work.wait()
            done.wait()

        return SimpleNamespace(wait=wait) if async_op else wait()

    def _backward(self, run, roots, gradients, *args, **kwargs):
        if isinstance(roots[0], GradientEdge):
            self.note("launches", "FBGEMM's backward")
            self.use("FBGEMM's backward", gradients)
            with _unseen():
                return run(roots, gradients, *args, **kwargs)
        # A function mode is off inside the call that it handles, which here is all of backward.
        with patch.multiple(self, asked=None, implied=None), self.functions:
            return run(roots, gradients, *args, **kwargs)

    def _on_its_stream(self, result):
        """Autograd runs a node on the stream of its forward, and orders and records the gradients between nodes."""
        streams, own = self.streams, self.streams.current
        if own is streams.default:
            return result

        def switch(stream, gradients):
            stream.wait_stream(streams.current)
            streams.current = stream
            for memory in filter(None, map(_memory, _tensors(gradients))):
                memory.recorded.add(stream)

        for node in {tensor.grad_fn for tensor in _tensors([result])} - {None}:
            node.register_prehook(lambda gradients: switch(own, gradients))
            node.register_hook(lambda gradients, _: switch(streams.default, gradients))
        return result


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher on CPU: where a tensor is, where a call wants it, and copies between."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device, kwargs = self.device, kwargs or {}
        there = bool(args and _memory(args[0]))
        if getattr(function, "__name__", "") == "__get__":
            value, name = function(*args), getattr(function.__self__, "__name__", "")
            if name == "device" and value == HOST:
                return DEVICE if there or isinstance(args[0], ShardedTensor) else HOST
            return value and not there if name == "is_cpu" else value
        if isinstance(kwargs.get("device"), int):  # the index of a GPU
            kwargs = kwargs | {"device": DEVICE}
        named = kwargs.get("device")
        if function is Tensor.cpu:
            named = HOST
        elif function is Tensor.new_tensor and there:
            named = named or DEVICE
        elif function is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            named = (DEVICE if _memory(args[1]) else HOST) if isinstance(args[1], Tensor) else args[1]
        asked = None if named is None else named is not HOST and named == HOST
        if function in (Tensor.to, Tensor.cpu) and asked not in (None, there) and _is_plain(args[0]):
            # on_device pins its copy, and does not wait, only for a real GPU.
            blocking = not kwargs.get("non_blocking") and sys._getframe(1).f_code is not arrays.on_device.__code__
            args, there = (_Move.apply(args[0], device, asked, blocking), *args[1:]), asked
        elif there and function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            device.fault("NumPy is given a device tensor")
        elif there and function in (Tensor.tolist, Tensor.numpy):
            args = (device.moved(args[0].detach(), False), *args[1:])
            there = False
        before = device.asked, device.implied
        device.asked, device.implied = asked, there if asked is None else asked
        try:
            return function(*args, **kwargs)
        finally:
            device.asked, device.implied = before


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, to_device, blocking):
        ctx.back = lambda gradient: device.moved(gradient, not to_device)
        return device.moved(tensor, to_device, blocking)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None, None


class _Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **(kwargs or {}))
            if threading.get_ident() == self.device.thread and operator.namespace != "profiler":
                self._see(operator, args, kwargs or {}, _tensors([result]))
            return result

    def _see(self, operator, args, kwargs, results):
        device, name, inputs = self.device, operator.overloadpacket.__name__, _tensors([args, kwargs])
        if name == "lift_fresh":  # from a list or an array. A lone number goes with its launch
            if device.asked and results:
                device.allocate(results[0])
                device.note("uploads", _place())
                device.note("syncs", _place())
            return
        memories = list(map(_memory, inputs))
        if None in memories and all(memory.assumed for memory in filter(None, memories)):
            for tensor in inputs:
                tensor.untyped_storage().memory = None
        there = any(map(_memory, inputs)) if inputs else device.implied is not False
        if operator.is_view or not (there or device.asked):
            return
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        new = [tensor for tensor in results if id(tensor.untyped_storage()) not in known]
        if name == "copy_" and len(inputs) == 2 and not all(map(_memory, inputs)):
            device.moved(args[1], bool(_memory(args[0])), blocking=not any(args[2:]))
            device.use(name, filter(_memory, inputs), inputs[:1])
        elif name not in _NO_KERNEL and name != "_unsafe_view":
            given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
            changed = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
            checked = [tensor for tensor in inputs if tensor.dim() or _memory(tensor)]  # CUDA takes a host scalar
            device.use(name, checked, _tensors([given.get(each) for each in changed]))
            if name != "_local_scalar_dense":
                device.note("collectives" if operator.namespace == "c10d" else "launches", name)
            if _waits(operator, name, given):
                device.note("syncs", f"{name} at {_place()}")
        if device.asked is not False:
            for tensor in new:
                _memory(device.allocate(tensor)).assumed = not inputs and device.implied is None


def _waits(operator, name, given):
    """Whether the host needs values from the device to go on."""
    if name in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in _tensors(given["indices"]))
    return not _WAITS.isdisjoint(operator.tags) and given.get("output_size") is None


def _is_plain(value):
    with torch._C.DisableTorchFunction():
        is_tensor = isinstance(value, Tensor) and not isinstance(value, ShardedTensor)
        return is_tensor and value.layout == torch.strided and not value.is_meta


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "memory", None) if _is_plain(tensor) else None


def _tensors(values):
    found = []
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, list | tuple | dict):
            found += _tensors(value)
        elif isinstance(value, Tensor) and _is_plain(value):
            found.append(value)
    return found


def _place():
    """The innermost lines of recplug that are running, or else of its caller."""
    frames = [(frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_stack(sys._getframe())]
    ours = [each for each in frames if each[0].startswith("recplug.")]
    others = [each for each in frames if each[0] != __name__ and not each[0].startswith("torch.")]
    return " < ".join(f"{module}:{line}" for module, line in (ours or others)[:3])


@contextmanager
def _unseen():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield
