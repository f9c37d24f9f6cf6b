"""The optimizers in plain torch, which defines what rules.py has to compute. The formulas are FBGEMM's on CUDA."""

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


def update(
    name: str,
    table: torch.Tensor,
    state: Sequence[torch.Tensor],
    rows: torch.Tensor,
    gradient: torch.Tensor,
    s: Settings,
) -> None:
    """Steps the distinct `rows` of a [rows, width] table, given each one's summed gradient. It computes in fp32."""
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
    table[rows] = (weights - s.lr * (step + s.decay * weights)).to(table.dtype)
