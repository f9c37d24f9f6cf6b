"""The types in which a table's rows are served: fp32, fp16, and int8 with a scale for each row."""

import torch
from torch import Tensor

from recplug.errors import ConfigError, InputError, did_you_mean, quote

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.int8}


def check_dtype(dtype: str) -> None:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ConfigError(f"unknown dtype {quote(dtype)}; {did_you_mean(str(dtype), DTYPES)}")


def quantized(rows: Tensor, dtype: str) -> tuple[Tensor, Tensor | None]:
    """The values of `rows`, [rows, dim], in `dtype`, and for int8 their scales, [rows] float32.

    An int8 row is worth its values times its scale, which brings the largest magnitude to 127. So zero stays zero, and
    no value is off by more than half the scale. The values may share their memory with `rows`.

    Raises:
        InputError: If fp16 or int8 is asked for a NaN or an infinity, or fp16 for a magnitude that rounds to infinity.
    """
    check_dtype(dtype)
    rows = rows.detach().float()
    if dtype == "fp32":
        return rows, None
    largest = rows.abs().amax(dim=1)
    if not largest.isfinite().all():
        raise InputError(f"a row has a NaN or an infinity, which {dtype} does not take")
    if dtype == "fp16":
        if largest.half().isinf().any():
            raise InputError(f"a row has the magnitude {float(largest.max()):g}, and fp16 ends at 65504; use int8")
        return rows.half(), None
    # The bounds keep a scale from being subnormal, and 127 times it from rounding to infinity.
    scales = (largest / 127).clamp(torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max / 127.001)
    return (rows / scales[:, None]).round_().to(torch.int8), scales


def dequantized(values: Tensor, scales: Tensor | None) -> Tensor:
    """[..., dim] float32, from the values, [..., dim], and the scales, [...], that `quantized` gave."""
    return values.float() if scales is None else values.float() * scales.unsqueeze(-1)
