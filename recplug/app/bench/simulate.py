"""`recplug bench --simulate-ranks`: rank 0's host time and bytes in a step, for stock and recplug under one plan."""

import gc
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection

from recplug.app.bench.contenders import OPTIMIZER
from recplug.app.bench.meters import Timing, keep_freed_memory, take_turns
from recplug.app.bench.run import hardware, versions
from recplug.app.bench.simulated_world import KINDS, Tally, all_reduce_replicas, simulated_world
from recplug.app.bench.steps import Step, dlrm_step, embedding_step
from recplug.app.bench.workload import BATCHES, Reference, Workload, workload_of
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.model import ClickModel
from recplug.config import Cluster, ShardingConfig
from recplug.embedding.optim.arguments import optimizer_params
from recplug.errors import ConfigError
from recplug.planning.planner import plan
from recplug.planning.world import ranks_for
from recplug.sharding import shard
from recplug.utils import compat
from recplug.utils.log_filters import hide_routine_warnings, quiet_torchrec

SECTIONS = ("embedding", "dlrm")
STOCK, RECPLUG = "stock fp32", "recplug"
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SimulatedResult:
    section: str
    name: str
    timing: Timing  # with the CPU's kernels, and without any wait for other ranks
    sent_bytes: dict[str, int]  # by kind, from rank 0 to other ranks in one step


@dataclass(frozen=True)
class SimulatedReport:
    hardware: str
    simulated_ranks: int
    versions: dict[str, str]
    workload: dict[str, Any]
    shardings: dict[str, int]  # how many tables have each
    results: list[SimulatedResult]
    tuned_malloc: bool
    format_version: int = 1


def simulate(
    ranks: int,
    sections: Sequence[str],
    source: Reference | Job,
    without: Sequence[str] = (),
    rounds: int = 1,
    tune_malloc: bool = False,
) -> SimulatedReport:
    if unknown := [section for section in sections if section not in SECTIONS]:
        raise ConfigError(f"a simulated world runs the sections embedding and dlrm; leave out --only {unknown[0]}")
    if unknown := [name for name in without if name != STOCK]:
        raise ConfigError(f"--without: a simulated world can leave out only {STOCK!r}, not {unknown[0]!r}")
    hide_routine_warnings()
    warnings.filterwarnings("ignore", "fbgemm::dense_embedding_codegen_lookup_function")  # stock's replicas on CPU
    if tune_malloc:
        keep_freed_memory()
    names, results = [name for name in (STOCK, RECPLUG) if name not in without], []
    with simulated_world(ranks) as tally, ExitStack() as stack:
        workload, config = _workload(source, ranks)
        stack.enter_context(compat.stock_hosts(ranks_for(config.cluster, ranks).per_host))
        (placements,) = plan(workload.collection(), config).plan.values()
        for section in sections:
            steps = {name: _step(section, name, workload, config) for name in names}
            timings = take_turns(steps, rounds, _CPU, clock=tally.host_seconds)
            results += [SimulatedResult(section, name, timings[name], _sent(steps[name], tally)) for name in names]
            del steps
            gc.collect()  # the section's tables
    shardings = dict(Counter(placement.sharding_type for placement in placements.values()))
    return SimulatedReport(hardware(_CPU), ranks, versions(), workload.describe(), shardings, results, tune_malloc)


def shard_by_stock(model: nn.Module, config: ShardingConfig) -> DistributedModelParallel:
    """Stock TorchRec under the plan that recplug makes from the config, in a simulated world."""
    sharder = EmbeddingBagCollectionSharder(optimizer_params(OPTIMIZER, "cpu"))
    with quiet_torchrec():
        sharded = DistributedModelParallel(model, device=_CPU, plan=plan(model, config), sharders=[sharder])
    for module in nn.Module.modules(sharded):
        for lookup in compat.lookups(module) if isinstance(module, ShardedEmbeddingBagCollection) else ():
            if isinstance(lookup, nn.parallel.DistributedDataParallel):
                lookup.register_comm_hook(lookup.process_group, all_reduce_replicas)
    return sharded


def _workload(source: Reference | Job, ranks: int) -> tuple[Workload, ShardingConfig]:
    if isinstance(source, Reference):  # only rank 0 needs samples
        cluster = Cluster(batch_size_per_rank=source.batch_size)
        return workload_of(source, 1), ShardingConfig(optimizer=OPTIMIZER, cluster=cluster)
    if source.train.batch_size < ranks:
        raise ConfigError(
            f"train.batch_size is {source.train.batch_size:,} over all ranks, too few for {ranks:,}; "
            "simulate fewer ranks, or raise it by --set"
        )
    return workload_of(source, ranks), source.sharding_for(ranks)


def _step(section: str, name: str, workload: Workload, config: ShardingConfig) -> Step:
    torch.manual_seed(0)
    model = ClickModel(workload.model, workload.dataset) if section == "dlrm" else workload.collection()
    sharded = (shard_by_stock if name == STOCK else shard)(model, config)
    return (dlrm_step if section == "dlrm" else embedding_step)(sharded, workload, _CPU)


def _sent(step: Step, tally: Tally) -> dict[str, int]:
    """The mean over the batches, once DDP has settled its buckets."""
    tally.sent_bytes.clear()
    for count in range(BATCHES):
        step(count)
    return {kind: tally.sent_bytes[kind] // BATCHES for kind in KINDS}
