"""Writes an export: a run's model in torch's own operators, as a `torch.export` program, and the files beside it."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torchrec.models.dlrm import DLRM

from recplug.app.data.dataset import InMemory, Samples
from recplug.app.data.features import (
    MANAGED_FILE,
    DenseFeature,
    Features,
    SparseFeature,
    write_features,
    write_vocabulary,
)
from recplug.app.dlrm.export_folder import replacing
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.tables import pooled_order
from recplug.app.dlrm.trained import TrainedRun
from recplug.checkpoint.contents import table_name
from recplug.checkpoint.load import load
from recplug.collisions.slots import held, managed_tables
from recplug.errors import InputError
from recplug.serving.quantize import dequantized, quantized
from recplug.utils import compat

_PROGRAM_FILE = "model.pt2"
_VALUES_PER_GROUP = 1 << 22  # of a Parquet file's rows

Hashes = dict[str, Tensor]  # by managed table, its ids' hashes in ascending order, which is that of its exported rows


def write_export(run: TrainedRun, features: Features, out: Path, vectors: Sequence[str], dtype: str) -> None:
    """`vectors` names the tables that also go into Parquet files, and `dtype` is that of all tables."""
    vector_files = {name: f"vectors-{quote(name, safe='')}.parquet" for name in vectors}
    try:
        with replacing(out) as draft:
            model, hashes = _load_serving_model(run, features, dtype)
            tables = model.table_of
            sized = {name: replace(features.tables[name], rows=len(table.weight)) for name, table in tables.items()}
            _save_program(_export_program(model, features), draft / _PROGRAM_FILE)
            if hashes:
                rows = {f"{name}.rows": torch.arange(len(each)) for name, each in hashes.items()}
                save_file({f"{name}.hashes": each for name, each in hashes.items()} | rows, draft / MANAGED_FILE)
            if run.vocabulary:
                write_vocabulary(draft, run.vocabulary)
            for name, file_name in vector_files.items():
                _write_vectors(draft / file_name, tables[name], _keys(run, name, sized[name].rows, hashes))
            about = {"checkpoint": run.checkpoint.name, "torch": torch.__version__, "vectors": vector_files}
            about |= {
                "labels": run.job.data.labels,
                "dtype": dtype,
                "model": run.job.model.model_dump(exclude={"tables"}),
            }
            write_features(draft, replace(features, tables=sized), about)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot export to {out}: {error}") from None


class ServingTable(nn.Module):
    """A table in the export's dtype. Only the rows that a batch reads are converted back to fp32."""

    weight: Tensor
    scales: Tensor | None

    def __init__(self, name: str, rows: Tensor, dtype: str) -> None:
        super().__init__()
        try:
            # An absent id reads row 0 with a weight of 0, so even a table without ids needs that row.
            weight, scales = quantized(rows if len(rows) else rows.new_zeros(1, rows.shape[1]), dtype)
        except InputError as error:
            raise InputError(f"cannot export table {name!r}: {error}") from None
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)

    def forward(self, rows: Tensor, lengths: Tensor | None, feature: SparseFeature, place: int) -> Tensor:
        """[batch, dim] fp32. A negative row adds nothing, but counts in a mean. `place` is the feature's."""
        present, rows = (rows >= 0).float(), rows.clamp(min=0)
        if lengths is None:
            return self.vectors(rows) * present.unsqueeze(1)
        fits = (lengths.sum() == rows.shape[0]) & (lengths >= 0).all()
        compat.assert_in_graph(fits, f"the lengths of rows[{place}] must be 0 or more, and add up to its size")
        weight, ends = self.weight, lengths.cumsum(0)
        if feature.last:
            places = _places_of(rows)
            present = present * (ends[torch.searchsorted(ends, places, right=True)] - places <= feature.last)
        if weight.dtype != torch.float32:
            weight, rows = self.vectors(rows), _places_of(rows)
        sums = nn.functional.embedding_bag(rows, weight, ends - lengths, mode="sum", per_sample_weights=present)
        return sums / lengths.clamp(1, feature.last).unsqueeze(1) if feature.pooling == "mean" else sums

    def vectors(self, rows: Tensor) -> Tensor:
        """[rows, dim] fp32."""
        scales = None if self.scales is None else self.scales.index_select(0, rows)
        return dequantized(self.weight.index_select(0, rows), scales)


def _places_of(rows: Tensor) -> Tensor:
    return torch.ones_like(rows).cumsum(0) - 1


class ServingModel(nn.Module):
    """It shares the dense layers of a DLRM. `order` is that in which they read the features."""

    def __init__(self, dlrm: DLRM, tables: dict[str, ServingTable], features: Features, order: Sequence[str]) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({str(list(features.tables).index(name)): table for name, table in tables.items()})
        self.table_of = {name: tables[feature.table or name] for name, feature in features.tables.items()}
        self.dense_arch, self.inter_arch, self.over_arch = dlrm.dense_arch, dlrm.inter_arch, dlrm.over_arch
        self._features, self._order = features, order

    def forward(self, dense: Tensor, rows: list[Tensor], lengths: list[Tensor]) -> Tensor:
        """`dense` is [batch, columns], with NaN where a value is missing. The result is float64: [batch], or
        [batch, labels] with several.

        `rows` has each feature's, [batch] or the bags end to end, and `lengths` [batch] for each multi-hot one. They
        are not dicts, because torch writes a dict's keys unescaped into the code that it runs to load a program.
        """
        bags = iter(lengths)
        pooled = {
            name: self.table_of[name](rows[place], next(bags) if feature.multi_hot else None, feature, place)
            for place, (name, feature) in enumerate(self._features.tables.items())
        }
        bottom = self.dense_arch(_transformed(dense, self._features.dense))
        crossed = self.inter_arch(bottom, torch.stack([pooled[name] for name in self._order], dim=1))
        return self.over_arch(crossed).squeeze(1).double().sigmoid()


def _transformed(dense: Tensor, features: Sequence[DenseFeature]) -> Tensor:
    """What `ColumnMapping` and `RatingsMapping` do to dense values, which is in float64 whatever the input's dtype."""
    missing, zeros = dense.isnan(), torch.zeros(dense.shape[0], 1, dtype=torch.float64)
    values = torch.where(missing, zeros, dense)
    columns = []
    for index, feature in enumerate(features):
        column = values[:, index]
        if feature.transform == "year":
            columns += [torch.where(missing[:, index], 0, (column - 2000) / 20), missing[:, index].double()]
        else:
            columns.append(column.abs().log1p().copysign(column) if feature.transform == "log1p" else column)
    return (torch.stack(columns, dim=1) if columns else zeros).float()


def _load_serving_model(run: TrainedRun, features: Features, dtype: str) -> tuple[ServingModel, Hashes]:
    """The checkpoint is read into an unsharded model, of whose managed tables only the rows with an id are kept."""
    data, order = run.job.data, pooled_order(run.job, features.own_tables)
    dense = _transformed(torch.zeros(0, len(features.dense)), features.dense).numpy()
    table_rows = {name: features.tables[name].rows for name in order if name not in data.shared}
    no_samples = Samples(np.zeros((0, len(data.labels)), np.float32), dense, {})
    shapes = InMemory(no_samples, table_rows, "no samples", managed=data.managed, shared=data.shared)
    model = ClickModel(run.job.model, shapes, "cpu")
    load(run.checkpoint, model, None, weights_only=True)

    weights = {table_name(key): weight.detach() for key, weight in model.named_parameters()}
    hashes = {}
    for table in managed_tables(model):
        ids, rows = held(table.module)
        hashes[table.name], by_hash = ids.sort()
        weights[table.name] = weights[table.name][rows[by_hash]]
    tables = {name: ServingTable(name, weights.pop(name), dtype) for name in features.own_tables}
    return ServingModel(model.dlrm, tables, features, order).eval().requires_grad_(False), hashes


def _export_program(model: ServingModel, features: Features) -> ExportedProgram:
    multi_hot, batch = [feature.multi_hot for feature in features.tables.values()], Dim("batch")
    # torch would take a size of 0 or 1 for a constant.
    example = (
        torch.zeros(2, len(features.dense), dtype=torch.float64),
        [torch.zeros(4 if is_bag else 2, dtype=torch.int64) for is_bag in multi_hot],
        [torch.full((2,), 2) for _ in range(sum(multi_hot))],
    )
    rows = [{0: Dim(f"ids_{place}") if is_bag else batch} for place, is_bag in enumerate(multi_hot)]
    shapes = {0: batch}, rows, [{0: batch}] * sum(multi_hot)
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has the paths of this install
    return program


class _ProgramFile(io.BufferedWriter):
    """Keeps a write's error for later: torch's archive writer aborts the process after one, as on a full disk."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
            return len(data)


def _save_program(program: torch.export.ExportedProgram, path: Path) -> None:
    with _ProgramFile(io.FileIO(path, "wb")) as file:
        torch.export.save(program, file)
    if file.error:
        raise file.error


def _keys(run: TrainedRun, table: str, rows: int, hashes: Hashes) -> pa.Table:
    """The rows that some id can have, in order, with what the run knows of that id."""
    if table in hashes:
        return pa.table({"row": np.arange(len(hashes[table])), "hash": hashes[table].numpy()})
    if run.vocabulary and table in run.vocabulary.ids:
        ids = pa.array(run.vocabulary.ids[table], pa.string())
        return pa.table({"row": np.arange(len(ids)), "id": ids})
    return pa.table({"row": np.arange(rows)})


def _write_vectors(path: Path, table: ServingTable, keys: pa.Table) -> None:
    dim = table.weight.shape[1]
    schema, step = keys.schema.append(pa.field("vector", pa.list_(pa.float32(), dim))), _VALUES_PER_GROUP // dim
    with pa.OSFile(str(path), "wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for start in range(0, len(keys), step):
            part = keys.slice(start, step)
            values = table.vectors(torch.arange(start, start + len(part))).numpy()
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), dim)
            writer.write_table(part.append_column("vector", vectors))
