"""Each optimizer's step on one row, as vector instructions. kernels/optimizers.py defines the results."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from recplug.kernels.cpu.formats import FLOATS
from recplug.kernels.cpu.lanes import F32, I32, Lanes, Variable, vectors
from recplug.kernels.optimizers import MIX_FACTORS, SMALLEST_NORMAL

_LANES = 16


class Vector(NamedTuple):
    """Some consecutive values of a row."""

    address: Lanes
    lanes: int
    dtype: str = "fp32"
    seed: Lanes | None = None  # of the first value, if they are rounded stochastically

    def load(self) -> Lanes:
        steps = FLOATS[self.dtype]
        return steps.decode(self.address.load(steps.element, self.lanes))

    def store(self, values: Lanes) -> Lanes:
        if self.seed is not None:
            values = _round_stochastically(values, self.seed)
        self.address.store(values if self.dtype == "fp32" else FLOATS[self.dtype].encode(values))
        return values


def _round_stochastically(values: Lanes, seed: Lanes) -> Lanes:
    """To fp32 values that fp16 holds exactly. Shifts are signed here, so a mask follows each."""
    bits = values.view(I32)
    noise = bits.numbered() + seed.to(I32)
    for factor in MIX_FACTORS:
        noise = (noise ^ ((noise >> 15) & 0x1FFFF)) * factor
    magnitude, smallest = bits & 0x7FFFFFFF, values.like(SMALLEST_NORMAL)
    lift = values.like(0.0).where(magnitude >= smallest.view(I32), smallest)
    cut = ((magnitude.view(F32) + lift).view(I32) + ((noise >> 19) & 0x1FFF)) & -(1 << 13)
    rounded = (cut.view(F32) - lift).view(I32) | (bits ^ magnitude)
    return values.where(values.differs(values), rounded.view(F32))


def value_bytes(dtype: str) -> int:
    return int(FLOATS[dtype].element.width) // 8


class Row(NamedTuple):
    """The addresses of one row's summed gradient, its weights and its optimizer state."""

    gradient: Lanes
    weights: Lanes
    first: Lanes
    second: Lanes
    width: Lanes
    dtype: str  # of the weights
    seed: Lanes | None

    def parts(self) -> Iterator[tuple[Lanes, Vector, Vector, Vector]]:
        """A loop over the row. It yields the gradient, the weights, and the same columns of each state."""
        for start, lanes in vectors(self.width, _LANES, smallest=4):
            gradient, first, second = (
                Vector(each + start * 4, lanes) for each in (self.gradient, self.first, self.second)
            )
            seed = None if self.seed is None else self.seed + start
            weights = Vector(self.weights + start * value_bytes(self.dtype), lanes, self.dtype, seed)
            yield gradient.load(), weights, first, second

    def sum_of_squares(self, l2: Lanes | None = None) -> Lanes:
        """Of the gradient, to which `l2` times the weights is added first. The order of the sum is fixed."""
        total = Variable(self.width.zeros(F32, _LANES))
        for gradient, weights, _, _ in self.parts():
            values = gradient if l2 is None else gradient + weights.load() * l2
            total.set(total.get() + (values * values).widened(_LANES))
        return total.get().total()


def _sgd(row: Row, s: Any) -> None:
    for gradient, weights, _, _ in row.parts():
        weights.store(weights.load() - gradient * s.lr)


def _adagrad(row: Row, s: Any) -> None:
    for gradient, weights, squares, _ in row.parts():
        total = squares.store(squares.load() + gradient * gradient)
        weights.store(weights.load() - gradient * s.lr / (total.sqrt() + s.eps))


def _rowwise_adagrad(row: Row, s: Any) -> None:
    total = row.first.load(F32) + row.sum_of_squares(s.l2) / s.width
    row.first.store(total)
    rate = s.lr / (total.sqrt() + s.eps)
    kept = rate.like(1.0) - rate * s.l2 - s.lr * s.decay
    for gradient, weights, _, _ in row.parts():
        weights.store(weights.load() * kept - gradient * rate)


def _adam(row: Row, s: Any) -> None:
    for gradient, weights, first, second in row.parts():
        squares = second.store(_moved(second.load(), gradient * gradient, s.beta2))
        _adam_step(gradient, weights, first, (squares / s.second_correction).sqrt() + s.eps, s)


def _partial_rowwise_adam(row: Row, s: Any) -> None:
    squares = _moved(row.second.load(F32), row.sum_of_squares() / s.width, s.beta2)
    row.second.store(squares)
    spread = (squares / s.second_correction).sqrt() + s.eps
    for gradient, weights, first, _ in row.parts():
        _adam_step(gradient, weights, first, spread, s)


def _moved(average: Lanes, value: Lanes, beta: Lanes) -> Lanes:
    return average * beta + value * (beta.like(1.0) - beta)


def _adam_step(gradient: Lanes, weights: Vector, first: Vector, spread: Lanes, s: Any) -> None:
    mean, old = first.store(_moved(first.load(), gradient, s.beta1)), weights.load()
    weights.store(old - (mean / (spread * s.first_correction) + old * s.decay) * s.lr)


RULES: dict[str, Callable[[Row, Any], None]] = {
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rowwise_adagrad": _rowwise_adagrad,
    "adam": _adam,
    "partial_rowwise_adam": _partial_rowwise_adam,
}
