"""The sections that time training steps on all ranks: each kind of sharded collection alone, and a DLRM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recplug.app.bench import meters
from recplug.app.bench.contenders import OPTIMIZER, RECPLUG, alternating_plan, contender
from recplug.app.bench.meters import Result, take_turns
from recplug.app.bench.workload import BATCHES, SEQUENCE_TABLE, Workload, fresh
from recplug.app.dlrm.model import ClickModel
from recplug.collisions.slots import managed_tables
from recplug.config import Optimizer, load_config
from recplug.embedding.optim.arguments import optimizer_params
from recplug.embedding.sharder import RecplugSequenceSharder, all_sharders
from recplug.embedding.stats import wire_stats
from recplug.embedding.step import ShardedCollection
from recplug.embedding.wrappers.dynamic_ids import DynamicIds
from recplug.planning.planner import plan

_WEIGHTED_CONTENDERS = ("stock fp32", "recplug default", "recplug fp32")
_WRAPPED_CONTENDERS = (*_WEIGHTED_CONTENDERS, "recplug fp32 dedup", "recplug mx4", "recplug balanced")
# Beside "recplug default", which has MCH modules there: that config with DynamicIds, and what the rows are divided by.
_DYNAMIC = {"recplug dynamic": 1, "recplug dynamic/10": 10}
_STOCK_DEDUP = "stock fp32 dedup"  # with TorchRec's `use_index_dedup`, which only sequences have
_SMALL_TURNS_IN_A_ROUND = 20  # a step of a few ms needs many turns for a steady median
_BAG_LENGTH = 8
_EVICTION_INTERVAL = 3  # a turn times as many steps, so each has one round of evictions

Step = Callable[[int], object]
Maker = Callable[[str, Workload, torch.device], tuple[nn.Module, Step]]


def bench_embedding(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return _measure("embedding", _embedding_step, names, workload, rounds, device)


def bench_multi_hot(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return _measure("multi-hot", _embedding_step, names, workload.multi_hot(), rounds, device)


def bench_small(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    names = [name for name in names if name != "stock mx4"]  # it is too slow for so many turns
    return _measure("small", _embedding_step, names, workload, _SMALL_TURNS_IN_A_ROUND * rounds, device)


def bench_sequence(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    """Stock runs in fp32, without and with its own dedup, and the faster of the two is the baseline."""
    stock = _among(names, ["stock fp32"])
    if stock and device.type == "cuda":  # FBGEMM has no CPU kernel for `jagged_unique_indices`, which that dedup calls
        stock.append(_STOCK_DEDUP)
    results = _measure("sequence", _sequence_step, stock + _among(names, [*RECPLUG]), workload, rounds, device)
    fastest = min(results[: len(stock)], key=lambda result: result.timing.median_ms, default=None)
    return [replace(result, baseline=result is fastest) for result in results]


def bench_weighted(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    lossless = _among(names, _WEIGHTED_CONTENDERS)
    return _measure("weighted", _embedding_step, lossless, workload.with_weighted_bags(_BAG_LENGTH), rounds, device)


def bench_dlrm(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    return _measure("dlrm", _dlrm_step, names, workload, rounds, device)


def bench_positions(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    workload = replace(workload.with_weighted_bags(_BAG_LENGTH), weighted=False)
    return _measure("positions", _positions_step, _among(names, _WRAPPED_CONTENDERS), workload, rounds, device)


def bench_managed(names: Sequence[str], workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    names = [*_among(names, _WRAPPED_CONTENDERS), *(_DYNAMIC if "recplug default" in names else ())]
    return _measure("managed", _managed_step, names, workload, rounds, device)


def _among(names: Sequence[str], allowed: Sequence[str]) -> list[str]:
    return [name for name in names if name in allowed]


def _measure(
    section: str, make: Maker, names: Sequence[str], workload: Workload, rounds: int, device: torch.device
) -> list[Result]:
    steps, measured = {}, {}
    for name in names:
        # A small twin loads the code and compiles the kernels, which would otherwise count as memory.
        _every_batch(make(name, _twin(workload), device)[1])()
        model, steps[name] = make(name, workload, device)
        peak = meters.peak_bytes(_every_batch(steps[name]), device)
        wire = None if name.startswith("stock") else meters.total(wire_stats(model).wire_bytes, device) // BATCHES
        link = meters.link_bytes(_every_batch(steps[name]), device)
        measured[name] = wire, link and link // BATCHES, peak
    timings = take_turns(steps, rounds, device, together=True)
    return [Result(section, name, timings[name], name.startswith("stock"), *measured[name]) for name in names]


def _every_batch(step: Step) -> Callable[[], object]:
    return lambda: [step(count) for count in range(BATCHES)]


def _twin(workload: Workload) -> Workload:
    rows, samples = 8, workload.dataset.samples.take(np.arange(min(len(workload.dataset.samples), 64)))
    sparse = {name: replace(bags, ids=bags.ids % rows) for name, bags in samples.sparse.items()}
    table_rows = dict.fromkeys(workload.dataset.table_rows, rows)
    dataset = replace(workload.dataset, samples=replace(samples, sparse=sparse), table_rows=table_rows)
    return replace(workload, dataset=dataset, batch_size=32)


def _embedding_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    model = contender(name, workload.collection(), workload, device)
    return model, embedding_step(model, workload, device)


def embedding_step(model: DistributedModelParallel, workload: Workload, device: torch.device) -> Step:
    batches = workload.batches(device)
    gradient = torch.randn(workload.batch_size, workload.width, device=device) / workload.batch_size
    manual = _has_manual_tables(model)

    def step(count: int) -> None:
        model(fresh(batches[count % BATCHES]).sparse).values().backward(gradient)
        if manual:
            model.fused_optimizer.step()

    return step


def _sequence_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    batches, dim = workload.batches(device), workload.model.embedding_dim
    features, fused_params = batches[0].sparse.keys(), optimizer_params(OPTIMIZER, device.type)
    table = EmbeddingConfig(workload.dataset.table_rows[SEQUENCE_TABLE], dim, SEQUENCE_TABLE, feature_names=features)
    collection = EmbeddingCollection([table], torch.device("meta"))
    sharder = (
        RecplugSequenceSharder(RECPLUG[name], fused_params)
        if name in RECPLUG
        else EmbeddingCollectionSharder(fused_params, use_index_dedup=name == _STOCK_DEDUP)
    )
    row_wise = plan(collection, {"tables": {SEQUENCE_TABLE: {"sharding": "row_wise"}}})
    model = DistributedModelParallel(collection, device=device, plan=row_wise, sharders=[sharder])
    gradients = [torch.randn(ids, dim, device=device) / ids for ids in batches[0].sparse.length_per_key()]
    manual = _has_manual_tables(model)

    def step(count: int) -> None:
        found = model(fresh(batches[count % BATCHES]).sparse).wait()
        torch.autograd.backward([found[feature].values() for feature in features], gradients)
        if manual:
            model.fused_optimizer.step()

    return model, step


def _has_manual_tables(model: nn.Module) -> bool:
    collections = (each for each in model.modules() if isinstance(each, ShardedCollection))
    return any(table.manual for each in collections for table in each.layout.tables)


def _dlrm_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    torch.manual_seed(0)
    model = contender(name, ClickModel(workload.model, workload.dataset), workload, device)
    return model, dlrm_step(model, workload, device)


def dlrm_step(model: DistributedModelParallel, workload: Workload, device: torch.device) -> Step:
    optimizer = torch.optim.SGD([each for _, each in in_backward_optimizer_filter(model.named_parameters())], lr=0.01)
    if _has_manual_tables(model):
        optimizer.register_step_post_hook(lambda *_: model.fused_optimizer.step())
    pipeline, stream = TrainPipelineSparseDist(model, optimizer, device), map(fresh, cycle(workload.batches(device)))
    return lambda _: pipeline.progress(stream)


class _Pooled(nn.Module):
    """Its result holds a tensor, which DDP needs to find."""

    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        result = self.collection(features)
        return (result[0] if isinstance(result, tuple) else result).wait()


def _positions_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    positions = PositionWeightedModuleCollection(dict.fromkeys(workload.dataset.samples.sparse, _BAG_LENGTH))
    model = _Pooled(FeatureProcessedEmbeddingBagCollection(replace(workload, weighted=True).collection(), positions))
    sharders = _sharders(name, FeatureProcessedEmbeddingBagCollectionSharder, OPTIMIZER, device)
    sharded = DistributedModelParallel(model, device=device, plan=alternating_plan(model, workload), sharders=sharders)
    return sharded, embedding_step(sharded, workload, device)


def _managed_step(name: str, workload: Workload, device: torch.device) -> tuple[nn.Module, Step]:
    """Under SGD, since stock cannot reset any optimizer's state on CPU. Ids go to their owner by their remainder."""
    if divisor := _DYNAMIC.get(name):
        name, least = "recplug default", 2 * dist.get_world_size()
        sizes = {table: max(rows // divisor, least) for table, rows in workload.dataset.table_rows.items()}
        workload = replace(workload, dataset=replace(workload.dataset, table_rows=sizes))
    tables, meta = workload.collection(), torch.device("meta")
    remappers = {
        table: DynamicIds(rows)
        if divisor
        else MCHManagedCollisionModule(rows, meta, LFU_EvictionPolicy(), _EVICTION_INTERVAL, input_hash_size=0)
        for table, rows in workload.dataset.table_rows.items()
    }
    collisions = ManagedCollisionCollection(remappers, tables.embedding_bag_configs())
    model = _Pooled(ManagedCollisionEmbeddingBagCollection(tables, collisions))
    sharders = _sharders(name, ManagedCollisionEmbeddingBagCollectionSharder, Optimizer(name="sgd"), device)
    sharded = DistributedModelParallel(model, device=device, plan=plan(model), sharders=sharders)
    for table in managed_tables(sharded) if divisor else ():  # full of other ids, as after long training
        for ids in (-1 - torch.arange(table.module.rows)).split(workload.batch_size):
            table.module.rows_of(ids, counts=True)
            table.module.take_admitted()
    return sharded, embedding_step(sharded, workload, device)


def _sharders(name: str, stock_type: type, optimizer: Optimizer, device: torch.device) -> list[Any]:
    fused_params = optimizer_params(optimizer, device.type)
    if name in RECPLUG:
        return all_sharders(load_config(RECPLUG[name]), fused_params)
    return [stock_type(EmbeddingBagCollectionSharder(fused_params))]
