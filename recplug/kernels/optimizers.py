"""The optimizers in plain torch, which defines what cpu/optimizers.py computes. The formulas are FBGEMM's on CUDA."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Settings(NamedTuple):
    """The numbers of one step."""

    lr: float
    eps: float
    beta1: float
    beta2: float
    l2: float  # weight decay that joins the gradient
    decay: float  # weight decay that does not
    first_correction: float  # Adam's 1 - beta1 ** step
    second_correction: float
    width: float  # of a row without its padding


# For each optimizer, its state under FBGEMM's names, and whether that has a value for each row or for each weight.
STATE: dict[str, dict[str, bool]] = {
    "sgd": {},
    "adagrad": {"sum": False},
    "rowwise_adagrad": {"sum": True},
    "adam": {"exp_avg": False, "exp_avg_sq": False},
    "partial_rowwise_adam": {"exp_avg": False, "exp_avg_sq": True},
}


# Two rounds of a shift, an xor and one of these factors mix 32 bits. They are below 2**31, so int64 holds a product.
MIX_FACTORS = 0x21F0AAAD, 0x735A2D97
SMALLEST_NORMAL = 2.0**-14  # of fp16, whose subnormals have the spacing of the values from here to twice this


def round_stochastically(values: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """[rows, width] fp32 to fp16, up or down so that the expected result is the value. `seeds` is [rows] int64."""
    noise = (seeds[:, None] + torch.arange(values.size(1), device=values.device)) & 0xFFFFFFFF
    for factor in MIX_FACTORS:
        noise = ((noise ^ (noise >> 15)) * factor) & 0xFFFFFFFF
    magnitude = values.abs()
    lift = (magnitude < SMALLEST_NORMAL).float() * SMALLEST_NORMAL
    # fp16 lacks the lowest 13 bits of fp32. Random ones are added to those, which then are cut off.
    bits = ((magnitude + lift).view(torch.int32) + (noise >> 19).int()) & -(1 << 13)
    return torch.where(values.isnan(), values, (bits.view(torch.float32) - lift).copysign(values)).half()


def update(
    name: str,
    table: torch.Tensor,
    state: Sequence[torch.Tensor],
    rows: torch.Tensor,
    gradient: torch.Tensor,
    s: Settings,
    seeds: torch.Tensor | None = None,
) -> None:
    """Steps the distinct `rows` of a [rows, width] table, given each one's summed gradient. It computes in fp32.

    An FP16 table is rounded stochastically by the rows' `seeds`, and to nearest without them.
    """
    weights = table[rows].float()

    def mean_square(values: torch.Tensor) -> torch.Tensor:
        return values.square().sum(dim=1) / s.width

    if name == "sgd":
        step = gradient
    elif name == "adagrad":
        state[0][rows] += gradient.square()
        step = gradient / (state[0][rows].sqrt() + s.eps)
    elif name == "rowwise_adagrad":
        gradient = gradient + s.l2 * weights
        state[0][rows] += mean_square(gradient)
        step = gradient / (state[0][rows, None].sqrt() + s.eps)
    else:
        first, second = state
        squares = gradient.square() if name == "adam" else mean_square(gradient)
        first[rows] = s.beta1 * first[rows] + (1 - s.beta1) * gradient
        second[rows] = s.beta2 * second[rows] + (1 - s.beta2) * squares
        spread = (second[rows].view(len(rows), -1) / s.second_correction).sqrt() + s.eps
        step = first[rows] / s.first_correction / spread
    weights = weights - s.lr * (step + s.decay * weights)
    table[rows] = weights.to(table.dtype) if seeds is None else round_stochastically(weights, seeds)
