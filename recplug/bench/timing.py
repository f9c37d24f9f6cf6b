"""Times contenders in turns, so that a noisy machine slows them all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

_WARM_UP_STEPS = 3
_STEPS_IN_A_TURN = 3


@dataclass(frozen=True)
class Timing:
    p10_ms: float
    median_ms: float
    p90_ms: float


@dataclass(frozen=True)
class Result:
    section: str
    name: str
    timing: Timing
    baseline: bool = False  # whether the others of the section are compared with this one
    wire_bytes: int | None = None  # embeddings and their gradients in one step, over all ranks
    link_bytes: int | None = None  # all that the network interfaces sent in one step
    peak_bytes: int | None = None  # the memory that steps add to the model's, on one rank


def take_turns(
    steps: Mapping[str, Callable[[int], object]],
    rounds: int,
    device: torch.device,
    together: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Each step is called with a count, from which it picks its batch.

    With `together` all ranks start a turn at once, and a turn takes as long as its slowest rank.
    """
    for step in steps.values():
        for count in range(_WARM_UP_STEPS):
            step(count)
    seconds = torch.zeros(len(steps), rounds, dtype=torch.float64)
    for turn in range(rounds):
        for index, step in enumerate(steps.values()):
            first = _WARM_UP_STEPS + turn * (_STEPS_IN_A_TURN + 1)
            step(first)  # takes the caches back from the contender before
            if together:
                dist.barrier()
            start = _now(device, clock)
            for count in range(first + 1, first + 1 + _STEPS_IN_A_TURN):
                step(count)
            seconds[index, turn] = (_now(device, clock) - start) / _STEPS_IN_A_TURN
    if together:
        seconds = seconds.to(device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    quantiles = np.quantile(1000 * seconds.cpu().numpy(), [0.1, 0.5, 0.9], axis=1).T.tolist()
    return {name: Timing(*each) for name, each in zip(steps, quantiles, strict=True)}


def _now(device: torch.device, clock: Callable[[], float]) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock()
