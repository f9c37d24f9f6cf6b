"""Writes an export: a run's model in torch's own operators, as a `torch.export` program, and the files beside it."""

import io
from collections.abc import Sequence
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

from recplug.app.data.dataset import InMemory, Samples
from recplug.app.data.features import MANAGED_FILE, DenseFeature, Features, write_features, write_vocabulary
from recplug.app.dlrm.export_folder import replacing
from recplug.app.dlrm.model import ClickModel
from recplug.app.dlrm.trained import TrainedRun
from recplug.checkpoint.contents import table_name
from recplug.checkpoint.load import load
from recplug.collisions.slots import EMPTY, Slots, mch_tables
from recplug.errors import InputError
from recplug.utils import compat

_PROGRAM_FILE = "model.pt2"
_WEIGHTS_FILE = "weights.safetensors"
_VALUES_PER_GROUP = 1 << 22  # of a Parquet file's rows

ManagedIds = dict[str, tuple[Tensor, Tensor]]  # by table, its ids' hashes in ascending order, and the row of each


def write_export(run: TrainedRun, features: Features, out: Path, vectors: Sequence[str]) -> None:
    """`vectors` names the tables that also go into Parquet files."""
    vector_files = {name: f"vectors-{quote(name, safe='')}.parquet" for name in vectors}
    try:
        with replacing(out) as draft:
            model, managed = _load_serving_model(run, features)
            tables = {name: weight.detach() for name, weight in zip(features.tables, model.tables, strict=True)}
            layers = {key: value for key, value in model.state_dict().items() if not key.startswith("tables.")}
            save_file({f"tables.{name}": weight for name, weight in tables.items()} | layers, draft / _WEIGHTS_FILE)
            _save_program(_export_program(model, features), draft / _PROGRAM_FILE)
            if managed:
                hashes = {f"{name}.hashes": each for name, (each, _) in managed.items()}
                save_file(hashes | {f"{name}.rows": each for name, (_, each) in managed.items()}, draft / MANAGED_FILE)
            if run.vocabulary:
                write_vocabulary(draft, run.vocabulary)
            for name, file_name in vector_files.items():
                _write_vectors(draft / file_name, tables[name].numpy(), _keys(run, name, len(tables[name]), managed))
            about = {"checkpoint": run.checkpoint.name, "torch": torch.__version__, "vectors": vector_files}
            write_features(draft, features, about | {"model": run.job.model.model_dump(exclude={"tables"})})
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot export to {out}: {error}") from None


class ServingModel(nn.Module):
    """It shares the weights of an unsharded `ClickModel`. `order` is that in which the layers read the tables."""

    def __init__(self, model: ClickModel, features: Features, order: Sequence[str]) -> None:
        super().__init__()
        weights = {table_name(key): weight for key, weight in model.named_parameters()}
        self.tables = nn.ParameterList(weights[name] for name in features.tables)
        dlrm = model.dlrm
        self.dense_arch, self.inter_arch, self.over_arch = dlrm.dense_arch, dlrm.inter_arch, dlrm.over_arch
        self._features, self._order = features, order

    def forward(self, dense: Tensor, rows: list[Tensor], lengths: list[Tensor]) -> Tensor:
        """`dense` is [batch, columns], with NaN where a value is missing. The result is [batch] float64.

        `rows` has each table's, [batch] or the bags end to end, and `lengths` [batch] for each multi-hot table. They
        are not dicts, because torch writes a dict's keys unescaped into the code that it runs to load a program.
        """
        bags = iter(lengths)
        pooled = {
            name: _pooled(self.tables[place], rows[place], next(bags) if feature.multi_hot else None, place)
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


def _pooled(weight: Tensor, rows: Tensor, lengths: Tensor | None, place: int) -> Tensor:
    """[batch, dim]. A negative row adds nothing."""
    present, rows = (rows >= 0).float(), rows.clamp(min=0)
    if lengths is None:
        return nn.functional.embedding(rows, weight) * present.unsqueeze(1)
    fits = (lengths.sum() == rows.shape[0]) & (lengths >= 0).all()
    compat.assert_in_graph(fits, f"the lengths of rows[{place}] must be 0 or more, and add up to its size")
    return nn.functional.embedding_bag(
        rows, weight, lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=present
    )


def _load_serving_model(run: TrainedRun, features: Features) -> tuple[ServingModel, ManagedIds]:
    """The checkpoint is read into the one copy of each table. On one rank, a managed table has room for all its ids."""
    managed, given = run.job.data.managed, run.job.sharding.output_order
    places = {name: place for place, name in enumerate(given)}
    order = sorted(features.tables, key=lambda name: (name in managed, places.get(name, 0)))
    dense = _transformed(torch.zeros(0, len(features.dense)), features.dense).numpy()
    table_rows = {name: features.tables[name].rows for name in order}
    shapes = InMemory(Samples(np.zeros(0, np.float32), dense, {}), table_rows, "no samples", managed=managed)
    model = ClickModel(run.job.model, shapes, "cpu")
    load(run.checkpoint, model, None, weights_only=True)

    ids = {}
    for table in mch_tables(model, model.state_dict(keep_vars=True)):
        slots = Slots.of(table.module)
        ids[str(table_name(table.weight_key))] = slots.ids[slots.ids != EMPTY], slots.rows[slots.ids != EMPTY]
    return ServingModel(model, features, order).eval().requires_grad_(False), ids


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


def _keys(run: TrainedRun, table: str, rows: int, managed: ManagedIds) -> pa.Table:
    """The rows that some id can have, in order, with what the run knows of that id."""
    if table in managed:
        hashes, taken = managed[table]
        return pa.table({"row": taken.numpy(), "hash": hashes.numpy()}).sort_by("row")
    if run.vocabulary and table in run.vocabulary.ids:
        ids = pa.array(run.vocabulary.ids[table], pa.string())
        return pa.table({"row": np.arange(len(ids)), "id": ids})
    return pa.table({"row": np.arange(rows)})


def _write_vectors(path: Path, weight: np.ndarray, keys: pa.Table) -> None:
    dim = weight.shape[1]
    schema, step = keys.schema.append(pa.field("vector", pa.list_(pa.float32(), dim))), _VALUES_PER_GROUP // dim
    with pa.OSFile(str(path), "wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for start in range(0, len(keys), step):
            part = keys.slice(start, step)
            vectors = pa.FixedSizeListArray.from_arrays(weight[part["row"].to_numpy()].ravel(), dim)
            writer.write_table(part.append_column("vector", vectors))
