"""A collection's tables as plain values: what the module, the plan and the config say about each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import DataType, PoolingType
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import ParameterSharding
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from recplug.collisions.dynamic import BaseDynamicIds
from recplug.config import Comm, Dedup, ShardingConfig
from recplug.embedding.lookup.subwarp import Kernel, choose_kernel
from recplug.embedding.optim.arguments import (
    ADAMS,
    SGD,
    Site,
    choice_warning,
    has_own_kernel,
    ignored_arguments,
    optimizer_problem,
    padding_correction,
    table_params,
)
from recplug.errors import ConfigError
from recplug.formats.reference import FLOAT_DTYPES
from recplug.formats.spec import WireFormat
from recplug.utils import devices

SEQUENCE_SHARDINGS = ("table_wise", "column_wise", "row_wise", "data_parallel")
TWO_LEVEL = ("table_row_wise", "grid_shard")  # the shardings that split rows inside a host
_ROW_SPLIT = ("row_wise", *TWO_LEVEL)
POOLED_SHARDINGS = (*SEQUENCE_SHARDINGS, "table_column_wise", *TWO_LEVEL)
ON_EVERY_RANK = ("row_wise", "data_parallel")  # the shardings that leave no choice of ranks
EVEN_ENOUGH = 1.15  # the busiest rank's lookups, over the mean
FUSED_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")
_WEIGHT_DTYPES = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
_WIDEST_ON_CUDA = 2048
# The planner sets this attribute on the placement of a table that it has measured, so the figure goes with the plan.
IDS_PER_BAG = "recplug_ids_per_bag"


def even_heights(rows: int, parts: int) -> list[int]:
    """The rows of each shard, as TorchRec splits a row-wise table."""
    height = -(-rows // parts)
    return [max(0, min(height, rows - part * height)) for part in range(parts)]


@dataclass(frozen=True)
class TableShard:
    rank: int | None  # None: every rank has a copy
    row: int
    rows: int
    column: int
    width: int

    def owner(self, requester: int) -> int:
        """The rank that looks this shard up for the requesting rank's batch."""
        return requester if self.rank is None else self.rank


@dataclass(frozen=True)
class TbeSettings:
    """What the tables of one TBE have in common. On a rank, the shards with equal settings share a TBE."""

    sharding: str
    compute_kernel: str  # TorchRec would put tables in the GPU's memory and in the host's into one TBE of two storages
    data_type: DataType
    tbe_pooling: PoolingType
    row_width: int | None  # of all its tables, if its rows are handled one by one. Otherwise their widths may differ
    own_kernel: bool  # recplug's lookup and backward run on the TBE's memory, in place of FBGEMM's
    frozen: bool  # when they were sharded
    manual: bool  # they step in the fused optimizer's `step`, and not in backward
    external: bool  # they have a `.grad`, for the user's own optimizer
    max_gradient: float | None  # the config's, which bounds each value of a row's summed gradient
    max_output_gradient: float | None  # FBGEMM's gradient_clipping, which bounds each value of a bag's gradient
    gradient_scale: float  # see `padding_correction`
    # Some of FBGEMM's arguments are objects that have no hash, or no equality across ranks, so their text is compared.
    fused_params: Mapping[str, Any] = field(compare=False, repr=False)
    fused_params_text: str

    @property
    def tbe_params(self) -> dict[str, Any]:
        """FBGEMM builds no TBE with Adam on CPU."""
        is_own = self.own_kernel and self.fused_params.get("optimizer") in ADAMS
        return {**self.fused_params, **({"optimizer": SGD} if is_own else {})}

    @property
    def replicated(self) -> bool:
        return self.sharding == "data_parallel"

    @property
    def two_level(self) -> bool:
        return self.sharding in TWO_LEVEL

    @property
    def pooled(self) -> bool:
        return self.tbe_pooling != PoolingType.NONE

    @property
    def padded(self) -> bool:
        return self.row_width is not None and self.row_width != tbe_width(self.row_width)

    @property
    def dtype(self) -> torch.dtype:
        return _WEIGHT_DTYPES[self.data_type]

    def is_rounded_here(self, device: torch.device) -> bool:
        """FBGEMM rounds stochastically only on CUDA, and there by each rank's generator, so replicas would differ."""
        is_wanted = self.dtype == torch.float16 and self.fused_params.get("stochastic_rounding", True)
        return bool(is_wanted and not self.external and (self.replicated or devices.kernels_for(device) == "numba"))


@dataclass(frozen=True)
class TableSpec(TbeSettings):
    """Everything that decides how one table runs: its TBE's settings, and these of its own. Every rank has the same."""

    name: str
    rows: int
    dim: int
    features: tuple[str, ...]  # its keys in the batch
    outputs: tuple[str, ...]  # its keys in the output, one for each feature
    weighted: bool
    mean: bool
    shards: tuple[TableShard, ...]
    forward: WireFormat
    backward: WireFormat
    eval: WireFormat  # the forward format under model.eval()
    output_dtype: torch.dtype
    optimizer_problem: str | None
    warnings: tuple[str, ...]  # each continues "Table 'name' "
    dedup: Dedup
    shares_ids: bool  # it is a sequence table, and dedup takes the ids of all its features together
    managed: bool  # its ids are raw, and their owner gives them rows
    kernel: Kernel

    @cached_property
    def settings(self) -> TbeSettings:
        return TbeSettings(**{each.name: getattr(self, each.name) for each in fields(TbeSettings)})

    def check_trainable(self) -> None:
        if self.optimizer_problem:
            raise ConfigError(f"table {self.name!r}: {self.optimizer_problem}")

    def shards_on(self, rank: int) -> list[TableShard]:
        return [shard for shard in self.shards if shard.owner(rank) == rank]

    def rows_on(self, rank: int) -> int:
        return sum(shard.rows for shard in self.shards_on(rank))

    @property
    def placement(self) -> dict[str, Any]:
        """The keys of a config's entry that place the table as it is now."""
        entry: dict[str, Any] = {"sharding": self.sharding}
        ranks, heights = [shard.rank for shard in self.shards], [shard.rows for shard in self.shards]
        if self.sharding == "table_wise":
            entry["rank"] = ranks[0]
        elif self.sharding not in ON_EVERY_RANK:
            entry["ranks"] = ranks
        elif not self.managed and all(heights) and heights != even_heights(self.rows, len(heights)):
            entry["shard_rows"] = heights
        return entry

    @property
    def formats(self) -> tuple[WireFormat, WireFormat, WireFormat]:
        """In the order of the exchange's passes."""
        return self.forward, self.backward, self.eval

    @property
    def row_split(self) -> bool:
        return self.sharding in _ROW_SPLIT

    @property
    def sparse_replies(self) -> bool:
        """Whether a shard gets, and answers, only the bags that have an id in it."""
        return self.two_level or (self.pooled and self.row_split and len(self.shards) > 1)

    @property
    def width(self) -> int:
        """Of its first shard. If it is padded, all have this width."""
        return self.shards[0].width

    @property
    def padded_width(self) -> int:
        return tbe_width(self.width)

    @property
    def ranks_per_host(self) -> int | None:
        """As a two-level table's placement shows it."""
        return len({shard.rank for shard in self.shards if shard.column == 0}) if self.two_level else None


def tbe_width(width: int) -> int:
    """FBGEMM takes only multiples of 4."""
    return -(-width // 4) * 4


def describe_table(
    info: EmbeddingShardingInfo, config: ShardingConfig, device_type: str, collisions: Any, auto_dedup: bool
) -> TableSpec:
    """`collisions` is the table's collision module, if it has one. Without `auto_dedup`, `dedup: auto` means false."""
    managed = collisions is not None
    table, placement = info.embedding_config, info.param_sharding
    pooled = table.pooling != PoolingType.NONE
    _check_placement(table.name, placement, config, pooled)
    if managed and placement.sharding_type != "row_wise":
        raise ConfigError(f"table {table.name!r} has managed collisions, so it has to be row_wise in the plan")
    if table.use_virtual_table or table.num_embeddings_post_pruning is not None:
        raise ConfigError(f"table {table.name!r} is virtual or pruned; only TorchRec's own sharder handles that")
    replicated = placement.sharding_type == "data_parallel"
    if replicated:
        shards: Sequence[TableShard] = [TableShard(None, 0, table.num_embeddings, 0, table.embedding_dim)]
        comm = Comm()
    else:
        shards = [
            TableShard(rank, shard.shard_offsets[0], shard.shard_sizes[0], shard.shard_offsets[1], shard.shard_sizes[1])
            for rank, shard in zip(placement.ranks, placement.sharding_spec.shards, strict=True)
        ]
        comm = config.comm_of(table.name)
    width = shards[0].width
    _check_shards(table.name, placement.sharding_type, shards, pooled)
    if device_type == "cuda" and (widest := max(shard.width for shard in shards)) > _WIDEST_ON_CUDA:
        raise ConfigError(
            f"table {table.name!r} has a shard of {widest} columns, and FBGEMM's CUDA kernels take {_WIDEST_ON_CUDA}; "
            "make it column_wise, with enough `ranks`"
        )
    mean = table.pooling == PoolingType.MEAN
    # The TBE sums where the mean is taken elsewhere: see input/input_dist.py.
    summed = mean and (table.is_weighted or placement.sharding_type in _ROW_SPLIT)
    tbe_pooling = PoolingType.SUM if summed else table.pooling
    may_use_v2 = pooled and placement.compute_kernel in FUSED_KERNELS
    kernel = choose_kernel(
        config.subwarp,
        device_type=device_type,
        fused=may_use_v2,
        weighted=table.is_weighted,
        width=tbe_width(width),
        pooling_factor=config.table(table.name).pooling_factor or getattr(placement, IDS_PER_BAG, None),
    )
    frozen, data_type, given = not info.param.requires_grad, _data_type(info), info.fused_params or {}
    fused_params = table_params(table.name, info.param, given, config, device_type)
    own_kernel = config.backward_kernel == "auto" and device_type == "cpu" and has_own_kernel(fused_params)
    site = Site(device_type, _WEIGHT_DTYPES[data_type], width, placement.compute_kernel, own_kernel, replicated, pooled)
    manual, max_gradient = config.is_manual(table.name), config.max_gradient_of(table.name)
    external = config.table(table.name).optimizer.name == "external"
    ignored = ignored_arguments(fused_params, site)
    warnings = [f"ignores {key} among its optimizer's or TBE's arguments: {why}." for key, why in ignored.items()]
    if not frozen and (warning := choice_warning(info.param, given, None if external else fused_params)):
        warnings.append(warning)
    problem = optimizer_problem(fused_params, site)
    if (manual or max_gradient) and fused_params.get("prefetch_pipeline") and "prefetch_pipeline" not in ignored:
        problem = "with prefetch_pipeline it can only step at once; turn that off, or remove `step` and `max_gradient`"
    if fused_params.pop("use_experimental_tbe", False) and config.subwarp != "never" and may_use_v2 and not kernel.v2:
        kernel = Kernel(True, "fused_params ask for v2")
    if kernel.v2:
        fused_params["use_experimental_tbe"] = True
    # The exchange casts the output and the optimizer clips its gradient, so that the TBE itself always works in fp32.
    output_dtype = fused_params.pop("output_dtype", SparseType.FP32).as_dtype()
    if output_dtype not in FLOAT_DTYPES.values():
        raise ConfigError(f"table {table.name!r} has an output_dtype of {output_dtype}; use FP32, FP16 or BF16")
    max_output_gradient = fused_params.pop("max_gradient", 1.0) if fused_params.pop("gradient_clipping", 0) else None
    gradient_scale, fused_params = padding_correction(fused_params, width, width if own_kernel else tbe_width(width))
    dedup = config.dedup_of(table.name)
    if dedup == "auto" and not (auto_dedup and max_output_gradient is None):  # which would bound the copies' sum
        dedup = False
    # A collision module is told each feature's number of ids, and one that is not TorchRec's may tell them apart.
    is_stock = type(collisions) in (MCHManagedCollisionModule, HashZchManagedCollisionModule)
    features_are_alike = not managed or is_stock or isinstance(collisions, BaseDynamicIds)
    # Tables share a TBE whatever their widths, unless its rows are handled one by one.
    by_row = bool(width % 4 or not pooled or table.is_weighted or replicated or manual or max_gradient or own_kernel)
    by_row |= data_type == DataType.FP16 and device_type == "cpu"  # see RoundingUpdater
    return TableSpec(
        name=table.name,
        rows=table.num_embeddings,
        dim=table.embedding_dim,
        features=tuple(table.feature_names),
        outputs=tuple(table.embedding_names),
        weighted=table.is_weighted,
        mean=mean,
        tbe_pooling=tbe_pooling,
        sharding=placement.sharding_type,
        compute_kernel=placement.compute_kernel,
        shards=tuple(shards),
        forward=comm.forward_format,
        backward=comm.backward_format,
        eval=comm.eval_format,
        data_type=data_type,
        output_dtype=output_dtype,
        max_output_gradient=max_output_gradient,
        max_gradient=max_gradient,
        manual=manual,
        external=external,
        optimizer_problem=problem,
        warnings=tuple(warnings),
        row_width=width if by_row else None,
        fused_params=fused_params,
        fused_params_text=re.sub(" at 0x[0-9a-f]+", "", repr(sorted(fused_params.items()))),
        dedup=dedup,
        shares_ids=bool(dedup) and not pooled and len(table.feature_names) > 1 and features_are_alike,
        managed=managed,
        kernel=kernel,
        own_kernel=own_kernel,
        frozen=frozen,
        gradient_scale=gradient_scale,
    )


def _data_type(info: EmbeddingShardingInfo) -> DataType:
    """The table's `data_type`, unless the user has cast its weights since."""
    table, dtype = info.embedding_config, info.param.dtype
    found = next((data_type for data_type, each in _WEIGHT_DTYPES.items() if each == dtype), None)
    if table.data_type not in _WEIGHT_DTYPES or found is None:
        kind = table.data_type.value if found else dtype
        raise ConfigError(f"table {table.name!r} has weights of type {kind}, and FBGEMM trains FP32 and FP16 tables")
    return found


def _check_placement(name: str, placement: ParameterSharding, config: ShardingConfig, pooled: bool) -> None:
    """TorchRec's own planning never sees the config, so its plan may contradict it."""
    wanted, sharding, kernel = config.table(name), placement.sharding_type, placement.compute_kernel
    problem = None
    if sharding not in (POOLED_SHARDINGS if pooled else SEQUENCE_SHARDINGS):
        problem = f"is {sharding} in the plan, which its kind of collection does not support"
    elif wanted.sharding not in (None, sharding):
        problem = f"is {sharding} in the plan, but {wanted.sharding} in the config"
    elif wanted.placed_ranks not in (None, tuple(placement.ranks or ())):
        problem = f"is on ranks {placement.ranks} in the plan, but on {list(wanted.placed_ranks or ())} in the config"
    elif wanted.shard_rows and wanted.shard_rows != tuple(s.shard_sizes[0] for s in placement.sharding_spec.shards):
        problem = "has other rows in the plan's shards than in the config's `shard_rows`"
    elif sharding == "data_parallel" and wanted.comm.lossy:
        problem = "is data_parallel in the plan, so it cannot use the `comm` that the config gives it"
    elif wanted.compute_kernel not in (None, kernel):
        problem = f"has the {kernel!r} kernel in the plan, but {wanted.compute_kernel!r} in the config"
    elif kernel not in (("dense",) if sharding == "data_parallel" else FUSED_KERNELS):
        problem = f"has the {kernel!r} kernel in the plan, which recplug does not support for {sharding} tables"
    if problem:
        raise ConfigError(f"table {name!r} {problem}; build the plan with recplug.plan(model, config)")


def _check_shards(name: str, sharding: str, shards: Sequence[TableShard], pooled: bool) -> None:
    widths, ranks = {shard.width for shard in shards}, [shard.rank for shard in shards]
    problem = None
    if 0 in widths:
        problem = "has a shard with no columns"
    elif len(widths) > 1 and (not pooled or len(set(ranks)) < len(ranks) or any(width % 4 for width in widths)):
        problem = "has shards of different widths; that needs a pooled table, multiples of 4, and a rank for each"
    elif sharding == "row_wise" and ranks != list(range(len(ranks))):
        problem = "is row_wise, so it needs a shard on each rank, in order"
    elif sharding == "grid_shard" and sum(shard.rows for shard in shards if shard.column == 0) == 1:
        problem = "has one row, which a grid cannot split"
    if problem:
        raise ConfigError(f"table {name!r} {problem}")
