"""The job config, and how a file and the command line's changes become one. docs/config.md describes every key."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from recplug import shipped
from recplug.app.data.config import LABEL_TENSORS, Data, Name
from recplug.config import (
    PLACEMENT_KEYS,
    STEPPING_KEYS,
    Optimizer,
    Patterns,
    ShardingConfig,
    Table,
    check_job_keys,
    load_config,
)
from recplug.errors import ConfigError, clip, did_you_mean, quote
from recplug.schema import Section, read_yaml
from recplug.schema.syntax import NO_SPACE, LocatedDict, parse_yaml, passed_limit, unquoted_value

DEFAULT_JOB = shipped.FOLDER / "synthetic.yaml"
Width = Annotated[int, Field(gt=0, le=2**16)]


class TableShape(Section):
    rows: PositiveInt
    dim: PositiveInt | None = None


class Model(Section):
    embedding_dim: Width = 32
    dense_layers: tuple[Width, ...] = (64,)
    over_layers: tuple[Width, ...] = Field(default=(64,), min_length=1)
    interaction: Literal["dot", "dcn"] = "dot"
    cross_layers: int = Field(default=3, gt=0, le=2**8)
    cross_rank: Width = 512
    tables: dict[str, TableShape] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _cross_keys_need_dcn(self) -> Self:
        for key in ("cross_layers", "cross_rank"):
            if self.interaction != "dcn" and getattr(self, key) != Model.model_fields[key].default:
                raise ValueError(f"`{key}` needs `interaction: dcn`")
        return self


class DenseOptimizer(Section):
    name: Literal["sgd", "adagrad", "adam"] = "adagrad"
    lr: float = Field(default=0.05, ge=0)


class Train(Section):
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 512
    seed: int = Field(default=0, ge=0, lt=2**63)
    optimizer: DenseOptimizer = DenseOptimizer()
    lr_schedule: Literal["constant", "linear"] = "constant"
    micro_batches: int = Field(default=1, gt=0, le=2**16)
    max_grad_norm: float | None = Field(default=None, gt=0)
    autocast: Literal["bf16"] | None = None
    eval_every: NonNegativeInt = 0
    patience: PositiveInt | None = None
    checkpoint_every: NonNegativeInt = 1000
    keep_checkpoints: PositiveInt = 3
    timeout_seconds: float = Field(default=600, ge=1, le=1e6)


class TwaTask(Section):
    tensor: str
    weight: str | None = None


class Metrics(Section):
    mode: Literal["fused", "per_task"] = "fused"
    window: PositiveInt = 100_000
    twa: dict[str, TwaTask] = Field(default_factory=dict)
    group_by: Name | None = None


class Job(Section):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    metrics: Metrics = Metrics()
    sharding: ShardingConfig = ShardingConfig()

    @model_validator(mode="after")
    def _tasks_can_run(self) -> Self:
        tensors = list(dict.fromkeys([*self.data.sample_tensors, *self.data.twa]))
        for name, task in self.metrics.twa.items():
            for tensor in (task.tensor, task.weight):
                if tensor is not None and tensor not in tensors:
                    raise ValueError(
                        f"metrics.twa.{name}: {tensor!r} is neither a sample's own tensor nor a column under "
                        f"data.twa; {did_you_mean(tensor, tensors)}"
                    )
        if self.twa_tasks and self.metrics.window < self.train.batch_size:
            raise ValueError(f"metrics.window must be at least train.batch_size, which is {self.train.batch_size}")
        return self

    @model_validator(mode="after")
    def _tables_can_wait(self) -> Self:
        blocks = [self.sharding.optimizer, *(table.optimizer for table in self.sharding.tables.values())]
        if self._tables_wait and any(
            each and "step" in each.model_fields_set and each.step == "backward" for each in blocks
        ):
            raise ValueError("train.micro_batches and train.max_grad_norm need `step: manual`; remove `step: backward`")
        return self

    @model_validator(mode="after")
    def _has_rows_to_evaluate(self) -> Self:
        for key in ("eval_every", "patience"):
            if getattr(self.train, key) and not self.data.has_held_out_rows:
                raise ValueError(f"train.{key} needs rows to evaluate; set data.eval_fraction or data.eval_path")
        return self

    @model_validator(mode="after")
    def _samples_have_one_group(self) -> Self:
        name, data = self.metrics.group_by, self.data
        if name in data.multi_hot:
            raise ValueError(f"metrics.group_by: {name!r} has a bag of ids, and a sample belongs to one group")
        if data.source == "ratings" and name not in (None, "user", "movie"):
            raise ValueError(f"metrics.group_by: ratings are grouped by user or movie, not by {quote(name)}")
        return self

    @property
    def _tables_wait(self) -> bool:
        return self.train.micro_batches > 1 or self.train.max_grad_norm is not None

    @property
    def twa_tasks(self) -> dict[str, TwaTask]:
        """Those of `metrics.twa`, and under the names that they leave free, the columns of `data.twa`.

        With several labels there is each one's loss too, and a task on a label's tensors becomes one for each label.
        """
        data, weight = self.data, "weight" if self.data.weight else None
        own = [*(data.for_each_label("loss") if len(data.label) > 1 else ()), *data.twa]
        tasks = {name: TwaTask(tensor=name, weight=weight) for name in own}
        for name, task in self.metrics.twa.items():
            keys = [key for key, tensor in task if tensor in LABEL_TENSORS]
            for index, each in enumerate(data.for_each_label(name) if keys else [name]):
                if each != name and each in self.metrics.twa:
                    raise ValueError(f"metrics.twa.{name} makes a task {each!r}, and that name is taken; rename one")
                tasks[each] = task.model_copy(
                    update={key: data.for_each_label(getattr(task, key))[index] for key in keys}
                )
        return tasks

    @property
    def managed(self) -> tuple[str, ...]:
        """The data's managed tables, unless `model.tables` takes the place of its tables."""
        return () if self.model.tables else self.data.managed

    @property
    def id_limits(self) -> dict[str, tuple[int, int | None]]:
        """Each managed table's `min_count`, and its `ttl` in forwards, of which a step has one for each micro-batch.

        An id that a step's first micro-batch saw still has `ttl` whole steps after that step's last one.
        """
        parts, tables = self.train.micro_batches, self.data.tables
        return {
            name: (tables[name].min_count, (ttl + 1) * parts - 1 if (ttl := tables[name].ttl) else None)
            for name in self.managed
        }

    def check_trainable(self) -> None:
        if self.model.tables:
            raise ConfigError(
                "model.tables is for `recplug plan` only; a job that trains takes its tables from its data"
            )

    def sharding_for(self, world_size: int) -> ShardingConfig:
        """The sharding config, with the dense layers' optimizer and the job's batch and bag sizes where it has none."""
        given = self.sharding.optimizer
        block = ({} if given and given.chooses else self.train.optimizer.model_dump()) | (
            given.model_dump() if given else {}
        )
        optimizer = Optimizer.model_validate(block | ({"step": "manual"} if self._tables_wait else {}))
        cluster = self.sharding.cluster
        if "batch_size_per_rank" not in cluster.model_fields_set:
            cluster = cluster.model_copy(update={"batch_size_per_rank": -(-self.train.batch_size // world_size)})
        tables = self._managed_entries() | self._entries_with_bag_sizes()
        return self.sharding.model_copy(update={"optimizer": optimizer, "cluster": cluster, "tables": tables})

    def _managed_entries(self) -> dict[str, Table]:
        """A managed table can only be row-wise, so it takes all but the placement from an entry for "*"."""
        patterns = Patterns.of(self.sharding.tables)
        return {
            glob.escape(name): Table.model_validate(
                self.sharding.table(name).model_dump(exclude_unset=True, exclude=PLACEMENT_KEYS)
            )
            for name in self.managed
            if patterns.first_match(name) == "*"
        }

    def _entries_with_bag_sizes(self) -> dict[str, Table]:
        """`sharding.tables`, in which each table of `data.bag_sizes` has its size as its `pooling_factor`."""
        if not self.data.bag_sizes or self.model.tables:
            return self.sharding.tables
        names = list(self.data.bag_tables)
        self.sharding.check_patterns(names)
        entries = {name: self.sharding.table(name) for name in names}
        return {
            name: entry.model_copy(update={"pooling_factor": entry.pooling_factor or float(size)})
            for (name, entry), size in zip(entries.items(), self.data.bag_sizes, strict=True)
        }


def load_job(
    path: str | os.PathLike[str] = DEFAULT_JOB,
    overrides: Iterable[str] = (),
    data: Path | None = None,
    sharding: str | os.PathLike[str] | None = None,
) -> Job:
    """The job in a file, changed by the keys of a `sharding` file, then by `key=value` overrides, then by `data`."""
    block = read_yaml(path)
    if not isinstance(block, Mapping):
        raise ConfigError(f"{path} is not a job config: expected the blocks {', '.join(Job.model_fields)}; {NO_SPACE}")
    origin = "the default job" if path == DEFAULT_JOB else str(path)
    check_job_keys(block, origin)
    changes = []
    if sharding:
        keys = load_config(sharding).model_dump(mode="json", exclude_unset=True)
        changes += [(["sharding", key], value) for key, value in keys.items()]
    changes += map(parse_override, [*overrides, *([] if data is None else [f"data.path={data}"])])
    origin += " with its overrides" if changes else ""
    for path_of_keys, value in changes:
        # A block that only says how to step keeps the optimizer that the job has.
        is_stepping = path_of_keys == ["sharding", "optimizer"] and isinstance(value, Mapping)
        if is_stepping and value and value.keys() <= STEPPING_KEYS:
            for key, each in value.items():
                block = with_value(block, [*path_of_keys, key], each, origin)
        else:
            block = with_value(block, path_of_keys, value, origin)
    return Job.parse(block, origin)


def parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    keys, place = key.strip().split("."), f"override {quote(override)}"
    if not equals or not all(keys):
        raise ConfigError(f"{place} is not key=value, as in train.epochs=2")
    if problem := passed_limit(depth=len(keys)):
        raise ConfigError(f"{place}: {problem}")
    if keys in (["data", "path"], ["data", "eval_path"]):  # YAML would cut `a #b` short, and take `*.csv` for an alias
        return keys, text or None
    if len(text) == 1 or text.startswith("#"):  # a separator or a name, where YAML would see only its own syntax
        return keys, unquoted_value(text)
    return keys, parse_yaml(text, lambda _: place)


def with_value(block: Any, keys: list[str], value: Any, place: str, depth: int = 0) -> Any:
    """A changed copy, because a YAML alias may share the block with another key."""
    if depth == len(keys):
        return value
    if not isinstance(block, Mapping | None):
        whole, part = clip(".".join(keys)), clip(".".join(keys[:depth]))
        raise ConfigError(f"cannot set {whole}: {part} is {quote(block)}, not a block of keys")
    changed = LocatedDict(block)
    changed.put(keys[depth], with_value(changed.get(keys[depth]), keys, value, place, depth + 1), place)
    return changed
