"""The job's model: TorchRec's DLRM or DLRM_DCN with its loss, planned, sharded and seeded."""

import copy
import gc
import glob
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM, DLRM_DCN

import recplug
from recplug.app.data.dataset import Dataset, InMemory
from recplug.app.data.log import Log, StreamedLog
from recplug.app.data.sources import Source, expanded, open_source, table_rows
from recplug.app.dlrm.batches import Batch, as_batch
from recplug.app.dlrm.config import Job, Model
from recplug.app.dlrm.interaction import interact
from recplug.app.dlrm.tables import INITIAL_BOUND, IdLimits, collection, hashed_and_managed
from recplug.app.runner.environment import rank_device
from recplug.checkpoint.load import load
from recplug.checkpoint.store import Location
from recplug.collisions.rehome import TooFewRows
from recplug.errors import ConfigError
from recplug.planning.costs import gigabytes
from recplug.planning.memory import gather_limits
from recplug.planning.report import PlanReport, report_plan
from recplug.utils.compat import ShardedTensor

torch.fx.wrap("interact")  # TorchRec's pipelines trace the model
torch.fx.wrap("_averaged")

_ROWS_PER_DRAW = 1 << 14
_BATCHES_TO_PLAN_FROM, _MOST_SAMPLES_A_BATCH = 4, 8192
_OPTIMIZER_STATES = {"sgd": 0, "adagrad": 1, "adam": 2}  # for each weight

Output = tuple[torch.Tensor, torch.Tensor, Batch]  # the losses' weighted sum, [samples, labels] logits, their batch


class ClickModel(nn.Module):
    """Returns what TorchRec's pipelines expect: the loss, and an output for the caller.

    The DLRM's own collection has the hashed tables, and `managed` the others. Either is None if it would be empty.
    """

    def __init__(
        self, config: Model, dataset: Dataset, table_device: str = "meta", limits: IdLimits | None = None
    ) -> None:
        super().__init__()
        tables = {name: (rows, config.embedding_dim) for name, rows in dataset.table_rows.items()}
        self._dcn = dcn = config.interaction == "dcn"
        cross = {"dcn_num_layers": config.cross_layers, "dcn_low_rank_dim": config.cross_rank} if dcn else {}
        hashed, managed = hashed_and_managed(tables, dataset.managed, table_device, limits, dataset.shared)
        self.dlrm = (DLRM_DCN if dcn else DLRM)(
            collection(tables, shared=dataset.shared),  # only to size the layers
            dense_in_features=dataset.no_samples.dense.shape[1],
            dense_arch_layer_sizes=[*config.dense_layers, config.embedding_dim],
            over_arch_layer_sizes=[*config.over_layers, dataset.no_samples.labels.shape[1]],
            **cross,
        )
        self.dlrm.sparse_arch.embedding_bag_collection, self.managed = hashed, managed
        self._sparse_shape, self._means = (dataset.feature_count, config.embedding_dim), dataset.means
        self._own_interaction = not dcn and not torch.cuda.is_available() and torch.get_num_threads() == 1

    def forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        dlrm = self.dlrm
        # DLRM's own forward, with the lookup first, so that the dense layers run while the embeddings travel.
        hashed = dlrm.sparse_arch.embedding_bag_collection
        lookups = [] if hashed is None else [hashed(batch.sparse)]
        if self.managed is not None:
            lookups.append(self.managed(batch.sparse)[0])
        dense = dlrm.dense_arch(batch.dense)
        pooled = torch.cat([each.values() for each in lookups], dim=1) if len(lookups) > 1 else lookups[0].values()
        if self._means:
            pooled = _averaged(pooled, lookups, batch.sparse, self._means)
        if self._own_interaction:
            features = interact(dense.float(), pooled)
        elif self._dcn:  # TorchRec's layer around it cannot reshape a batch of no samples
            features = dlrm.inter_arch.crossnet(torch.cat([dense, pooled], dim=1))
        else:
            features = dlrm.inter_arch(dense, pooled.unflatten(1, self._sparse_shape))
        logits, labels = dlrm.over_arch(features).float(), batch.labels.nan_to_num()
        loss_sum = nn.functional.binary_cross_entropy_with_logits(logits, labels, batch.label_weights, reduction="sum")
        return loss_sum * batch.loss_scale, (loss_sum.detach(), logits.detach(), batch)


def _averaged(
    pooled: torch.Tensor, lookups: Sequence[KeyedTensor], bags: KeyedJaggedTensor, means: Sequence[str]
) -> torch.Tensor:
    """Divides some features' sums by their lengths. TorchRec pools by table, which a sum and a mean may share."""
    lengths = dict(zip(bags.keys(), bags.lengths().view(len(bags.keys()), len(pooled)).clamp(min=1), strict=True))
    ones = bags.lengths().new_ones(len(pooled))
    divisors = torch.stack([lengths[key] if key in means else ones for each in lookups for key in each.keys()], dim=1)  # noqa: SIM118
    return (pooled.unflatten(1, (divisors.size(1), -1)) / divisors[:, :, None]).flatten(1)


def plan_job(job: Job, world_size: int, device_type: str, dataset: Dataset | None = None) -> PlanReport:
    """The plan that the job would train under. Without a `dataset` it opens the job's data, if that is there."""
    source = dataset or _own_source(job)
    dim = job.model.embedding_dim
    shapes = {name: (table.rows, table.dim or dim) for name, table in job.model.tables.items()}
    shapes = shapes or {
        name: (count, dim) for name, count in (source.table_rows if source else table_rows(job.data)).items()
    }
    samples = job.train.batch_size // world_size + (np.arange(world_size) < job.train.batch_size % world_size)
    collections = hashed_and_managed(
        shapes, job.managed, limits=job.id_limits, shared={} if job.model.tables else job.data.shared
    )
    tables = nn.ModuleList(each for each in collections if each is not None)
    return report_plan(tables, job.sharding_for(world_size), samples, device_type, _sample(job, source, world_size))


def _own_source(job: Job) -> Source | None:
    data = job.data
    path = data.path and expanded(data.path)
    is_there = data.source == "synthetic" or (path and (path.exists() or glob.glob(str(path), recursive=True)))
    return open_source(data) if is_there and not (job.model.tables or data.bag_sizes) else None


def _sample(job: Job, source: Dataset | Source | None, world_size: int) -> Iterator[Batch] | None:
    """The batches that a job is planned from. They depend on neither its seed nor its step, so a resume has its plan.

    They are a log's first rows, or drawn from all the samples that are in memory. `bag_sizes` declare the load.
    """

    def read() -> Iterator[Batch]:
        size = min(-(-job.train.batch_size // world_size), _MOST_SAMPLES_A_BATCH)
        assert isinstance(source, InMemory | Log | StreamedLog)
        samples = (source if isinstance(source, InMemory) else source.head(_BATCHES_TO_PLAN_FROM * size)).samples
        count = min(_BATCHES_TO_PLAN_FROM, len(samples) // size) * size or len(samples)
        rows = np.random.default_rng(0).choice(len(samples), count, replace=False)
        yield from (as_batch(samples.take(rows[start : start + size]), 1) for start in range(0, count, size))

    return None if source is None or job.data.bag_sizes else read()


def check_dense_layers_fit(job: Job, dataset: Dataset) -> None:
    """A collective. Every rank holds the dense layers, their gradients and their optimizer's state."""
    model, tables, device = job.model, dataset.feature_count, rank_device()
    dcn, dim = model.interaction == "dcn", model.embedding_dim
    features = (tables + 1) * dim if dcn else dim + tables * (tables + 1) // 2
    stacks = (
        (dataset.no_samples.dense.shape[1], *model.dense_layers, dim),
        (features, *model.over_layers, len(job.data.labels)),
    )
    weights = sum((inputs + 1) * outputs for widths in stacks for inputs, outputs in pairwise(widths))
    weights += dcn * model.cross_layers * (2 * model.cross_rank + 1) * features
    size_bytes = 4 * weights * (2 + _OPTIMIZER_STATES[job.train.optimizer.name])
    for limit, ranks in gather_limits(device).items():
        if limit.on_gpu == (device.type == "cuda") and size_bytes * len(ranks) > limit.size_bytes:
            raise ConfigError(
                f"the dense layers have {weights:,} weights, and need {gigabytes(size_bytes)} on each of {len(ranks)} "
                f"rank(s), but {limit.name} has {gigabytes(limit.size_bytes)}; make the layers under `model` smaller"
            )


def build_model(job: Job, dataset: Dataset) -> DistributedModelParallel:
    """The sharded model, whose initial weights follow from the seed alone, whatever the plan and world size."""
    torch.manual_seed(job.train.seed)
    ranks = dist.get_world_size()
    # Rank 0 alone measures, so that `plan_job` finds the same plan in one process.
    batches = None if dist.get_rank() else _sample(job, dataset, ranks)
    model = recplug.shard(
        ClickModel(job.model, dataset, limits=job.id_limits), job.sharding_for(ranks), batches=batches
    )
    state = model.state_dict()
    for number, name in enumerate(dataset.table_rows):
        if name in dataset.managed:  # an id gets its first vector along with its row
            continue
        (table,) = (value for key, value in state.items() if key.endswith(f".embedding_bags.{name}.weight"))
        if isinstance(table, ShardedTensor):
            shards = [(shard.tensor, shard.metadata.shard_offsets) for shard in table.local_shards()]
        else:
            shards = [(table, [0, 0])]
        for weights, (first_row, first_column) in shards:
            _fill(weights.detach(), first_row, first_column, job.model.embedding_dim, (job.train.seed, number))
    return model


def load_model(job: Job, dataset: Dataset, checkpoint: Location, grown: bool = False) -> DistributedModelParallel:
    """The sharded model, with a checkpoint's weights and no optimizer state. Managed tables grow to keep every id."""
    model = recplug.shard(ClickModel(job.model, dataset), job.sharding_for(dist.get_world_size()))
    try:
        load(checkpoint, model, None, weights_only=True, grow_tables=grown)
    except TooFewRows as error:
        dataset = copy.copy(dataset)
        dataset.table_rows, model = dataset.table_rows | dict(error.rows), None
    if model is None:
        gc.collect()  # the first model's tables
        return load_model(job, dataset, checkpoint, grown=True)
    return model


def _fill(shard: torch.Tensor, first_row: int, first_column: int, table_width: int, seed: tuple[int, int]) -> None:
    """Writes a shard's part of the table's random stream, which has one draw a weight, row by row."""
    stream = np.random.PCG64(seed).advance(first_row * table_width)
    for block in shard.split(_ROWS_PER_DRAW):
        values = np.random.Generator(stream).uniform(-INITIAL_BOUND, INITIAL_BOUND, (len(block), table_width))
        block.copy_(torch.from_numpy(values[:, first_column : first_column + block.shape[1]]))
