"""Names for the phases of a step in torch.profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch

from recplug.utils.compat import is_profiling

_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """A `record_function` while a profiler runs, and otherwise nothing, since an unused one takes time too."""
    return torch.profiler.record_function(name) if is_profiling() else _UNNAMED
