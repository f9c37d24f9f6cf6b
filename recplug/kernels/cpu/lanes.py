"""Operators over LLVM values, so that the code which emits vector instructions reads like the arithmetic it does.

`callable_from_numba` turns a function that emits instructions on `Lanes` into one that a Numba kernel can call.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
LINE_BYTES = 64
_TYPES = {"divisor": types.float32}


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Lanes", "Lanes | float"], "Lanes"]:
    def apply(self: "Lanes", other: "Lanes | float") -> "Lanes":
        emit = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self._wrap(emit(self.value, self.like(other).value))

    return apply


class Lanes:
    """An LLVM vector or scalar. Each operation emits an instruction; integers are signed, and scalars broadcast."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.count: int = value.type.count if self.is_vector else 1
        self.element: ir.Type = value.type.element if self.is_vector else value.type

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")

    def __ge__(self, other: "Lanes | int") -> "Lanes":
        return self._wrap(self.builder.icmp_signed(">=", self.value, self.like(other).value))

    def differs(self, other: "Lanes | float") -> "Lanes":
        """`!=`, which holds for a NaN even against itself."""
        compare = self.builder.fcmp_unordered if self.element == F32 else self.builder.icmp_signed
        return self._wrap(compare("!=", self.value, self.like(other).value))

    def where(self, condition: "Lanes", otherwise: "Lanes | float") -> "Lanes":
        return self._wrap(self.builder.select(condition.value, self.value, self.like(otherwise).value))

    def at_least(self, other: "Lanes | int") -> "Lanes":
        return self.where(self >= other, other)

    def at_most(self, other: "Lanes | int") -> "Lanes":
        return self.where(self.like(other) >= self, other)

    def like(self, other: "Lanes | float") -> "Lanes":
        """A number or a scalar in each of these lanes."""
        if not isinstance(other, Lanes):
            return self._wrap(ir.Constant(self.value.type, [other] * self.count if self.is_vector else other))
        if other.is_vector or not self.is_vector:
            return other
        first = self.builder.insert_element(self.like(0).value, other.value, I32(0))
        return self._wrap(first).pick([0] * self.count)

    def pick(self, lanes: list[int]) -> "Lanes":
        """The lanes with these numbers; those past the last are 0."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self._wrap(self.builder.shuffle_vector(self.value, self.like(0).value, mask))

    def numbered(self) -> "Lanes":
        """0, 1, 2 and so on in these integer lanes."""
        return self._wrap(ir.Constant(self.value.type, list(range(self.count))))

    def zeros(self, element: ir.Type, count: int) -> "Lanes":
        return self._wrap(ir.VectorType(element, count)(None))

    def widened(self, count: int) -> "Lanes":
        """With zeros in the new lanes."""
        return self if count == self.count else self.pick([min(lane, self.count) for lane in range(count)])

    def total(self) -> "Lanes":
        """The sum of the lanes as a scalar, taken by halves."""
        if self.count == 1:
            return self._wrap(self.builder.extract_element(self.value, I32(0)))
        half = self.count // 2
        return (self.pick(list(range(half))) + self.pick(list(range(half, self.count)))).total()

    def sqrt(self) -> "Lanes":
        name = f"llvm.sqrt.v{self.count}f32" if self.is_vector else "llvm.sqrt.f32"
        signature = ir.FunctionType(self.value.type, [self.value.type])
        return self._wrap(
            self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), [self.value])
        )

    def as_float(self) -> "Lanes":
        """The value of a scalar integer."""
        return self._wrap(self.builder.sitofp(self.value, F32))

    def view(self, element: ir.Type) -> "Lanes":
        """The same bits as lanes of another type."""
        count = self.count * _bits(self.element) // _bits(element)
        return self._wrap(
            self.builder.bitcast(self.value, ir.VectorType(element, count) if self.is_vector else element)
        )

    def to(self, element: ir.Type) -> "Lanes":
        """Truncates or zero-extends integers."""
        emit = self.builder.trunc if _bits(element) < _bits(self.element) else self.builder.zext
        return self._wrap(emit(self.value, ir.VectorType(element, self.count) if self.is_vector else element))

    def load(self, element: ir.Type, count: int | None = None) -> "Lanes":
        """A scalar, or `count` lanes, from this address."""
        loaded = element if count is None else ir.VectorType(element, count)
        return self._wrap(self.builder.load(self.builder.inttoptr(self.value, loaded.as_pointer()), align=1))

    def store(self, lanes: "Lanes") -> None:
        """Writes `lanes` to this address."""
        self.builder.store(lanes.value, self.builder.inttoptr(self.value, lanes.value.type.as_pointer()), align=1)

    def stream(self, lanes: "Lanes") -> None:
        """Writes `lanes` to this address, which starts a cache line, by a non-temporal store."""
        pointer = self.builder.inttoptr(self.value, lanes.value.type.as_pointer())
        store = self.builder.store(lanes.value, pointer, align=LINE_BYTES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def then(self) -> Any:
        """A context whose code runs if this condition holds."""
        return self.builder.if_then(self.value)

    @contextmanager
    def times(self) -> Iterator["Lanes"]:
        """A context whose code runs this many times, and is given the loop's counter."""
        with cgutils.for_range(self.builder, self.value) as loop:
            yield self._wrap(loop.index)

    def _wrap(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)


class Variable:
    """A value that branches and loops can change."""

    def __init__(self, first: Lanes) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once(first.builder, first.value.type)
        self.set(first)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def set(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._slot)


def _bits(element: ir.Type) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else 32


def signature_of(emit: Callable[..., None]) -> Any:
    """Its parameters are int64, unless `_TYPES` has their name."""
    return types.void(*(_TYPES.get(name, types.int64) for name in inspect.signature(emit).parameters))


def callable_from_numba(emit: Callable[..., None]) -> Any:
    """An intrinsic with the parameters of `emit`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        emit(*(Lanes(builder, argument) for argument in arguments))
        return context.get_dummy_value()

    def type_call(context: Any, *arguments: Any) -> Any:
        return signature_of(emit), generate

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    type_call.__signature__ = inspect.Signature([context, *inspect.signature(emit).parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(type_call)


def call_address(address: Lanes, *arguments: Lanes) -> None:
    builder, signature = address.builder, ir.FunctionType(ir.VoidType(), [each.value.type for each in arguments])
    builder.call(builder.inttoptr(address.value, signature.as_pointer()), [each.value for each in arguments])


def pieces(count: Lanes, size: int, smallest: int = 1) -> Iterator[tuple[Lanes, int]]:
    """Covers `count % size` with one vector for each of its set bits; yields where each starts, and its lanes."""
    lanes = size // 2
    with (count & (size - 1)).differs(0).then():
        with (count & lanes).differs(0).then():
            yield count & -size, lanes
        if lanes > smallest:
            yield from pieces(count, lanes, smallest)


def vectors(count: Lanes, size: int = 32, smallest: int = 1) -> Iterator[tuple[Lanes, int]]:
    """As `pieces`, for any count that is a multiple of `smallest`."""
    with (count // size).times() as index:
        yield index * size, size
    yield from pieces(count, size, smallest)


def prefetch_line(address: Lanes) -> None:
    """Into L2 and not L1, which can wait for fewer lines at once."""
    builder = address.builder
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    pointer = builder.inttoptr(address.value, I8.as_pointer())
    builder.call(function, [pointer, I32(0), I32(1), I32(1)])  # for reading, as data


def prefetch_bytes(address: Lanes, size: Lanes) -> None:
    """Starts to load `size` bytes into the cache. It cannot fault, whatever the address."""
    with (((address & (LINE_BYTES - 1)) + size + (LINE_BYTES - 1)) // LINE_BYTES).times() as line:
        prefetch_line(address + line * LINE_BYTES)
