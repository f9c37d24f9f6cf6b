"""Refuses what Lightning's and Accelerate's own classes would silently get wrong with sharded tables.

Neither framework tells a module who drives it, so these checks read the call stack. They import neither.
"""

import sys
from typing import Any

import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.utils import compat, distributed

USE_STRATEGY = "leave the module unsharded, and use Trainer(strategy=recplug.lightning.RecplugStrategy(config))"
USE_ACCELERATOR = "use recplug.accelerate.RecplugAccelerator in place of Accelerator"
# They have only rank 0's shards. Even on one rank, Lightning loads neither a shard nor the keys of a nested DDP.
_NO_CHECKPOINTS = f"Lightning's own checkpoints cannot hold a sharded model; {USE_STRATEGY}"
_LIGHTNING, _ACCELERATE = ("lightning", "pytorch_lightning", "lightning_fabric"), ("accelerate",)


def check_saving_weights(tables: Any) -> None:
    """Runs when a collection makes its state dict. `tables`, here and below, is its CollectionOptimizer."""
    if _caller(_LIGHTNING, "lightning_module_state_dict"):
        raise ConfigError(_NO_CHECKPOINTS)
    if _caller(_LIGHTNING, "get_module_state_dict") and tables.world_size > 1 and tables.has_shards:
        raise ConfigError("Fabric would save only rank 0's shards; call recplug.save_checkpoint on every rank")
    if _caller(_ACCELERATE, "get_state_dict"):
        saving = _caller(_ACCELERATE, "save_model")
        fails = tables.world_size > 1 or (saving and saving.f_locals["safe_serialization"])
        if (fails and tables.has_shards) or _caller(_ACCELERATE, "save_state"):  # `load_state` fails on one rank too
            raise ConfigError(f"Accelerate cannot save and load sharded tables; {USE_ACCELERATOR}")


def check_saving_optimizer(tables: Any) -> None:
    """Runs when the fused optimizer makes its state dict, which Accelerate asks for even if no model is prepared."""
    if (frame := _caller(_ACCELERATE, "save_accelerator_state", "prepare_optimizer")) and tables.world_size > 1:
        given = frame.f_locals  # `prepare_optimizer` moves the state to the device, which fails for shards on CPU
        fails = "self" not in given or (given["device_placement"] and given["self"].device.type == "cpu")
        if fails and tables.has_shards and tables.has_state:
            raise ConfigError(f"Accelerate cannot handle the state of sharded tables' optimizer; {USE_ACCELERATOR}")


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
    # A script that counts its own micro-batches sets only one of the two.
    accumulates = state and ((gradients := state.GradientState()).num_steps > 1 or not gradients.sync_gradients)
    if frame := _caller(_LIGHTNING, "advance"):  # which only the loops of `fit` have
        trainer = frame.f_locals["self"].trainer
        accumulates = trainer.accumulate_grad_batches > 1
        saves_module = type(trainer.strategy).lightning_module_state_dict.__module__.partition(".")[0] in _LIGHTNING
        if saves_module and trainer.checkpoint_callbacks:  # now, and not after an epoch
            raise ConfigError(_NO_CHECKPOINTS)
    if accumulates:
        check_accumulating(tables)


def check_accumulating(tables: Any) -> None:
    if stepping := tables.stepping_in_backward():
        raise ConfigError(
            f"gradients are being accumulated, but table {stepping[0]!r} would step in every micro-batch's backward; "
            "set `optimizer.step: manual` in the sharding config"
        )


def check_even(batches: Any, remedy: str = "give the loader a DistributedSampler") -> None:
    """Every lookup is a collective, so a rank with one more batch would hang, which under DDP it does not."""
    counts = distributed.gather(batches, dist.group.WORLD)
    if any(each != counts[0] for each in counts):
        raise ConfigError(
            f"the ranks have different numbers of batches, {counts}, and sharded tables need all ranks in each; "
            f"{remedy}, which repeats a few samples"
        )


def _caller(packages: tuple[str, ...], *functions: str) -> Any:
    """The innermost frame of one of these functions, if it is on the stack."""
    frames = () if sys.modules.keys().isdisjoint(packages) else compat.callers(*functions)
    return next((each for each in frames if each.f_globals.get("__name__", "").partition(".")[0] in packages), None)
