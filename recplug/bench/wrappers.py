"""The embedding step of a position-weighted collection, and of one with managed collisions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from recplug.bench.contenders import OPTIMIZER, RECPLUG, alternating_plan
from recplug.bench.steps import Step, bench_steps, embedding_step
from recplug.bench.timing import Result
from recplug.bench.workload import Workload
from recplug.config import Optimizer, load_config
from recplug.embedding.lookup.optimizers import optimizer_params
from recplug.embedding.sharder import all_sharders
from recplug.planning.planner import plan

CONTENDERS = ("stock fp32", "recplug fp32", "recplug fp32 dedup", "recplug mx4", "recplug balanced")
_BAG_LENGTH = 8
_EVICTION_INTERVAL = 3  # a turn times as many steps, so each has one round of evictions


class _Pooled(nn.Module):
    """Its result holds a tensor, which DDP needs to find."""

    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        result = self.collection(features)
        return (result[0] if isinstance(result, tuple) else result).wait()


def bench_positions(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    workload = replace(workload.with_weighted_bags(_BAG_LENGTH), weighted=False)
    return bench_steps("positions", _positions_step, _chosen(names), workload, rounds, device)


def bench_managed(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return bench_steps("managed", _managed_step, _chosen(names), workload, rounds, device)


def _chosen(names: Sequence[str]) -> list[str]:
    return [name for name in names if name in CONTENDERS]


def _positions_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    positions = PositionWeightedModuleCollection(dict.fromkeys(workload.dataset.table_rows, _BAG_LENGTH))
    model = _Pooled(FeatureProcessedEmbeddingBagCollection(replace(workload, weighted=True).collection(), positions))
    sharders = _sharders(name, FeatureProcessedEmbeddingBagCollectionSharder, OPTIMIZER, device)
    sharded = DistributedModelParallel(model, device=device, plan=alternating_plan(model, workload), sharders=sharders)
    return sharded, embedding_step(sharded, workload, device)


def _managed_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    """Under SGD, since stock cannot reset any optimizer's state on CPU. Ids go to their owner by their remainder."""
    tables, meta = workload.collection(), torch.device("meta")
    remappers = {
        table: MCHManagedCollisionModule(rows, meta, LFU_EvictionPolicy(), _EVICTION_INTERVAL, input_hash_size=0)
        for table, rows in workload.dataset.table_rows.items()
    }
    collisions = ManagedCollisionCollection(remappers, tables.embedding_bag_configs())
    model = _Pooled(ManagedCollisionEmbeddingBagCollection(tables, collisions))
    sharders = _sharders(name, ManagedCollisionEmbeddingBagCollectionSharder, Optimizer(name="sgd"), device)
    sharded = DistributedModelParallel(model, device=device, plan=plan(model), sharders=sharders)
    return sharded, embedding_step(sharded, workload, device)


def _sharders(name: str, stock_type: type, optimizer: Optimizer, device: torch.device) -> list[Any]:
    fused_params = optimizer_params(optimizer, device.type)
    if name in RECPLUG:
        return all_sharders(load_config(RECPLUG[name]), fused_params)
    return [stock_type(EmbeddingBagCollectionSharder(fused_params))]
