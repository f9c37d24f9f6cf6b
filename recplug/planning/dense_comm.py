"""Puts a sharded model's dense layers under `dense_comm`, or says why it cannot."""

import logging

from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from recplug.errors import ConfigError
from recplug.exchange.dense_gradients import DenseGradients
from recplug.formats.reference import FLOAT_DTYPES
from recplug.utils import compat

logger = logging.getLogger("recplug")


def apply_dense_comm(model: DistributedModelParallel, format_name: str) -> None:
    """Registers the comm hook. It takes no collective."""
    ddp, setting = compat.data_parallel_module(model), f"dense_comm: {format_name}"
    if not isinstance(ddp, nn.parallel.DistributedDataParallel):
        if _has_dense_parameters(ddp):
            raise ConfigError(
                f"{setting} is a hook of DistributedDataParallel, but data_parallel_wrapper has left the dense layers "
                f"in a {type(ddp).__name__}; remove one of the two"
            )
        logger.warning("This model has no dense parameter to train, so `%s` has nothing to send.", setting)
        return
    if option := compat.option_that_bypasses_comm_hook(ddp):
        raise ConfigError(f"{setting} needs every bucket to reach its hook, which {option} prevents; remove either")
    for name, parameter in ddp.module.named_parameters():
        if name in ddp.parameters_to_ignore or not parameter.requires_grad:
            continue
        if parameter.dtype not in FLOAT_DTYPES.values():
            raise ConfigError(f"{setting} takes fp32, fp16 and bf16 parameters, but {name} is {parameter.dtype}")
        owner = ddp.module.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse:
            raise ConfigError(f"{setting} cannot encode the sparse gradient of {name}; build it with sparse=False")
    try:
        ddp.register_comm_hook(None, DenseGradients(format_name, ddp.process_group).hook)
    except RuntimeError as error:  # only DDP's reducer knows of a built-in hook
        raise ConfigError(
            f"{setting} is a comm hook, and DistributedDataParallel has refused it ({error}); remove the hook or the "
            "allreduce_comm_precision of data_parallel_wrapper"
        ) from None


def _has_dense_parameters(module: nn.Module) -> bool:
    if isinstance(module, ShardedModule):
        return False
    own = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    return own or any(map(_has_dense_parameters, module.children()))
