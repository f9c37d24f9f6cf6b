"""The sharding config. docs/config.md describes every key."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    WrapValidator,
    field_validator,
    model_serializer,
    model_validator,
)

from recplug.errors import ConfigError, did_you_mean, quote
from recplug.formats.spec import FormatName, GroupSize, WireFormat
from recplug.schema import Section, read_yaml
from recplug.schema.syntax import locate

# The blocks that mark a job config, which keeps the sharding config under `sharding:`.
_JOB_BLOCKS = ("sharding", "data", "model", "train", "metrics")


class Comm(Section):
    forward: FormatName = "fp32"
    backward: FormatName = "fp32"
    group_size: GroupSize = 32
    eval: FormatName | None = None

    @property
    def lossy(self) -> bool:
        return bool({self.forward, self.backward, self.eval} - {None, "fp32"})

    @property
    def forward_format(self) -> WireFormat:
        return WireFormat(self.forward, self.group_size)

    @property
    def backward_format(self) -> WireFormat:
        return WireFormat(self.backward, self.group_size)

    @property
    def eval_format(self) -> WireFormat:
        return WireFormat(self.eval or self.forward, self.group_size)


class TableComm(Section):
    """A table's exceptions to the config's `comm`."""

    forward: FormatName | None = None
    backward: FormatName | None = None
    group_size: GroupSize | None = None
    eval: FormatName | None = None

    @property
    def lossy(self) -> bool:
        return bool({self.forward, self.backward, self.eval} - {None, "fp32"})

    def over(self, defaults: Comm) -> Comm:
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


OptimizerName = Literal[
    "sgd", "adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb", "lars_sgd"
]
Step = Literal["backward", "manual"]
PLACEMENT_KEYS = {"sharding", "rank", "ranks", "shard_rows"}  # of a table's entry
STEPPING_KEYS = {"step", "max_gradient"}  # they say how to step, and not with which optimizer


class Optimizer(Section):
    name: OptimizerName = "sgd"
    lr: float = Field(default=0.01, ge=0)
    eps: float | None = Field(default=None, gt=0)
    beta1: float | None = Field(default=None, ge=0, lt=1)
    beta2: float | None = Field(default=None, ge=0, lt=1)
    weight_decay: float | None = Field(default=None, ge=0)
    max_gradient: float | None = Field(default=None, gt=0)
    step: Step = "backward"

    @property
    def chooses(self) -> bool:
        """False if the block only says how to step, and so keeps the optimizer that the tables have without it."""
        return not self.model_fields_set or not self.model_fields_set <= STEPPING_KEYS

    @model_serializer(mode="wrap")
    def _keeps_its_meaning(self, serialize: Any) -> Any:
        """A default that was written out would read as a choice."""
        unsaid = ({"step"} if self.chooses else set(type(self).model_fields)) - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in unsaid}


class OwnOptimizer(Section):
    """A table's exceptions to the optimizer that it would have."""

    name: Literal[OptimizerName, "external"] | None = None
    lr: float | None = Field(default=None, ge=0)
    eps: float | None = Field(default=None, gt=0)
    beta1: float | None = Field(default=None, ge=0, lt=1)
    beta2: float | None = Field(default=None, ge=0, lt=1)
    weight_decay: float | None = Field(default=None, ge=0)
    max_gradient: float | None = Field(default=None, gt=0)
    step: Step | None = None

    @model_validator(mode="after")
    def _external_has_no_settings(self) -> Self:
        if self.name == "external" and (keys := list(self.model_dump(exclude={"name"}, exclude_none=True))):
            raise ValueError(f"an external table is stepped by your own optimizer; remove `{keys[0]}`")
        return self


Sharding = Literal[
    "table_wise", "column_wise", "row_wise", "table_row_wise", "table_column_wise", "grid_shard", "data_parallel"
]


def _names_the_choices(value: Any, validate: Any) -> Any:
    """pydantic would report a problem for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"should be auto, true or false, not {quote(value)}") from None


Dedup = Annotated[bool | Literal["auto"], WrapValidator(_names_the_choices)]


class Table(Section):
    sharding: Literal[Sharding, "grid"] | None = None
    rank: NonNegativeInt | None = None
    ranks: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    shard_rows: tuple[PositiveInt, ...] | None = Field(default=None, min_length=1)
    compute_kernel: Literal["fused", "fused_uvm", "fused_uvm_caching"] | None = None
    comm: TableComm = TableComm()
    dedup: Dedup | None = None
    optimizer: OwnOptimizer = OwnOptimizer()
    pooling_factor: float | None = Field(default=None, gt=0, le=1e9)

    @field_validator("sharding")
    @classmethod
    def _short_name(cls, sharding: str | None) -> str | None:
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
        if self.shard_rows is not None and self.sharding != "row_wise":
            raise ValueError("`shard_rows` needs `sharding: row_wise`")
        if self.sharding == "data_parallel" and self.compute_kernel:
            raise ValueError("a data_parallel table has no choice of `compute_kernel`")
        if self.sharding == "data_parallel" and self.comm.lossy:
            raise ValueError("a data_parallel table sends no embeddings and all-reduces in fp32; remove its `comm`")
        if self.optimizer.name == "external" and self.sharding != "data_parallel":
            raise ValueError("an external optimizer needs the whole table, so it needs `sharding: data_parallel`")
        return self


_NO_ENTRY = Table()


class Cluster(Section):
    """What the planner should know of the hardware and the load."""

    hosts: PositiveInt | None = None
    memory_per_rank_gb: float | None = Field(default=None, gt=0, le=1e18)
    inter_host_gbps: float = Field(default=100, gt=0)
    intra_host_gbps: float = Field(default=4800, gt=0)
    batch_size_per_rank: PositiveInt = 512


class ShardingConfig(Section):
    """How tables are placed, trained and sent. Every key is optional, and the empty config is lossless.

    Its arguments are the keys in docs/config.md. Wherever recplug takes a config, it also takes those keys as a dict or
    a file. `ShardingConfig.load` reads any of those, or a shipped config by its name.

    Raises:
        pydantic.ValidationError: If a key or value is wrong. A dict or a file gets a `ConfigError` instead.

    Example:
        config = recplug.ShardingConfig(comm={"forward": "mx8", "backward": "mx4"})
    """

    comm: Comm = Comm()
    dense_comm: Literal["fp32", "bf16", "mx8"] = "fp32"
    transport: Literal["auto", "process_group"] = "auto"
    indices: Literal["auto", "int32", "int64"] = "auto"
    dedup: Dedup = "auto"
    subwarp: Literal["auto", "always", "never"] = "auto"
    backward_kernel: Literal["auto", "fbgemm"] = "auto"
    bad_ids: Literal["error", "modulo", "drop"] = "error"
    check_inputs: bool = True
    optimizer: Optimizer | None = None
    cluster: Cluster = Cluster()
    tables: dict[str, Table] = Field(default_factory=dict)
    output_order: tuple[str, ...] = ()

    @staticmethod
    def load(source: "ConfigSource") -> "ShardingConfig":
        """The config that `recplug.shard` would take from `source`, for a program that adds to it."""
        return load_config(source)

    @model_validator(mode="after")
    def _keys_are_ordered_once(self) -> Self:
        if repeated := [key for key, count in Counter(self.output_order).items() if count > 1]:
            raise ValueError(f"output_order has {quote(repeated[0])} more than once")
        return self

    @model_validator(mode="after")
    def _bad_ids_need_checks(self) -> Self:
        if self.bad_ids != "error" and not self.check_inputs:
            raise ValueError(f"bad_ids: {self.bad_ids} has to look at the ids; remove `check_inputs: false`")
        return self

    def table(self, name: str) -> Table:
        """The first entry of `tables` that matches the name."""
        pattern = Patterns.of(self.tables).first_match(name)
        return _NO_ENTRY if pattern is None else self.tables[pattern]

    def comm_of(self, name: str) -> Comm:
        return self.table(name).comm.over(self.comm)

    def dedup_of(self, name: str) -> Dedup:
        own = self.table(name).dedup
        return self.dedup if own is None else own

    def is_manual(self, name: str) -> bool:
        """Whether the table waits for the fused optimizer's `step`."""
        own = self.table(name).optimizer
        return own.name != "external" and (own.step or (self.optimizer and self.optimizer.step)) == "manual"

    def max_gradient_of(self, name: str) -> float | None:
        own = self.table(name).optimizer
        if own.name == "external" or own.max_gradient or self.optimizer is None:
            return own.max_gradient
        return self.optimizer.max_gradient

    def check_patterns(self, table_names: Iterable[str]) -> None:
        """Refuses an entry of `tables` that has no effect on a model with these tables."""
        names = list(table_names)
        applied = set(map(Patterns.of(self.tables).first_match, names))
        for pattern in self.tables:
            if pattern in applied:
                continue
            if not any(_matches(name, pattern) for name in names):
                raise ConfigError(f"tables: {quote(pattern)} matches no table; {did_you_mean(pattern, names)}")
            if pattern != "*":  # a last "*" says "all the others", and there may be none
                raise ConfigError(f"tables: {quote(pattern)} never applies, because an earlier entry wins; move it up")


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
        check_job_keys(block, origin)
        block, origin = block.get("sharding"), locate(block, ["sharding"], origin)[0]
    return ShardingConfig.parse(block, origin)


def load_embedding_config(source: ConfigSource, caller: str) -> ShardingConfig:
    """The config for a `caller` that never sees the dense layers."""
    config = load_config(source)
    if config.dense_comm != "fp32":
        raise ConfigError(
            f"{caller} cannot reach the dense layers, so it cannot apply `dense_comm: {config.dense_comm}`; "
            "use recplug.shard(model, config), or remove the key"
        )
    return config


def check_job_keys(block: Mapping[str, Any], origin: str) -> None:
    for key in block:
        if key not in _JOB_BLOCKS:
            misplaced = key in ShardingConfig.model_fields
            fix = "move it under `sharding:`" if misplaced else did_you_mean(str(key), _JOB_BLOCKS)
            raise ConfigError(f"{locate(block, [key], origin)[0]}: unknown key {quote(key)} in a job config; {fix}")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class Patterns:
    """Finds the first of a config's names and globs that matches a table.

    A written plan names each of its thousands of tables, so only the globs are tried one by one.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: index for index, pattern in enumerate(patterns)}
        self._globs = [pattern for pattern in self._order if re.search(r"[*?\[]", pattern)]

    @staticmethod
    def of(patterns: Iterable[str]) -> "Patterns":
        return _cached(tuple(patterns))

    def first_match(self, name: str) -> str | None:
        glob = next((pattern for pattern in self._globs if _matches(name, pattern)), None)
        found = [pattern for pattern in (name, glob) if pattern is not None and pattern in self._order]
        return min(found, key=self._order.__getitem__, default=None)


_cached = lru_cache(maxsize=8)(Patterns)
