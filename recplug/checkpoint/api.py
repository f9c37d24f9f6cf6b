"""save_checkpoint and load_checkpoint."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recplug.checkpoint.load import load
from recplug.checkpoint.save import save
from recplug.checkpoint.store import locate


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    asynchronous: bool = False,
) -> Future[None] | None:
    """Saves the weights, the tables' optimizer state, the dense optimizer and `extra`, atomically.

    Every rank of a sharded model has to call it. A checkpoint that is in the folder stays whole until the new one is.

    Args:
        folder: A folder that all ranks share: a path, or an fsspec URL as a string, such as `"s3://bucket/ckpt"`.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer that you step: the dense layers', or any nesting of TorchRec's wrappers.
        extra: Tensors, numbers, strings, lists and dicts to keep beside the model. Rank 0's are saved, but the
            state of a `TWAMetric` is added up over the ranks.
        asynchronous: Copies the state to host memory, and writes it while training goes on. The next save or load
            waits for it, and so does the process at exit.

    Returns:
        With `asynchronous`, a future that is done once the checkpoint is complete, or has an `OSError` on every rank.

    Raises:
        OSError: On every rank, if any cannot write, if another save is writing to the folder, or if an asynchronous
            save has failed and nobody has read that.
        ConfigError: If the model, the optimizer or `extra` holds something that a checkpoint cannot.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": step})
        saved = recplug.save_checkpoint("ckpt", model, optimizer, asynchronous=True)
        saved.result()
    """
    return save(locate(folder), model, optimizer, extra, asynchronous)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    weights_only: bool = False,
    keep_learning_rates: bool = False,
    grow_tables: bool = False,
    output_order: Sequence[str] = (),
) -> dict[str, Any]:
    """Loads a checkpoint into a model, whatever its plan and world size. Every rank of a sharded model has to call it.

    The model's pooled results take the saved order of keys. A load runs no code from the folder.

    Args:
        folder: The path or URL that `save_checkpoint` wrote, or plain `torch.distributed.checkpoint.save`.
        model: A model sharded by recplug or by TorchRec, or an unsharded one.
        optimizer: The optimizer that you step: the dense layers', or any nesting of TorchRec's wrappers.
        weights_only: Leaves out all optimizer state.
        keep_learning_rates: Loads the optimizers' state, but not their rates.
        grow_tables: Lets a table have more rows than were saved. Those keep their weights, and get no optimizer state.
        output_order: The order of the pooled keys in the saved model, where the checkpoint does not record it.

    Returns:
        The checkpoint's `extra`. For a plain folder, all that is neither the model's nor an optimizer's.

    Raises:
        InputError: If the checkpoint is damaged or does not fit. Nothing has changed then, unless it was a module's
            own load hook that refused.

    Example:
        recplug.save_checkpoint("ckpt", model, optimizer, extra={"step": 7})
        assert recplug.load_checkpoint("ckpt", model, optimizer) == {"step": 7}
    """
    return load(locate(folder), model, optimizer, weights_only, keep_learning_rates, grow_tables, output_order)
