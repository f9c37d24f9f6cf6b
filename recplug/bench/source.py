"""From the reference workload's settings, or a job, to a workload."""

from dataclasses import dataclass
from pathlib import Path

from recplug.bench.workload import BATCHES, MULTI_HOT, Workload, made_up
from recplug.data.config import Data
from recplug.data.dataset import InMemory
from recplug.data.sources import open_source
from recplug.dlrm.config import Job, Model
from recplug.errors import ConfigError


@dataclass(frozen=True)
class Reference:
    tables: int = 26
    rows: int = 100_000
    dim: int = 128
    batch_size: int = 2048
    ids: str = "zipf"
    bag_size: int | None = None  # in the multi-hot section, in place of MLPerf's sizes
    data: Path | None = None  # a Criteo log, in place of `tables` and `ids`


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
            dataset, model, source.batch_size, bag_sizes=(source.bag_size,) if source.bag_size else MULTI_HOT
        )
    if workload.model.embedding_dim % 4:
        raise ConfigError(f"stock TorchRec needs a dim that is a multiple of 4, not {workload.model.embedding_dim}")
    return workload


def _enough(config: Data, batch_size: int) -> InMemory:
    source = open_source(config)
    return source if isinstance(source, InMemory) else source.head(BATCHES * batch_size)
