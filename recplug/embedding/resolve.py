"""Settles how each table of a collection runs, from the module, the plan and the config."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ParameterSharding

from recplug.config import ShardingConfig
from recplug.embedding.lookup.int32 import IndexType, choose_index_types
from recplug.embedding.optim.arguments import model_params
from recplug.embedding.tables import TableSpec, describe_table
from recplug.errors import ConfigError
from recplug.utils import compat
from recplug.utils.compat import has_hooks
from recplug.utils.log_filters import quiet_torchrec

Module: TypeAlias = EmbeddingBagCollection | EmbeddingCollection


@dataclass(frozen=True)
class Resolved:
    tables: dict[str, TableSpec]  # in the module's order
    index_types: dict[str, IndexType]
    output_order: list[str] | None
    unsharded: dict[str, weakref.ref[torch.Tensor]]  # each table's old parameter, which an optimizer may still hold

    def facts(self) -> dict[str, str]:
        """The settings that all ranks must have alike, by the name under which a difference is reported."""
        facts = {"the tables": str(list(self.tables)), "output_order": str(self.output_order)}
        for name, table in self.tables.items():
            found = {
                "the shape": (table.rows, table.dim),
                "the features": table.features,
                "the pooling": ("weighted " * table.weighted)
                + ("mean" if table.mean else table.tbe_pooling.value.lower()),
                "the placement": (table.sharding, *(astuple(shard) for shard in table.shards)),
                "the formats": [
                    f"{each.name}/{each.group_size}" if each.grouped else each.name for each in table.formats
                ],
                "the index type": self.index_types[name].name,
                "the dtypes": (table.dtype, table.output_dtype),
                "the freezing": "frozen" if table.frozen else "trained",
                "the optimizer": table.settings,
                "the dedup": table.managed and bool(table.dedup),  # which changes what arrives
            }
            facts |= {f"{what} of table {name!r}": str(value) for what, value in found.items()}
        return facts

    def warnings(self) -> dict[str, str]:
        """Each thing to warn of, with the sentence that says it once for all the tables that it concerns."""
        names: dict[str, list[str]] = {}
        for table in self.tables.values():
            for warning in table.warnings:
                names.setdefault(warning, []).append(table.name)
        return {
            warning: f"Table {first!r}{f', like {len(others)} more,' if others else ''} {warning}"
            for warning, (first, *others) in names.items()
        }

    def tbe_params(self, name: str, rank: int) -> dict[str, Any]:
        """The fused parameters from which TorchRec builds the table's TBE on a rank."""
        table, index_type = self.tables[name], self.index_types[name].name
        widths = tuple({shard.width for shard in table.shards_on(rank)})  # which may differ from rank to rank
        return {
            "bounds_check_mode": BoundsCheckMode.NONE,  # the sender has checked the ids
            **({} if table.optimizer_problem else table.tbe_params),  # only a frozen table may have a problem
            **({"optimizer": EmbOptimType.EXACT_SGD} if table.frozen else {}),  # SGD has no state
            # Shards without rows get their own TBE, since FBGEMM's CPU backward takes one for a part of the next table.
            compat.TBE_GROUP_KEY: (table.settings, index_type, table.rows_on(rank) > 0, table.row_width and widths),
            # With these the TBE takes ids in the type that they have. Told int32, it would log a cast at every forward.
            "embedding_table_index_type": torch.int64,
            "embedding_table_offset_type": torch.int64,
        }


def table_configs(module: nn.Module) -> list[Any]:
    module = compat.wrapped_collection(module)
    return module.embedding_bag_configs() if isinstance(module, EmbeddingBagCollection) else module.embedding_configs()


def holder_name(module: Module) -> str:
    """The child that has a module for each table, in the unsharded collection and the sharded one alike."""
    return "embedding_bags" if isinstance(module, EmbeddingBagCollection) else "embeddings"


def refuse_tied_tables(
    model: nn.Module, tables: Iterable[tuple[str, torch.Tensor]], skip: tuple[str, ...] = ()
) -> None:
    """A TBE has memory of its own, so a table that shares its weights would become a copy, and drift apart."""

    def memory(weight: torch.Tensor) -> int:
        return weight.data_ptr() or id(weight)

    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not name.startswith(skip):
            names.setdefault(memory(parameter), []).append(name)
    for table, weight in tables:
        if len(tied := names.get(memory(weight), [])) > 1:
            raise ConfigError(
                f"table {table!r} is tied: {' and '.join(tied)} are the same weights, which a sharded table cannot "
                "share; give one table several feature_names, or use one collection in both places"
            )


def _refuse_changed_modules(module: Module) -> None:
    """The sharded collection replaces these modules, and runs nothing that was added to them."""
    if has_hooks(module) or has_hooks(module := compat.wrapped_collection(module)):
        raise ConfigError("the collection has hooks, which sharding would drop; register them on the sharded one")
    holders = module.get_submodule(holder_name(module))
    for name, holder in holders.items():
        problem = None
        if has_hooks(holder) or not isinstance(holder.weight, nn.Parameter) or compat.has_gradient_hooks(holder.weight):
            problem = "has a hook or a parametrization"
        elif holder.padding_idx is not None or holder.max_norm is not None or holder.scale_grad_by_freq:
            problem = "has padding_idx, max_norm or scale_grad_by_freq"
        if problem:
            raise ConfigError(f"table {name!r} {problem}, which a sharded table would ignore; remove it")
    refuse_tied_tables(module, [(name, holder.weight) for name, holder in holders.items()])


def _output_order(tables: Iterable[TableSpec], config: ShardingConfig) -> list[str] | None:
    """The keys of a pooled collection as the config orders them, if it does."""
    names = [name for table in tables if table.pooled for name in table.outputs]
    order = [name for name in config.output_order if name in names]
    if order and (missing := [name for name in names if name not in order]):
        raise ConfigError(f"output_order lacks {missing[0]!r}; list all the keys of a collection, or none")
    return order or None


def resolve(
    module: Module,
    plan: Mapping[str, ParameterSharding],
    config: ShardingConfig,
    fused_params: dict[str, Any] | None,
    device_type: str,
    auto_dedup: bool = True,
) -> Resolved:
    """Merges the module, the plan, the config and the sharder's fused parameters, or raises a ConfigError."""
    managed = dict(compat.collision_modules(module))
    _refuse_changed_modules(module)
    module = compat.wrapped_collection(module)
    with quiet_torchrec(), ExitStack() as stack:
        for weight in module.parameters():
            stack.enter_context(compat.in_backward_arguments(weight, model_params(weight, fused_params)))
        if isinstance(module, EmbeddingBagCollection):
            infos = ShardedEmbeddingBagCollection.create_grouped_sharding_infos(
                module, plan, "embedding_bags.", fused_params
            )
        else:
            infos = ShardedEmbeddingCollection.create_grouped_sharding_infos(module, plan, fused_params)
    info_of = {info.embedding_config.name: info for group in infos.values() for info in group}
    tables = {
        each.name: describe_table(info_of[each.name], config, device_type, managed.get(each.name), auto_dedup)
        for each in table_configs(module)
    }
    for table in tables.values():
        if not table.frozen:
            table.check_trainable()
    index_types = choose_index_types(list(tables.values()), config.indices, device_type)
    unsharded = {name: weakref.ref(holder.weight) for name, holder in module.get_submodule(holder_name(module)).items()}
    return Resolved(tables, index_types, _output_order(tables.values(), config), unsharded)
