"""Accelerate's Accelerator for recplug. Nothing else in the package imports this module, or Accelerate."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DDPCommunicationHookType, recursively_apply
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset
from torch.utils.weak import WeakIdKeyDictionary
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from recplug.checkpoint.contents import full_state_dict
from recplug.checkpoint.load import load_checkpoint
from recplug.checkpoint.save import save_checkpoint
from recplug.config import ConfigSource
from recplug.embedding.frameworks import check_accumulating, check_even
from recplug.embedding.optim import following
from recplug.embedding.sharded_tables import ShardedTables
from recplug.errors import ConfigError
from recplug.sharding import shard
from recplug.utils import compat

_FOLDER = "recplug"  # inside the folder of `save_state`


class RecplugAccelerator(Accelerator):
    """An Accelerator whose `prepare` shards a model's collections by `config`, unless `recplug.shard` has done so.

    The prepared optimizer that holds the tables' parameters steps them, by the config's `optimizer`. Every rank has to
    call the methods that clip, save and load. `get_state_dict` gives rank 0 whole tables, and `save_model` writes them.

    Args:
        config: The sharding config, as for `shard`.
        kwargs: Those of `Accelerator`.
    """

    def __init__(self, config: ConfigSource = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._config = config
        self._sharded: Any = None
        self._replaced = WeakIdKeyDictionary()  # the sharded model's parameters, by those that sharding has replaced

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if compat.uncompiled(model) is self._sharded or not _has_tables(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if self._sharded is not None:
            raise ConfigError("a RecplugAccelerator serves one model with tables; put both in one module")
        if self.distributed_type not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise ConfigError(f"recplug cannot run under Accelerate's {self.distributed_type}; launch it as for DDP")
        if not isinstance(compat.uncompiled(model), DistributedModelParallel):
            model = self._shard(model)
        if dist.get_world_size() != self.num_processes:
            raise ConfigError(
                f"there are {dist.get_world_size()} ranks, but Accelerate counts {self.num_processes}, and would give "
                "each the same batches; without a GPU, pass cpu=True"
            )
        self._sharded = compat.uncompiled(model)
        for optimizer in self._optimizers:
            self._adopt(optimizer.optimizer)
        # Under `evaluation_mode` Accelerate adds autocast, and no second DDP.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def _shard(self, model: nn.Module) -> DistributedModelParallel:
        if any(isinstance(each, ShardedModule) for each in model.modules()):
            raise ConfigError("only a part of this model is sharded; prepare it unsharded, or shard the whole of it")
        before, options = dict(model.named_parameters()), self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            raise ConfigError("RecplugAccelerator takes no comm_hook; set `dense_comm` in the sharding config")
        ddp = DefaultDataParallelWrapper(**{"static_graph": False, **options})
        sharded = shard(model, self._config, data_parallel_wrapper=ddp)
        for name, parameter in sharded.named_parameters():
            if before.get(name, parameter) is not parameter:
                self._replaced[before[name]] = parameter
        return sharded

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        if self._sharded is not None and optimizer not in self._optimizers:
            self._adopt(optimizer)
            following.holder_of_tables([*self._optimizers, optimizer])  # refuses a second now, and not at a save
        return super().prepare_optimizer(optimizer, False if following.holds_tables(optimizer) else device_placement)

    def _adopt(self, optimizer: Optimizer) -> None:
        """The usual script builds its optimizer before `prepare`, from the unsharded model."""
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter in self._replaced:
                    group["params"][index] = self._replaced[parameter]
                    optimizer.state.pop(parameter, None)
        following.step_tables_with(optimizer, self._sharded)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        if not self.even_batches and self.num_processes > 1 and not isinstance(loader.dataset, IterableDataset):
            check_even(len(loader), "leave even_batches on")
        return loader

    def no_sync(self, model: nn.Module) -> Any:
        for each in model.modules():
            if isinstance(each, ShardedTables):
                check_accumulating(each.fused_optimizer)
        return super().no_sync(model)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not following.has_table(parameters):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        if self._sharded is None or norm_type != 2:
            raise ConfigError("sharded tables are clipped by the 2-norm, once their model has gone through prepare")
        self.unscale_gradients()
        return following.clip(parameters, self._sharded, max_norm)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        model = super().unwrap_model(model, *args, **kwargs)
        return model.module if isinstance(model, DistributedModelParallel) else model

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        return full_state_dict(model) if _has_tables(model) else super().get_state_dict(model, unwrap)

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        if self.num_processes > 1:
            recursively_apply(_refuse_shards, obj, test_type=lambda each: isinstance(each, compat.ShardedTensor))
        super().save(obj, *args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._tables_left_to(save_checkpoint, self.register_save_state_pre_hook):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._tables_left_to(load_checkpoint, self.register_load_state_pre_hook):
            super().load_state(*args, **kwargs)

    @contextmanager
    def _tables_left_to(self, function: Any, register_hook: Any) -> Iterator[None]:
        """Hides the sharded model and its optimizer from Accelerate, which names the folder and handles the rest."""
        if self._sharded is None:
            raise ConfigError("no model with tables has been prepared, so the state would lack it; pass it to prepare")
        models: list[Any] = self._models
        optimizers: list[Any] = self._optimizers
        optimizer = following.holder_of_tables([each.optimizer for each in optimizers])
        self._models: list[Any] = [each for each in models if not _has_tables(each)]
        self._optimizers: list[Any] = [each for each in optimizers if not following.holds_tables(each)]
        try:
            with register_hook(lambda *given: function(os.path.join(given[-1], _FOLDER), self._sharded, optimizer)):
                yield
        finally:
            self._models, self._optimizers = models, optimizers

    def free_memory(self, *objects: Any) -> Any:
        self._sharded, self._replaced = None, WeakIdKeyDictionary()
        return super().free_memory(*objects)


def _has_tables(model: nn.Module) -> bool:
    return any(
        isinstance(each, EmbeddingBagCollection | EmbeddingCollection | ShardedModule) for each in model.modules()
    )


def _refuse_shards(_: Any) -> None:
    raise ConfigError("the file would have only rank 0's shards; on every rank, save accelerator.get_state_dict(model)")
