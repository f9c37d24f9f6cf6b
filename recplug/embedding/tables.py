"""A collection's tables as plain values: what the module, the plan and the config say about each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchrec import PoolingType
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import ParameterSharding

from recplug.config import ShardingConfig
from recplug.embedding.optimizers import table_params
from recplug.embedding.subwarp import Kernel, choose_kernel
from recplug.errors import ConfigError
from recplug.formats.spec import WireFormat

SHARDING_TYPES = ("table_wise", "column_wise", "data_parallel")
FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


@dataclass(frozen=True)
class Shard:
    rank: int | None  # None: every rank has a copy
    row: int
    rows: int
    column: int
    width: int


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    dim: int
    features: tuple[str, ...]  # its keys in the batch
    outputs: tuple[str, ...]  # its keys in the output, one for each feature
    mean: bool
    tbe_pooling: PoolingType
    sharding: str
    shards: tuple[Shard, ...]
    forward: WireFormat
    backward: WireFormat
    fused_params: Mapping[str, Any]
    kernel: Kernel
    frozen: bool
    tbe_key: str  # on a rank, the shards with equal keys share a TBE

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"


def describe_table(info: EmbeddingShardingInfo, config: ShardingConfig, device_type: str) -> Table:
    table, placement = info.embedding_config, info.param_sharding
    _check_placement(table.name, placement, config)
    if table.use_virtual_table or table.num_embeddings_post_pruning is not None:
        raise ConfigError(f"table {table.name!r} is virtual or pruned; only TorchRec's own sharder handles that")
    if placement.sharding_type == "data_parallel":
        shards: Sequence[Shard] = [Shard(None, 0, table.num_embeddings, 0, table.embedding_dim)]
        forward = backward = WireFormat()
    else:
        shards = [
            Shard(rank, shard.shard_offsets[0], shard.shard_sizes[0], shard.shard_offsets[1], shard.shard_sizes[1])
            for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True)
        ]
        comm = config.comm_of(table.name)
        forward, backward = comm.forward_format, comm.backward_format
    if odd := [shard.width for shard in shards if shard.width % 4]:
        raise ConfigError(f"table {table.name!r} has a shard of {odd[0]} columns; FBGEMM needs a multiple of 4")
    kernel = choose_kernel(
        config.subwarp,
        device_type=device_type,
        fused=placement.compute_kernel in FUSED_KERNELS,
        weighted=table.is_weighted,
        width=shards[0].width,
        pooling_factor=config.table(table.name).pooling_factor,
    )
    fused_params = table_params(info, config.optimizer, device_type)
    if fused_params.pop("use_experimental_tbe", False) and config.subwarp != "never" and not kernel.v2:
        kernel = Kernel(placement.compute_kernel in FUSED_KERNELS, "fused_params ask for v2")
    if kernel.v2:
        fused_params["use_experimental_tbe"] = True
    frozen = not info.param.requires_grad
    mean = table.pooling == PoolingType.MEAN
    tbe_pooling = PoolingType.SUM if mean and table.is_weighted else table.pooling  # see means.py
    tbe_key = placement.sharding_type, table.data_type, tbe_pooling, frozen, sorted(fused_params.items())
    return Table(
        name=table.name,
        rows=table.num_embeddings,
        dim=table.embedding_dim,
        features=tuple(table.feature_names),
        outputs=tuple(table.embedding_names),
        mean=mean,
        tbe_pooling=tbe_pooling,
        sharding=placement.sharding_type,
        shards=tuple(shards),
        forward=forward,
        backward=backward,
        fused_params=fused_params,
        kernel=kernel,
        frozen=frozen,
        tbe_key=repr(tbe_key),
    )


def _check_placement(name: str, placement: ParameterSharding, config: ShardingConfig) -> None:
    """TorchRec's own planning never sees the config, so its plan may contradict it."""
    wanted, sharding, kernel = config.table(name), placement.sharding_type, placement.compute_kernel
    problem = None
    if sharding not in SHARDING_TYPES:
        problem = f"is {sharding} in the plan, which recplug does not support"
    elif wanted.sharding not in (None, sharding):
        problem = f"is {sharding} in the plan, but {wanted.sharding} in the config"
    elif wanted.placed_ranks not in (None, tuple(placement.ranks or ())):
        problem = f"is on ranks {placement.ranks} in the plan, but on {list(wanted.placed_ranks or ())} in the config"
    elif sharding == "data_parallel" and wanted.comm.lossy:
        problem = "is data_parallel in the plan, so it cannot use the `comm` that the config gives it"
    elif kernel not in (("dense",) if sharding == "data_parallel" else FUSED_KERNELS):
        problem = f"has the {kernel!r} kernel in the plan, which recplug does not support for {sharding} tables"
    if problem:
        raise ConfigError(f"table {name!r} {problem}; build the plan with recplug.plan(model, config)")
