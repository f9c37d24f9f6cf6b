"""Refuses what Lightning's and Accelerate's own classes would silently get wrong with sharded tables.

Neither framework tells a module who drives it, so these checks read the call stack. They import neither.
"""

import inspect
import sys
from typing import Any

from recplug.errors import ConfigError

USE_STRATEGY = "leave the module unsharded, and fit with Trainer(strategy=recplug.lightning.RecplugStrategy(config))"
USE_ACCELERATOR = "use recplug.accelerate.RecplugAccelerator in place of Accelerator"
_LIGHTNING = "lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy"
_ACCELERATE = "accelerate.accelerator", "accelerate.checkpointing"


def check_saving() -> None:
    """Runs when a table's weight or optimizer state is put into a state dict."""
    problem = "this checkpoint would lack the other ranks' shards of the tables, or their optimizer state"
    if _caller(_LIGHTNING, "lightning_module_state_dict"):
        raise ConfigError(f"{problem}; {USE_STRATEGY}")
    if _caller(_ACCELERATE, "get_state_dict", "save_accelerator_state"):
        raise ConfigError(f"{problem}; {USE_ACCELERATOR}")


def check_clipping() -> None:
    """Runs when torch's clipping reads a table's `.grad`."""
    if _caller(_ACCELERATE, "clip_grad_norm_"):
        raise ConfigError(f"accelerator.clip_grad_norm_ cannot reach a sharded table's gradient; {USE_ACCELERATOR}")


def check_training(steps_in_backward: str | None) -> None:
    """Runs in each training forward. `steps_in_backward` is a table that does so, if there is one."""
    state = sys.modules.get("accelerate.state")
    accumulates = state is not None and not state.GradientState().sync_gradients
    if step := _caller(_LIGHTNING, "training_step"):
        strategy = step.f_locals["self"]
        trainer = strategy.lightning_module.trainer
        accumulates = trainer.accumulate_grad_batches > 1
        if not hasattr(strategy, "sharded") and (trainer.checkpoint_callbacks or trainer.gradient_clip_val):
            raise ConfigError(
                f"the checkpoints and the clipping of {type(strategy).__name__} miss sharded tables; {USE_STRATEGY}"
            )
    if accumulates and steps_in_backward:
        raise ConfigError(
            f"gradients are being accumulated, but table {steps_in_backward!r} would step in every micro-batch's "
            "backward; set `optimizer.step: manual` in the sharding config"
        )


def _caller(modules: tuple[str, ...], *functions: str) -> Any:
    """The frame of one of these functions, if it is on the stack."""
    frame = inspect.currentframe() if any(name in sys.modules for name in modules) else None
    while frame and not (frame.f_code.co_name in functions and frame.f_globals.get("__name__") in modules):
        frame = frame.f_back
    return frame
