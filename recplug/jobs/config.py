"""The job config. docs/jobs.md describes every key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from recplug.config import Optimizer, ShardingConfig
from recplug.errors import ConfigError
from recplug.schema import Section

_SOURCE_OF_KEY = {"samples": "synthetic", "positive_rating": "ratings", "hash_rows": "criteo"}


class Data(Section):
    source: Literal["synthetic", "ratings", "criteo"] = "synthetic"
    path: Path | None = None
    eval_fraction: float = Field(default=0.2, gt=0, lt=1)
    samples: PositiveInt = 200_000
    positive_rating: float | None = None
    hash_rows: tuple[Annotated[int, Field(gt=0, lt=2**31)], ...] = (100_000,)

    @field_validator("hash_rows", mode="before")
    @classmethod
    def _one_size_or_all(cls, sizes: Any) -> Any:
        if isinstance(sizes, list | tuple) and len(sizes) not in (1, 26):
            raise ValueError(f"give one size for all tables, or 26 sizes, not {len(sizes)}")
        return sizes if isinstance(sizes, list | tuple) else (sizes,)

    @model_validator(mode="after")
    def _keys_fit_source(self) -> Self:
        if self.source == "synthetic" and self.path is not None:
            raise ValueError("synthetic data reads no file; set data.source to ratings or criteo to read this path")
        for key, source in _SOURCE_OF_KEY.items():
            if source != self.source and getattr(self, key) != Data.model_fields[key].default:
                raise ValueError(f"`{key}` needs `source: {source}`")
        return self


class TableShape(Section):
    rows: PositiveInt
    dim: PositiveInt | None = None


class Model(Section):
    embedding_dim: PositiveInt = 32
    dense_layers: tuple[PositiveInt, ...] = (64,)
    over_layers: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    tables: dict[str, TableShape] = Field(default_factory=dict)

    @field_validator("tables")
    @classmethod
    def _module_names(cls, tables: dict[str, TableShape]) -> dict[str, TableShape]:
        if bad := [name for name in tables if not name or "." in name]:
            raise ValueError(f"torch takes no table name that is empty or has a dot, as {bad[0]!r}")
        return tables


class DenseOptimizer(Section):
    name: Literal["sgd", "adagrad", "adam"] = "adagrad"
    lr: float = Field(default=0.05, ge=0)


class Train(Section):
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 512
    seed: int = Field(default=0, ge=0, lt=2**63)
    optimizer: DenseOptimizer = DenseOptimizer()
    lr_schedule: Literal["constant", "linear"] = "constant"
    checkpoint_every: NonNegativeInt = 1000
    keep_checkpoints: PositiveInt = 3
    timeout_seconds: float = Field(default=600, ge=1, le=1e6)


SampleTensor = Literal["label", "prediction", "loss"]


class TwaTask(Section):
    tensor: SampleTensor
    weight: SampleTensor | None = None


class Metrics(Section):
    mode: Literal["fused", "per_task"] = "fused"
    window: PositiveInt = 100_000
    twa: dict[str, TwaTask] = Field(default_factory=dict)


class Job(Section):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    metrics: Metrics = Metrics()
    sharding: ShardingConfig = ShardingConfig()

    @model_validator(mode="after")
    def _window_holds_a_batch(self) -> Self:
        if self.metrics.twa and self.metrics.window < self.train.batch_size:
            raise ValueError(f"metrics.window must be at least train.batch_size, which is {self.train.batch_size}")
        return self

    def check_trainable(self) -> None:
        if self.model.tables:
            raise ConfigError(
                "model.tables is for `recplug plan` only; a job that trains takes its tables from its data"
            )

    def sharding_for(self, world_size: int) -> ShardingConfig:
        """The sharding config, with the dense layers' optimizer and the job's batch size where it has none."""
        optimizer = self.sharding.optimizer or Optimizer.model_validate(self.train.optimizer.model_dump())
        cluster = self.sharding.cluster
        if "batch_size_per_rank" not in cluster.model_fields_set:
            cluster = cluster.model_copy(update={"batch_size_per_rank": -(-self.train.batch_size // world_size)})
        return self.sharding.model_copy(update={"optimizer": optimizer, "cluster": cluster})
