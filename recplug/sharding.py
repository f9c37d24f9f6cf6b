"""The one line that shards a model."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import LazyAwaitable, ModuleSharder, ShardedModule, ShardingEnv

from recplug.collisions.rehome import keep_ids
from recplug.config import ConfigSource, load_config
from recplug.embedding.byte_counter import DenseCounter
from recplug.embedding.sharder import all_sharders
from recplug.errors import ConfigError
from recplug.exchange.dense_gradients import DenseGradients
from recplug.formats.reference import FLOAT_DTYPES
from recplug.planning import world
from recplug.planning.modules import one_name_each, shardable_modules, ties_kept
from recplug.planning.planner import collective_plan
from recplug.utils import compat, distributed
from recplug.utils.log_filters import quiet_torchrec

logger = logging.getLogger("recplug")


def shard(
    model: nn.Module,
    config: ConfigSource = None,
    *,
    batches: Any = None,
    fused_params: dict[str, Any] | None = None,
    sharders: Sequence[ModuleSharder] | None = None,
    process_group: dist.ProcessGroup | None = None,
    data_parallel_wrapper: DataParallelWrapper | None = None,
) -> DistributedModelParallel:
    """Shards the model's embedding collections over all ranks, in place, and replicates the rest of it.

    Use it in place of `DistributedModelParallel(model)`. Every rank of the group has to call it.

    Args:
        model: Any module with TorchRec collections inside. It may be on the meta device, or hold weights, which are
            kept.
        config: The sharding config: a file, a shipped config's name, a dict or a `ShardingConfig`.
        batches: A few of this rank's batches, from which the planner measures each table's load. A batch is a
            `KeyedJaggedTensor`, or a dataclass, tuple or dict that holds some. It takes one batch or any iterable of
            them, and reads the first 8, which an iterator then no longer has.
        fused_params: Arguments for FBGEMM's TBEs, as TorchRec's sharders take them.
        sharders: Sharders for other kinds of module. Of TorchRec's own for the modules that recplug shards, only the
            `fused_params` are taken.
        process_group: The ranks to shard over; by default all.
        data_parallel_wrapper: What wraps the dense layers; by default DDP with a static graph, as in TorchRec.
            The config's `dense_comm` needs a DDP that has no comm hook.

    Returns:
        TorchRec's `DistributedModelParallel`. If its dense layers are under DDP, it also has DDP's `no_sync()`.

    Raises:
        ConfigError: On every rank, if the config is wrong, the ranks differ, or the tables do not fit in memory.
        InputError: On every rank, if `batches` has no sample on any, or a batch is bad or lacks a feature.

    Example:
        model = recplug.shard(model, "balanced")
    """
    if process_group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ConfigError(f"rank {dist.get_rank()} is not in the process_group; call recplug.shard on its ranks only")
    device = world.device_for(model, process_group)
    world.join(device)
    group: Any = process_group or dist.group.WORLD
    loaded = distributed.all_or_none(lambda: load_config(config), group)
    distributed.agree({"dense_comm": loaded.dense_comm}, group)
    chosen = distributed.all_or_none(lambda: all_sharders(loaded, fused_params, sharders or ()), group)
    with one_name_each(model, chosen), ties_kept(model):
        placed = collective_plan(model, loaded, chosen, group, batches, must_fit=True)
        # TorchRec's sharders discard the tables of a module on the CPU, and the ids of a managed one.
        stock = {each.path: each.module for each in shardable_modules(model, chosen) if not each.ours}
        tables = {
            path: {key: weight for key, weight in module.state_dict().items() if _is_held_table(key, weight)}
            for path, module in stock.items()
        }
        collisions = {path: modules for path in stock if (modules := compat.collision_modules(stock[path]))}
        del stock  # or their tables would stay on a GPU beside the shards
        # Given a group, ShardingEnv makes a device mesh for DTensors, in which the ranks outside would have to join.
        env = ShardingEnv(group.size(), group.rank())
        env.process_group = group
        sharded = DistributedModelParallel(
            model, env, device, placed, chosen, init_data_parallel=False, data_parallel_wrapper=data_parallel_wrapper
        )
    with quiet_torchrec():
        sharded.init_data_parallel()
    if loaded.dense_comm != "fp32":
        distributed.all_or_none(lambda: _apply_dense_comm(sharded, loaded.dense_comm), group)
    if isinstance(ddp := compat.data_parallel_module(sharded), nn.parallel.DistributedDataParallel):
        sharded.no_sync = ddp.no_sync
        ddp.register_forward_pre_hook(_sync_first_backward)
        ddp.register_forward_hook(_notice_first_backward)
        DenseCounter(ddp)
    for path, weights in tables.items():
        if weights:
            sharded.module.get_submodule(path).load_state_dict(weights, strict=False)
    for path, modules in collisions.items():
        keep_ids(modules, sharded.module.get_submodule(path), group)
    return sharded


def _apply_dense_comm(model: DistributedModelParallel, format_name: str) -> None:
    """Puts the dense layers under `dense_comm` by a comm hook, or says why it cannot. It takes no collective."""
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


def _sync_first_backward(ddp: nn.parallel.DistributedDataParallel, _: Any) -> None:
    """A static graph fails under `no_sync` until it is recorded. An all-reduce too many at most rounds a gradient."""
    if compat.awaits_first_backward(ddp):
        ddp.require_backward_grad_sync = True  # `no_sync` restores it as it ends


def _notice_first_backward(ddp: nn.parallel.DistributedDataParallel, _: Any, output: Any) -> None:
    """A static graph would never average the gradients of a model that returns only a collection's lazy result."""
    if not compat.awaits_first_backward(ddp) or not torch.is_grad_enabled():
        return
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    if any(isinstance(each, LazyAwaitable) for each in parts):

        def on_gradient(_: Tensor) -> None:
            compat.end_first_backward(ddp)
            for handle in handles:
                handle.remove()

        dense = [each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
        handles = [each.register_post_accumulate_grad_hook(on_gradient) for each in dense if each.requires_grad]


def _is_held_table(key: str, weight: Tensor) -> bool:
    return weight.is_cpu and re.search(r"(^|\.)(embedding_bags|embeddings)\.[^.]+\.weight$", key) is not None
