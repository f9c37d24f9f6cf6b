"""Names for the phases of a step in torch.profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch

_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """Costs nothing while no profiler runs, which `record_function` alone does not."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _UNNAMED
