"""The sharding config. docs/config.md describes every key."""

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from recplug.errors import ConfigError, did_you_mean
from recplug.formats.spec import FormatName, GroupSize, WireFormat
from recplug.schema import Section, read_yaml

# The blocks that mark a job config, which keeps the sharding config under `sharding:`.
_JOB_BLOCKS = ("sharding", "data", "model", "train", "metrics")


class Comm(Section):
    forward: FormatName = "fp32"
    backward: FormatName = "fp32"
    group_size: GroupSize = 32

    @property
    def lossy(self) -> bool:
        return {self.forward, self.backward} != {"fp32"}

    @property
    def forward_format(self) -> WireFormat:
        return WireFormat(self.forward, self.group_size)

    @property
    def backward_format(self) -> WireFormat:
        return WireFormat(self.backward, self.group_size)


class TableComm(Section):
    """A table's exceptions to the config's `comm`."""

    forward: FormatName | None = None
    backward: FormatName | None = None
    group_size: GroupSize | None = None

    @property
    def lossy(self) -> bool:
        return bool({self.forward, self.backward} - {None, "fp32"})

    def over(self, defaults: Comm) -> Comm:
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class Optimizer(Section):
    name: str = "sgd"
    lr: float = Field(default=0.01, ge=0)
    eps: float | None = Field(default=None, gt=0)
    beta1: float | None = Field(default=None, ge=0, lt=1)
    beta2: float | None = Field(default=None, ge=0, lt=1)


Sharding = Literal[
    "table_wise", "column_wise", "row_wise", "table_row_wise", "table_column_wise", "grid_shard", "data_parallel"
]


class Table(Section):
    sharding: Sharding | None = None
    rank: NonNegativeInt | None = None
    ranks: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    compute_kernel: Literal["fused", "fused_uvm", "fused_uvm_caching"] | None = None
    comm: TableComm = TableComm()
    dedup: bool | None = None
    pooling_factor: float | None = Field(default=None, gt=0)

    @field_validator("sharding", mode="before")
    @classmethod
    def _short_name(cls, sharding: Any) -> Any:
        return "grid_shard" if sharding == "grid" else sharding

    @property
    def placed_ranks(self) -> tuple[int, ...] | None:
        """The rank of each shard, if the entry names them."""
        return self.ranks if self.rank is None else (self.rank,)

    @model_validator(mode="after")
    def _placement_fits_sharding(self) -> Self:
        if self.rank is not None and self.sharding != "table_wise":
            raise ValueError("`rank` needs `sharding: table_wise`")
        if self.ranks is not None and self.sharding in (None, "table_wise", "row_wise", "data_parallel"):
            raise ValueError("`ranks` needs a sharding of column_wise, table_row_wise, table_column_wise or grid_shard")
        if self.sharding == "data_parallel" and self.compute_kernel:
            raise ValueError("a data_parallel table has no choice of `compute_kernel`")
        if self.sharding == "data_parallel" and self.comm.lossy:
            raise ValueError("a data_parallel table sends no embeddings and all-reduces in fp32; remove its `comm`")
        return self


class Cluster(Section):
    """What the planner should know of the hardware and the load."""

    hosts: PositiveInt | None = None
    memory_per_rank_gb: float | None = Field(default=None, gt=0)
    inter_host_gbps: float = Field(default=100, gt=0)
    intra_host_gbps: float = Field(default=4800, gt=0)
    batch_size_per_rank: PositiveInt = 512


class ShardingConfig(Section):
    """How tables are placed, trained and sent. Every key is optional, and the empty config is lossless."""

    comm: Comm = Comm()
    indices: Literal["auto", "int32", "int64"] = "auto"
    dedup: bool = False
    subwarp: Literal["auto", "always", "never"] = "auto"
    bad_ids: Literal["error", "modulo", "drop"] = "error"
    check_inputs: bool = True
    optimizer: Optimizer | None = None
    cluster: Cluster = Cluster()
    tables: dict[str, Table] = Field(default_factory=dict)

    @field_validator("tables", mode="before")
    @classmethod
    def _empty_block(cls, tables: Any) -> Any:
        return {} if tables is None else tables

    @model_validator(mode="after")
    def _bad_ids_need_checks(self) -> Self:
        if self.bad_ids != "error" and not self.check_inputs:
            raise ValueError(f"bad_ids: {self.bad_ids} has to look at the ids; remove `check_inputs: false`")
        return self

    def table(self, name: str) -> Table:
        """The first entry of `tables` that matches the name."""
        return next((table for pattern, table in self.tables.items() if _matches(name, pattern)), Table())

    def comm_of(self, name: str) -> Comm:
        return self.table(name).comm.over(self.comm)

    def dedup_of(self, name: str) -> bool:
        own = self.table(name).dedup
        return self.dedup if own is None else own

    def check_patterns(self, table_names: Iterable[str]) -> None:
        """Refuses an entry of `tables` that has no effect on a model with these tables."""
        names = list(table_names)
        unclaimed = set(names)
        for pattern in self.tables:
            matched = {name for name in names if _matches(name, pattern)}
            if not matched:
                raise ConfigError(f"tables: {pattern!r} matches no table; {did_you_mean(pattern, names)}")
            # A last "*" says "all the others", and there may be none.
            if not matched & unclaimed and pattern != "*":
                raise ConfigError(f"tables: {pattern!r} never applies, because an earlier entry wins; move it up")
            unclaimed -= matched


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


ConfigSource = ShardingConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(source: ConfigSource) -> ShardingConfig:
    """The sharding config in `source`, which may also be a whole job config."""
    if isinstance(source, ShardingConfig):
        return source
    block: Any = source
    origin = "sharding config"
    if isinstance(source, str | os.PathLike):
        block, origin = read_yaml(source), str(source)
    if isinstance(block, Mapping) and any(key in _JOB_BLOCKS for key in block):
        for key in block:
            if key not in _JOB_BLOCKS:
                fix = "move it under `sharding:`"
                if key not in ShardingConfig.model_fields:
                    fix = did_you_mean(str(key), _JOB_BLOCKS)
                raise ConfigError(f"{origin}: unknown key {key!r} in a job config; {fix}")
        block = block.get("sharding")
    return ShardingConfig.parse(block, origin)
