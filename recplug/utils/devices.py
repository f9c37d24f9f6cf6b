"""Which kernels serve a device. Every branch between the host's code and a GPU's asks here, so tests can force it."""

from typing import Literal

import torch


def kernels_for(device: torch.device) -> Literal["numba", "triton", "torch"]:
    """The plain-torch references serve any device that has no kernels of its own."""
    if device.type == "cpu":
        return "numba"
    return "triton" if device.type == "cuda" else "torch"
