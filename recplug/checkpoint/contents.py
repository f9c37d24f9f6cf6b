"""What a checkpoint holds of a model, and whether a saved one fits it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import get_unwrapped_module

from recplug.checkpoint.dense import DenseState
from recplug.checkpoint.fused import FusedTable, fused_tables
from recplug.checkpoint.local_shards import LocalShards
from recplug.checkpoint.store import Location
from recplug.errors import InputError
from recplug.utils.compat import ShardedTensor, is_fused

_TABLE_KEY = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")


def table_name(key: str) -> str | None:
    """None unless the key is that of a table's weight."""
    found = _TABLE_KEY.search(key)
    return found and found[1]


@dataclass(frozen=True)
class ModelState:
    module: nn.Module
    state_dict: dict[str, Any]
    weights: dict[str, LocalShards]  # they alias the state dict, and have its keys
    tables: dict[str, FusedTable]  # those of which this rank has a part
    dense: DenseState | None

    @classmethod
    def of(cls, model: nn.Module, optimizer: Optimizer | None, with_fused: bool = True) -> "ModelState":
        module = get_unwrapped_module(model)
        state = module.state_dict(keep_vars=True)  # which spares a padded table its contiguous copy
        weights = {key: LocalShards.of(key, tensor) for key, tensor in state.items()}
        sharded = {key for key, tensor in state.items() if isinstance(tensor, ShardedTensor)}
        tables = dict(fused_tables(module)) if with_fused else {}
        dense = None if optimizer is None else DenseState(module, optimizer, sharded)
        return cls(module, state, weights, tables, dense)

    def tensors(self) -> dict[str, LocalShards]:
        """What all ranks write."""
        return self.model_tensors() | (self.dense.tensors() if self.dense else {})

    def model_tensors(self) -> dict[str, LocalShards]:
        """The weights and the tables' state, which a load reads in place."""
        state = {name: shards for table in self.tables.values() for name, shards in table.state.items()}
        return {f"model/{key}": shards for key, shards in self.weights.items()} | state

    def describe_weights(self) -> dict[str, list[int]]:
        return {key: list(shards.shape) for key, shards in self.weights.items()}

    def describe_tables(self) -> dict[str, Any]:
        return {
            key: {
                "state": sorted(table.state),
                "columns": table.column_bounds,
                "lr": float(table.param_group["lr"]) * table.trained,
                "schedule": table.schedule,
                "steps": table.steps,
                "trained": table.trained,
            }
            for key, table in self.tables.items()
        }

    def frozen(self) -> list[str]:
        """The keys of the tables that take no gradient."""
        entries = self.module.state_dict(keep_vars=True).items()
        return [
            key
            for key, each in entries
            if table_name(key) and isinstance(each, nn.Parameter) and not each.requires_grad
        ]

    def without_untrained(self, manifest: Mapping[str, Any]) -> "ModelState":
        """Leaves out the optimizers of the tables that were frozen in the saved model, which has no state for them.

        If such a table was data-parallel, it has no entry under `tables`. Nor has any table of an unsharded model.
        """
        saved, frozen = manifest["tables"], manifest["frozen"]
        kept = {
            key: table
            for key, table in self.tables.items()
            if (key in saved and saved[key]["trained"] if saved else key not in frozen)
        }
        return replace(self, tables=kept)

    def check_fits(self, manifest: dict[str, Any], folder: Location) -> None:
        if problem := self._misfit(manifest):
            raise InputError(f"checkpoint {folder} does not fit this model: {problem}")

    def _tables_left_to_dense_optimizer(self, manifest: dict[str, Any]) -> list[str]:
        """Those that the saved dense optimizer stepped, and that have a fused one in this model."""
        if not self.dense or not manifest["dense"]:
            return []
        saved, own = (
            {name for _, groups in outline for group in groups for name in group}
            for outline in (manifest["dense"], self.dense.outline())
        )
        fused = {name for name, parameter in self.module.named_parameters() if is_fused(parameter)}
        keys = sorted((saved - own) & fused - manifest["tables"].keys())
        return [name for key in keys if (name := table_name(key))]

    def _misfit(self, manifest: dict[str, Any]) -> str | None:
        saved, own = manifest["weights"], self.describe_weights()
        for key in {**own, **saved}:
            if key not in saved or key not in own:
                return f"only the {'model' if key in own else 'checkpoint'} has {key}"
            if saved[key] != own[key]:
                return f"{key} has shape {saved[key]} in it, and {own[key]} in the model"
        if left := self._tables_left_to_dense_optimizer(manifest):
            return (
                f"its dense optimizer has the tables {left}, as TorchRec's sharder leaves it the data-parallel ones, "
                "and this one does not. Give each `{sharding: data_parallel, optimizer: {name: external}}` under "
                "`tables` in the sharding config, or load without the optimizer"
            )
        way_out = "pass weights_only=True to load the weights alone"
        for key, table in self.describe_tables().items():
            state = manifest["tables"].get(key, {}).get("state", [])
            if state != table["state"]:
                found, needed = ([name.rpartition("/")[2] for name in each] for each in (state, table["state"]))
                return f"the optimizer state of {key} is {found} in it, and {needed} in the model; {way_out}"
        if self.dense and manifest["dense"] is None:
            return "it has no dense optimizer; load it without one"
        if self.dense and not self.dense.fits(manifest["dense"]):
            kinds = [[kind for kind, _ in each] for each in (manifest["dense"], self.dense.outline())]
            return f"its dense optimizer, {kinds[0]}, has another kind or other parameters than this one, {kinds[1]}"
        return None
