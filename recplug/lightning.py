"""Lightning's strategy for recplug. Nothing else in the package imports this module, or Lightning."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core import saving
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.types import ShardedModule

from recplug.checkpoint.folder import MANIFEST
from recplug.checkpoint.load import load_checkpoint
from recplug.checkpoint.save import save_checkpoint
from recplug.config import ConfigSource, load_config
from recplug.embedding.frameworks import USE_STRATEGY, check_even
from recplug.embedding.optim import following
from recplug.errors import ConfigError
from recplug.sharding import shard
from recplug.utils import compat


class RecplugStrategy(DDPStrategy):
    """A strategy that shards the LightningModule's collections, and puts the rest of it under DDP.

    The optimizer that holds the tables' parameters steps and clips them, by the config's `optimizer`. A checkpoint is a
    folder, without hyperparameters. From `configure_optimizers` on, `trainer.strategy.sharded` is the sharded model.

    Args:
        config: The sharding config, as for `shard`.
        batches: Batches to plan from, as for `shard`.
        kwargs: Those of `DDPStrategy`.
    """

    sharded: Any = None
    restore_checkpoint_after_setup = True  # a load needs the shards and the optimizer

    def __init__(self, config: ConfigSource = None, *, batches: Any = None, **kwargs: Any) -> None:
        if kwargs.get("ddp_comm_hook"):
            raise ConfigError("RecplugStrategy takes no ddp_comm_hook; set `dense_comm` in the sharding config")
        if kwargs.get("start_method", "popen") != "popen":
            raise ConfigError("the main process would get back only rank 0's shards; leave start_method at 'popen'")
        super().__init__(**kwargs)
        _explain_load_from_checkpoint()
        self._config, self._batches = config, batches

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def setup(self, trainer: Trainer) -> None:
        if trainer.precision in ("16-true", "bf16-true", "64-true"):
            raise ConfigError(
                f"precision={trainer.precision!r} casts the model, and sharded tables cannot be cast; "
                "use 'bf16-mixed' or '16-mixed'"
            )
        if any("WeightAveraging" in kind.__name__ for each in vars(trainer)["callbacks"] for kind in type(each).mro()):
            raise ConfigError("weight averaging copies the unsharded module, and cannot follow sharded tables")
        trainer.accelerator.setup(trainer)
        before = set(trainer.lightning_module.parameters())
        self.sharded = self._shard_once(trainer.lightning_module)
        self.model_to_device()
        if trainer.state.fn == "fit":
            # Given the DDP itself, Lightning does its usual no_sync and manual optimization.
            self.model = compat.data_parallel_module(self.sharded)
            self.setup_optimizers(trainer)
            replaced = before - set(trainer.lightning_module.parameters())
            if any(replaced.intersection(following.parameters_of(each)) for each in self.optimizers):
                raise ConfigError("sharding has replaced the optimizer's parameters; build it in configure_optimizers")
            if optimizer := following.holder_of_tables(self.optimizers):
                following.step_tables_with(optimizer, self.sharded)
        self.setup_precision_plugin()
        self.precision_plugin.clip_grad_by_norm = self._clip_by_norm

    def _shard_once(self, module: LightningModule) -> Any:
        """The module stays sharded, for later calls of this trainer or another."""
        if "_recplug_sharded" not in vars(module):
            if any(isinstance(each, ShardedModule) for each in module.modules()):
                raise ConfigError(f"a part of this LightningModule is sharded already; {USE_STRATEGY}")
            if self._layer_sync:
                self._layer_sync.apply(module)
            ddp = DefaultDataParallelWrapper(**{"static_graph": False, **self._ddp_kwargs})
            sharded = shard(module, self._config, batches=self._batches, data_parallel_wrapper=ddp)
            vars(module)["_recplug_sharded"] = sharded, load_config(self._config), _trained_dense(module)
        sharded, config, averaged = vars(module)["_recplug_sharded"]
        if self._config is not None and load_config(self._config) != config:
            raise ConfigError("an earlier trainer has sharded this module by another config; build the module anew")
        if self._trainer.state.fn == "fit" and not _trained_dense(module) <= averaged:
            raise ConfigError(
                "a layer was added or unfrozen after an earlier call had sharded this module, and DDP would not "
                "average its gradients; build the module anew, and fill it by "
                "recplug.load_checkpoint(path, module, weights_only=True)"
            )
        return sharded

    def teardown(self) -> None:
        """As Lightning's, but without the move to the CPU, which shards cannot make."""
        self.model = self.lightning_module
        for each in (self.precision_plugin, self._trainer.accelerator, self.checkpoint_io):
            each.teardown()

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if following.has_table(parameters := following.parameters_of(optimizer)):
            following.clip(parameters, self.sharded, clip_val)
        else:
            nn.utils.clip_grad_norm_(parameters, clip_val)

    def on_validation_start(self) -> None:
        trainer = self._trainer
        check_even(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches)

    def on_test_start(self) -> None:
        check_even(self._trainer.num_test_batches)

    def on_predict_start(self) -> None:
        check_even(self._trainer.num_predict_batches)

    # A checkpoint is a folder of recplug's, whose `extra` is Lightning's dict without the model and its optimizer.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {} if following.holds_tables(optimizer) else super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ConfigError("RecplugStrategy takes no storage_options; set fsspec's variables, such as FSSPEC_S3")
        _refuse_hooked_weights(checkpoint)
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []
        # Hyperparameters may be any objects, which a load would have to run code for. A resume reads none.
        extra = {
            key: each for key, each in checkpoint.items() if not key.endswith(("hyper_parameters", "hparams_type"))
        }
        save_checkpoint(filepath, self.sharded, following.holder_of_tables(optimizers), extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        optimizer, fits = following.holder_of_tables(self.optimizers), self._trainer.state.fn == "fit"
        return load_checkpoint(checkpoint_path, self.sharded, optimizer, weights_only=not fits)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        _refuse_hooked_weights(checkpoint)  # `load_checkpoint` has filled the model

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            if not following.holds_tables(optimizer):
                optimizer.load_state_dict(state)


def _trained_dense(module: nn.Module) -> set[nn.Parameter]:
    return {each for each in module.parameters() if each.requires_grad and not following.has_table([each])}


def _refuse_hooked_weights(checkpoint: Mapping[str, Any]) -> None:
    if checkpoint.get("state_dict"):
        raise ConfigError(
            "a hook has put weights into checkpoint['state_dict'], which RecplugStrategy would ignore, since it saves "
            "and loads the module's own; change the module, or keep them under another key"
        )


@functools.cache
def _explain_load_from_checkpoint() -> None:
    """That method asks no strategy, and would say only that the path is a directory. This adds a note to its error."""
    load = saving.pl_load

    def explained(path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(path, *args, **kwargs)
        except IsADirectoryError as error:
            if os.path.exists(os.path.join(path, MANIFEST)):
                error.add_note(
                    "load_from_checkpoint cannot read a sharded checkpoint. Build the module, and pass ckpt_path= to "
                    "the trainer, or call recplug.load_checkpoint(path, module, weights_only=True)"
                )
            raise

    saving.pl_load = explained
