"""The tables and batches that every contender gets, from the reference workload's settings or from a job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from recplug.app.data.config import Data
from recplug.app.data.dataset import InMemory, Samples, SparseColumn
from recplug.app.data.sources import open_source
from recplug.app.data.synthetic import ZIPF_EXPONENT, draw_zipf
from recplug.app.dlrm.batches import Batch, as_batch
from recplug.app.dlrm.config import Job, Model
from recplug.app.dlrm.tables import collection
from recplug.config import ShardingConfig
from recplug.errors import ConfigError

_DENSE_FEATURES = 13
BATCHES = 4
# The sizes of the bags in MLPerf's DLRM-DCNv2.
_MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# How these sections differ from the reference workload. A sequence's length is its `bag_size`.
OWN_SHAPES: dict[str, dict[str, Any]] = {
    "small": {"dim": 16, "batch_size": 256},
    "sequence": {"rows": 200_000, "batch_size": 64, "bag_size": 200},
    "top-k": {"rows": 1_000_000, "dim": 64, "batch_size": 16},
}
SEQUENCE_TABLE = "item"


@dataclass(frozen=True)
class Reference:
    tables: int = 26
    rows: int = 100_000
    dim: int = 128
    batch_size: int = 2048
    ids: str = "zipf"
    bag_size: int | None = None  # in the multi-hot section, in place of MLPerf's sizes; also a sequence's length
    data: Path | None = None  # a Criteo log, in place of `tables` and `ids`
    given: tuple[str, ...] = ()  # the fields that the user has set, which hold in every section

    def for_section(self, section: str) -> "Reference":
        shaped = replace(self, **{key: value for key, value in OWN_SHAPES[section].items() if key not in self.given})
        return replace(shaped, tables=1, data=None) if section in ("sequence", "top-k") else shaped


@dataclass(frozen=True)
class Workload:
    dataset: InMemory
    model: Model
    batch_size: int  # on a rank
    sharding: ShardingConfig | None = None  # a job's own, which then is a contender too
    weighted: bool = False
    bag_sizes: Sequence[int] = ()  # for the multi-hot section; a job has bags of its own

    def describe(self) -> dict[str, Any]:
        tables = self.dataset.table_rows
        shape = {"tables": len(tables), "rows": sum(tables.values()), "dim": self.model.embedding_dim}
        return {"data": self.dataset.description, **shape, "batch_size_per_rank": self.batch_size}

    @property
    def width(self) -> int:
        return self.dataset.feature_count * self.model.embedding_dim

    def collection(self) -> EmbeddingBagCollection:
        shapes = {name: (rows, self.model.embedding_dim) for name, rows in self.dataset.table_rows.items()}
        return collection(shapes, weighted=self.weighted, shared=self.dataset.shared)

    def batches(self, device: torch.device, rank: int | None = None) -> list[Batch]:
        """This rank's few batches, which the steps take in turn. Short data is read again from its start."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if rank is None else (rank, rank + 1)
        rows = np.arange(BATCHES * ranks * self.batch_size) % len(self.dataset.samples)
        shares = rows.reshape(BATCHES, ranks, self.batch_size)[:, rank]
        found = [as_batch(self.dataset.samples.take(share), 1 / self.batch_size) for share in shares]
        if self.weighted:
            generator = torch.Generator().manual_seed(rank)
            for batch in found:
                ids = batch.sparse
                weights = torch.rand(len(ids.values()), generator=generator)
                batch.sparse = KeyedJaggedTensor(ids.keys(), ids.values(), weights, ids.lengths())
        return [batch.to(device) for batch in found]

    def multi_hot(self) -> "Workload":
        """Each bag keeps its one id, and gets the others from Zipf. The tables take the sizes in turn."""
        count, generator = BATCHES * dist.get_world_size() * self.batch_size, np.random.default_rng(1)
        samples, sparse = self.dataset.samples.take(np.arange(count) % len(self.dataset.samples)), {}
        for (name, rows), size in zip(self.dataset.table_rows.items(), cycle(self.bag_sizes)):
            others = draw_zipf(generator, generator.permutation(rows), count * (size - 1)).reshape(count, size - 1)
            ids = np.column_stack([samples.sparse[name].ids, others]).ravel()
            sparse[name] = SparseColumn(ids, np.full(count, size, np.int32))
        return replace(self, dataset=replace(self.dataset, samples=replace(samples, sparse=sparse)))

    def with_weighted_bags(self, length: int) -> "Workload":
        samples = BATCHES * dist.get_world_size() * self.batch_size
        return replace(self, dataset=made_up(self.dataset.table_rows, samples, "zipf", length), weighted=True)


def workload_of(source: Reference | Job, world_size: int) -> Workload:
    if isinstance(source, Job):
        source.check_trainable()
        batch_size = -(-source.train.batch_size // world_size)
        dataset = _enough(source.data, world_size * batch_size)
        workload = Workload(dataset, source.model, batch_size, source.sharding_for(world_size))
    else:
        if source.data:
            dataset = _enough(
                Data(source="criteo", path=source.data, hash_rows=(source.rows,)), world_size * source.batch_size
            )
        else:
            tables = {f"t{index}": source.rows for index in range(source.tables)}
            dataset = made_up(tables, BATCHES * world_size * source.batch_size, source.ids)
        model = Model(embedding_dim=source.dim, dense_layers=(256,), over_layers=(256, 64))
        workload = Workload(
            dataset, model, source.batch_size, bag_sizes=(source.bag_size,) if source.bag_size else _MULTI_HOT
        )
    if workload.model.embedding_dim % 4:
        raise ConfigError(f"stock TorchRec needs a dim that is a multiple of 4, not {workload.model.embedding_dim}")
    return workload


def sequence_workload(source: Reference, world_size: int) -> Workload:
    """Next-item prediction on one table: a history, the same ids shifted by one as targets, and uniform negatives."""
    assert source.bag_size
    count, length = BATCHES * world_size * source.batch_size, source.bag_size
    drawn = made_up({SEQUENCE_TABLE: source.rows}, count, source.ids, length + 1)
    items = drawn.samples.sparse[SEQUENCE_TABLE].ids.reshape(count, length + 1)
    negatives = np.random.default_rng(1).integers(source.rows, size=(count, length))
    features = {"history": items[:, :-1], "target": items[:, 1:], "negatives": negatives}
    sparse = {name: SparseColumn(ids.ravel(), np.full(count, length, np.int32)) for name, ids in features.items()}
    description = f"sequences of {length} {drawn.description}"
    dataset = replace(drawn, samples=replace(drawn.samples, sparse=sparse), description=description)
    return Workload(dataset, Model(embedding_dim=source.dim), source.batch_size)


def _enough(config: Data, batch_size: int) -> InMemory:
    source = open_source(config)
    return source if isinstance(source, InMemory) else source.head(BATCHES * batch_size)


def made_up(table_rows: dict[str, int], samples: int, ids: str, bag_length: int = 1) -> InMemory:
    """`ids` is "zipf", or "distinct" for ids that repeat only when a table's rows run out."""
    generator, sparse = np.random.default_rng(0), {}
    for name, rows in table_rows.items():
        in_order = generator.permutation(rows)  # popular rows are not neighbours
        if ids == "zipf":
            drawn = draw_zipf(generator, in_order, samples * bag_length)
        else:
            drawn = np.resize(in_order, samples * bag_length)
        sparse[name] = SparseColumn(drawn, None if bag_length == 1 else np.full(samples, bag_length, np.int32))
    labels = generator.integers(0, 2, (samples, 1)).astype(np.float32)
    dense = generator.standard_normal((samples, _DENSE_FEATURES), np.float32)
    description = f"ids from Zipf({ZIPF_EXPONENT})" if ids == "zipf" else "ids without repeats"
    return InMemory(Samples(labels, dense, sparse), table_rows, description)


def fresh(batch: Batch) -> Batch:
    """The batch without the offsets that it has cached, as a data loader would give it."""
    ids = batch.sparse
    return replace(batch, sparse=KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights_or_none(), ids.lengths()))
