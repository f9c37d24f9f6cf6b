"""Refuses what Lightning's and Accelerate's own classes would silently get wrong with sharded tables.

Neither framework tells a module who drives it, so these checks read the call stack. They import neither.
"""

import sys
from collections.abc import Sequence
from typing import Any

from recplug.errors import ConfigError
from recplug.utils import compat

USE_STRATEGY = "leave the module unsharded, and use Trainer(strategy=recplug.lightning.RecplugStrategy(config))"
USE_ACCELERATOR = "use recplug.accelerate.RecplugAccelerator in place of Accelerator"
_LIGHTNING, _ACCELERATE = ("lightning", "pytorch_lightning"), ("accelerate",)


def check_saving_weights(tables: Any) -> None:
    """Runs when a collection makes its state dict. `tables`, here and below, is its CollectionOptimizer."""
    if frame := _caller(_LIGHTNING, "lightning_module_state_dict"):
        dump, optimizers = _caller(_LIGHTNING, "dump_checkpoint"), frame.f_locals["self"].optimizers
        _check_checkpoint(tables, optimizers if dump and not dump.f_locals["weights_only"] else None, USE_STRATEGY)
    if _caller(_ACCELERATE, "get_state_dict"):
        state, model = _caller(_ACCELERATE, "save_state"), _caller(_ACCELERATE, "save_model")
        _check_checkpoint(tables, state and compat.prepared_optimizers(state.f_locals["self"]), USE_ACCELERATOR)
        if tables.has_shards and (state or model) and (state or model).f_locals["safe_serialization"]:
            raise ConfigError(f"safetensors cannot hold a sharded table; {USE_ACCELERATOR}")


def check_saving_optimizer(tables: Any) -> None:
    """Accelerate saves a prepared optimizer even if its model is not prepared."""
    if _caller(_ACCELERATE, "save_accelerator_state") and tables.has_state:
        _check_checkpoint(tables, None, USE_ACCELERATOR)


def _check_checkpoint(tables: Any, optimizers: Sequence[Any] | None, advice: str) -> None:
    """`optimizers` are those that the framework saves, or None if it saves only weights."""
    if tables.has_shards and tables.world_size > 1:
        raise ConfigError(f"the framework's checkpoint would lack the other ranks' shards of the tables; {advice}")
    if optimizers is not None and tables.has_state and not any(includes(each, tables) for each in optimizers):
        raise ConfigError(f"the framework's checkpoint would lack the state of the tables' optimizer; {advice}")


def includes(optimizer: Any, tables: Any) -> bool:
    """Whether the first optimizer is the second, or wraps it."""
    return not set(map(id, optimizer.param_groups)).isdisjoint(map(id, tables.param_groups))


def check_clipping(table: str) -> None:
    """Runs when torch's clipping reads the `.grad` of a table whose gradient it cannot reach."""
    problem = f"table {table!r} is sharded, so the framework's clipping cannot reach its gradient"
    other_ways = "or set `optimizer.max_gradient` to clip each value, or clip the dense parameters only"
    if _caller(_LIGHTNING, "clip_gradients"):
        raise ConfigError(f"{problem}; to clip the norm, {USE_STRATEGY}, {other_ways}")
    if _caller(_ACCELERATE, "clip_grad_norm_", "clip_grad_value_"):
        raise ConfigError(f"{problem}; to clip the norm, {USE_ACCELERATOR}, {other_ways}")


def check_training(tables: Any) -> None:
    """Runs in each training forward."""
    if sys.modules.keys().isdisjoint(_LIGHTNING + _ACCELERATE):
        return
    state = sys.modules.get("accelerate.state")
    accumulates = state is not None and not state.GradientState().sync_gradients
    if frame := _caller(_LIGHTNING, "advance"):  # which only the loops of `fit` have
        trainer = frame.f_locals["self"].trainer
        accumulates = trainer.accumulate_grad_batches > 1
        saves_module = type(trainer.strategy).lightning_module_state_dict.__module__.partition(".")[0] in _LIGHTNING
        for callback in trainer.checkpoint_callbacks if saves_module else ():  # now, and not after an epoch
            weights_only = getattr(callback, "save_weights_only", True)
            _check_checkpoint(tables, None if weights_only else trainer.optimizers, USE_STRATEGY)
    if accumulates and (stepping := tables.stepping_in_backward()):
        raise ConfigError(
            f"gradients are being accumulated, but table {stepping[0]!r} would step in every micro-batch's backward; "
            "set `optimizer.step: manual` in the sharding config"
        )


def _caller(packages: tuple[str, ...], *functions: str) -> Any:
    """The innermost frame of one of these functions, if it is on the stack."""
    frames = () if sys.modules.keys().isdisjoint(packages) else compat.callers(*functions)
    return next((each for each in frames if each.f_globals.get("__name__", "").partition(".")[0] in packages), None)
