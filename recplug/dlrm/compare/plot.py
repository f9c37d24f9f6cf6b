"""The learning curves of a job and its twin."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from recplug.dlrm.compare.pairs import Pair
from recplug.dlrm.compare.verdict import estimate


def plot_curves(pairs: Sequence[Pair]) -> bytes:
    """A PNG file's content."""
    steps = list(pairs[0].job.losses)
    job, twin = (np.array([list(getattr(pair, name).losses.values()) for pair in pairs]) for name in ("job", "fp32"))
    figure = Figure(figsize=(7, 6), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    curves.plot(steps, twin.mean(axis=0), ".-", label="fp32")
    curves.plot(steps, job.mean(axis=0), ".--", label="job")
    curves.set(title=f"Mean of {len(pairs)} seeds", ylabel="training loss")
    curves.legend()
    # The curves all but coincide, so their difference gets a panel of its own.
    mean, low, high = np.array([estimate(each) for each in (100 * (job / twin - 1)).T]).T
    gaps.axhline(0, color="grey")
    gaps.plot(steps, mean, ".-", color="C1")
    gaps.fill_between(steps, low, high, color="C1", alpha=0.25)
    gaps.set(xlabel="step", ylabel="job over fp32, %, with 95% interval")
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()
