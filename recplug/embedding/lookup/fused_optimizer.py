"""A sharded collection's `fused_optimizer`. It warns of the two ways in which a training loop can miss the tables."""

import inspect
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchrec.optim.keyed import CombinedOptimizer

from recplug.embedding.lookup.table_optimizer import TableOptimizer

logger = logging.getLogger("recplug")

_FRAMES_TO_A_SCALER = 24  # enough for several wrappers


class CollectionOptimizer(CombinedOptimizer):
    """Holds the optimizers of this rank's TBEs, and exists on a rank that has none too."""

    _warned_scalers: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, parts: Sequence[TableOptimizer], manual: bool, warns: bool) -> None:
        """`manual` says whether any table of the collection waits for `step`, and `warns` whether this rank logs."""
        self.parts, self._warns = parts, warns
        self.scaling: Any = None  # see embedding/scaling.py
        self._awaits_first_step = manual and warns
        self._end_watch: Callable[[], object] | None = None
        self._others_stepped = False
        super().__init__(list(parts))

    @property
    def watches_backward(self) -> bool:
        return self.scaling is not None or self._awaits_first_step

    def on_backward(self) -> None:
        """Runs on every rank, when a backward reaches the collection's result."""
        if self.scaling:
            self.scaling.on_backward()
        if self._awaits_first_step and self._others_stepped:
            logger.warning(
                "With `step: manual` the tables train only when model.fused_optimizer steps, and this loop has stepped "
                "another optimizer without it. Step both, as in CombinedOptimizer([model.fused_optimizer, dense])."
            )
            self._stop_watching()
        elif self._awaits_first_step and self._end_watch is None:
            # The hook sees every optimizer of the process, so it stays only until the first step.
            this = weakref.proxy(self)
            handle = register_optimizer_step_post_hook(lambda *_: this.on_other_step())
            self._end_watch = weakref.finalize(self, handle.remove)

    def on_other_step(self) -> None:
        # A scaler calls the `step` of torch's fused optimizers even after an overflow.
        self._others_stepped |= not (self.scaling and self.scaling.overflowed)

    def _stop_watching(self) -> None:
        self._awaits_first_step = False
        if self._end_watch:
            self._end_watch()

    @torch.compiler.disable
    def step(self, closure: Any = None) -> None:
        self._stop_watching()
        self._warn_of_a_scaler()
        if self.scaling:
            self.scaling.settle()
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = False) -> None:
        if self.scaling:
            self.scaling.on_zero_grad()
        super().zero_grad(set_to_none)

    @property
    def param_groups(self) -> Any:
        self._warn_of_a_scaler()  # a scaler reads these even for a step that it then skips
        return super().param_groups

    def _warn_of_a_scaler(self) -> None:
        scaler = _calling_scaler() if self._warns else None
        if scaler and scaler not in self._warned_scalers and scaler is not getattr(self.scaling, "scaler", None):
            self._warned_scalers.add(scaler)
            logger.warning(
                "A GradScaler steps the tables' optimizer, but is not attached, so the tables take the scaled "
                "gradient, and its overflows. Call recplug.attach_scaler(model, scaler) before training."
            )


def _calling_scaler() -> torch.amp.GradScaler | None:
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_A_SCALER):
        if frame is None:
            break
        if frame.f_code.co_name in ("step", "unscale_"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.amp.GradScaler) and caller.is_enabled():
                return caller
        frame = frame.f_back
    return None
