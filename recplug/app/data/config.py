"""The `data:` block of a job. docs/config.md describes every key."""

import codecs
from collections.abc import Callable, Mapping
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_serializer, field_validator, model_validator

from recplug.errors import did_you_mean, quote
from recplug.schema import Section

LABEL_TENSORS = ("label", "prediction", "loss")  # what a sample has for each label
_TABLE_KEYS = {"rows", "managed", "min_count", "ttl"}

STREAMED = ("criteo", "files")
READING_KEYS = ("columns", "separator", "decimal", "encoding", "verbatim")  # which describe files, and not the model
_SOURCES_OF_KEY = {
    **dict.fromkeys(("samples", "bag_sizes"), ("synthetic",)),
    "positive_rating": ("ratings",),
    **dict.fromkeys(("eval_path", "separator", "decimal", "encoding", "verbatim"), ("ratings", *STREAMED)),
    **dict.fromkeys(("hash_rows", "shuffle_rows", "columns"), STREAMED),
    **dict.fromkeys(("label", "label_threshold", "weight", "dense", "twa"), ("files",)),
    **dict.fromkeys(("ids", "multi_hot"), ("files", "criteo", "ratings")),
}
CRITEO_TABLES = tuple(f"C{number}" for number in range(1, 27))
_PRESET_TABLES = {
    "criteo": {"ids": CRITEO_TABLES, "multi_hot": ()},
    "ratings": {"ids": ("user", "movie"), "multi_hot": ("genres",)},
}

TableRows = Annotated[int, Field(gt=0, lt=2**31)]
_Limit = Annotated[int, Field(gt=0, lt=2**40)]
Name = Annotated[str, Field(min_length=1)]
_NAMED_SEPARATORS = {"\\t": "\t", "tab": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
Separator = Annotated[Name, AfterValidator(lambda text: _NAMED_SEPARATORS.get(text.lower(), text))]


class LabelColumn(Section):
    column: Name | None = None
    positive: tuple[Name, ...] | None = Field(default=None, min_length=1)

    @field_validator("positive", mode="before")
    @classmethod
    def _one_value_or_several(cls, values: Any) -> Any:
        return values if isinstance(values, list | tuple | None) else (values,)


class DenseColumn(Section):
    transform: Literal["log1p", "raw"] = "log1p"


class TwaColumn(Section):
    column: Name | None = None


class IdColumn(Section):
    column: Name | None = None
    table: Name | None = None  # another feature, whose table this one reads
    rows: TableRows | None = None
    managed: bool = False
    min_count: _Limit = 1
    ttl: _Limit | None = None  # in steps

    @model_validator(mode="after")
    def _keys_fit_table(self) -> Self:
        if self.table and (own := self.model_dump(include=_TABLE_KEYS, exclude_defaults=True)):
            raise ValueError(f"`{min(own)}` belongs to the table, so give it under {quote(self.table)}")
        if not self.managed and (self.min_count != 1 or self.ttl):
            raise ValueError(f"`{'ttl' if self.ttl else 'min_count'}` needs `managed: true`")
        return self


class BagColumn(IdColumn):
    separator: Separator | None = None
    pooling: Literal["sum", "mean"] = "sum"
    last: PositiveInt | None = None


class Data(Section):
    source: Literal["synthetic", "ratings", "criteo", "files"] = "synthetic"
    path: Path | None = None
    eval_path: Path | None = None
    eval_fraction: float = Field(default=0.2, ge=0, lt=1)
    samples: PositiveInt = 200_000
    bag_sizes: tuple[Annotated[int, Field(gt=0, le=2**16)], ...] | None = Field(default=None, min_length=1)
    positive_rating: float | None = None
    hash_rows: tuple[TableRows, ...] = (100_000,)
    shuffle_rows: PositiveInt = 250_000
    columns: tuple[str, ...] | None = Field(default=None, min_length=2)
    separator: Separator | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    verbatim: bool = False
    label: dict[Name, LabelColumn] = Field(default_factory=dict)
    label_threshold: float | None = None
    weight: Name | None = None
    dense: dict[Name, DenseColumn] = Field(default_factory=dict)
    ids: dict[Name, IdColumn] = Field(default_factory=dict)
    multi_hot: dict[Name, BagColumn] = Field(default_factory=dict)
    twa: dict[Name, TwaColumn] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _eval_path_holds_nothing_out(cls, block: Any) -> Any:
        if isinstance(block, Mapping) and block.get("eval_path") is not None:
            return {"eval_fraction": 0, **block}
        return block

    @field_validator("hash_rows", mode="before")
    @classmethod
    def _one_size_or_all(cls, sizes: Any) -> Any:
        if isinstance(sizes, list | tuple) and len(sizes) not in (1, 26):
            raise ValueError(f"give one size for all tables, or 26 sizes, not {len(sizes)}")
        return sizes if isinstance(sizes, list | tuple) else (sizes,)

    @field_validator("label", "dense", "ids", "multi_hot", "twa", mode="before")
    @classmethod
    def _names_alone(cls, columns: Any) -> Any:
        """A name, or a list of them, stands for entries with every key at its default."""
        if columns is None or isinstance(columns, Mapping):
            return columns
        entries: dict[Any, Any] = {}
        for name in columns if isinstance(columns, list | tuple) else [columns]:
            if not isinstance(name, str | int | float):
                raise ValueError("a list takes names alone; to give settings, write {NAME: {KEY: VALUE}}")
            if name in entries:
                raise ValueError(f"{name!r} is listed twice")
            entries[name] = {}
        return entries

    @field_serializer("label", mode="wrap")
    def _one_label_by_name(self, labels: dict[str, LabelColumn], as_block: Callable[[Any], Any]) -> Any:
        """As people write it, and as runs have stored it."""
        return next(iter(labels)) if list(labels.values()) == [LabelColumn()] else as_block(labels)

    @field_validator("separator")
    @classmethod
    def _usable_separator(cls, separator: str | None) -> str | None:
        if separator and set(separator) & set('"\r\n'):
            raise ValueError("a separator cannot hold a quote or a line break")
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")  # unlike `lookup`, this refuses codecs that are not for text, such as zlib
            return name if name is None else codecs.lookup(name).name
        except (LookupError, ValueError):
            raise ValueError(f"{quote(name)} is no encoding that Python knows, such as cp1252 or shift_jis") from None

    @model_validator(mode="after")
    def _keys_fit_source(self) -> Self:
        for key, sources in _SOURCES_OF_KEY.items():
            default = Data.model_fields[key].get_default(call_default_factory=True)
            sizes_bags = key == "hash_rows" and self.bag_sizes
            if self.source not in sources and getattr(self, key) != default and not sizes_bags:
                raise ValueError(f"`{key}` needs {' or '.join(f'`source: {source}`' for source in sources)}")
        if self.source == "synthetic" and self.path is not None:
            raise ValueError("synthetic data reads no file; set data.source to files, criteo or ratings to read it")
        if self.eval_path is not None and self.eval_fraction:
            raise ValueError("`eval_path` takes the place of `eval_fraction`; remove one of them")
        if self.bag_sizes and len(self.hash_rows) not in (1, len(self.bag_sizes)):
            raise ValueError(f"`bag_sizes` makes {len(self.bag_sizes)} tables, but `hash_rows` has 26 sizes")
        return self

    @model_validator(mode="after")
    def _columns_make_samples(self) -> Self:
        if self.source != "files":
            return self
        if not self.label or not (self.ids or self.multi_hot):
            raise ValueError("`source: files` needs a `label` column, and at least one under `ids` or `multi_hot`")
        if len(self.hash_rows) > 1:
            raise ValueError("`hash_rows` takes one size here; give a table its own as `rows`")
        if both := self.ids.keys() & self.multi_hot.keys():
            raise ValueError(f"{min(both)!r} is under both `ids` and `multi_hot`")
        inputs = *self.dense, *(entry.column or name for name, entry in self.features.items())
        for name, label in self.label.items():
            if (column := label.column or name) in inputs:
                raise ValueError(f"the label {column!r} is also a feature, so the model would see the answer")
        if self.label_threshold is not None and all(each.positive for each in self.label.values()):
            raise ValueError("`label_threshold` is for labels without `positive`, and there is none; remove it")
        for name, table in self.shared.items():
            if table not in self.tables:
                fix = did_you_mean(table, self.tables) if self.tables else "one feature has to be without `table`"
                raise ValueError(f"{name!r} shares {quote(table)}, which is no feature with a table of its own; {fix}")
        if taken := self.twa.keys() & self.sample_tensors:
            raise ValueError(f"twa: every sample has a {min(taken)!r}; write NAME: {{column: {min(taken)}}}")
        return self

    @model_validator(mode="after")
    def _entries_fit_preset(self) -> Self:
        for key, known in _PRESET_TABLES.get(self.source, {}).items():
            for name, entry in getattr(self, key).items():
                if name not in known:
                    has = ", ".join(known) or "none"
                    raise ValueError(f"{key}: `source: {self.source}` has no table {quote(name)} here; it has {has}")
                if others := entry.model_dump(exclude_defaults=True).keys() - _TABLE_KEYS:
                    raise ValueError(f"{key}.{name}: `{min(others)}` needs `source: files`")
                if self.source == "ratings" and entry.rows is None:
                    raise ValueError(f"{key}.{name}: give the table's `rows`, or remove it to keep a row for every id")
        return self

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.eval_fraction or self.eval_path)

    @property
    def labels(self) -> list[str]:
        """Their names, in the order of the model's logits."""
        return list(self.label) or ["label"]

    def for_each_label(self, name: str) -> list[str]:
        """The names of what each label has one of, such as a prediction."""
        return [f"{name}_{label}" for label in self.label] if len(self.label) > 1 else [name]

    @property
    def sample_tensors(self) -> list[str]:
        """What a TWA task can average, beside the columns of `twa`."""
        return [*(name for kind in LABEL_TENSORS for name in (kind, *self.for_each_label(kind))), "weight"]

    @property
    def features(self) -> dict[str, IdColumn]:
        return {**self.ids, **self.multi_hot}

    @property
    def tables(self) -> dict[str, IdColumn]:
        """The features that have a table of their own, which has their name."""
        return {name: entry for name, entry in self.features.items() if not entry.table}

    @property
    def shared(self) -> dict[str, str]:
        """The other features, each with the table that it reads."""
        return {name: entry.table for name, entry in self.features.items() if entry.table}

    @property
    def means(self) -> tuple[str, ...]:
        return tuple(name for name, entry in self.multi_hot.items() if entry.pooling == "mean")

    @property
    def managed(self) -> tuple[str, ...]:
        """The tables that take raw ids, and give them rows as they come."""
        return tuple(name for name, entry in self.tables.items() if entry.managed)

    @property
    def bag_tables(self) -> dict[str, int]:
        """The rows of the tables that `bag_sizes` asks for, under Criteo's names."""
        return {f"C{index + 1}": rows for index, rows in zip(range(len(self.bag_sizes or ())), cycle(self.hash_rows))}
