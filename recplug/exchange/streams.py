"""Hands tensors from one stream to another. TorchRec's pipelines run the stages of a step on up to three."""

from collections.abc import Iterable
from typing import Any

import torch

from recplug.utils import devices


def current_stream(device: torch.device) -> torch.Stream | None:
    """None on the host, where work is done when its call returns."""
    return None if devices.kernels_for(device) == "numba" else torch.get_device_module(device).current_stream()


def take_over(holders: Iterable[Any], made_on: torch.Stream | None, device: torch.device) -> None:
    """Makes tensors, or holders with a `record_stream`, safe to use on the current stream.

    It waits for the stream that they were made on, and the allocator will not reuse their memory before it is done.
    """
    stream = current_stream(device)
    if stream is not None and made_on is not None and stream != made_on:
        stream.wait_stream(made_on)
        for holder in holders:
            holder.record_stream(stream)
