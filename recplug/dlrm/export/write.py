"""Writes the files of an export."""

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

from recplug.data.features import MANAGED_FILE, Features, write_features, write_vocabulary
from recplug.dlrm.export.folder import replacing
from recplug.dlrm.export.program import ManagedIds, export_program, load_serving_model
from recplug.dlrm.trained import TrainedRun
from recplug.errors import InputError

PROGRAM_FILE = "model.pt2"
WEIGHTS_FILE = "weights.safetensors"
_VALUES_PER_GROUP = 1 << 22  # of a Parquet file's rows


def write_export(run: TrainedRun, features: Features, out: Path, vectors: Sequence[str]) -> None:
    """`vectors` names the tables that also go into Parquet files."""
    vector_files = {name: f"vectors-{quote(name, safe='')}.parquet" for name in vectors}
    try:
        with replacing(out) as draft:
            model, managed = load_serving_model(run, features)
            tables = {name: weight.detach() for name, weight in zip(features.tables, model.tables, strict=True)}
            layers = {key: value for key, value in model.state_dict().items() if not key.startswith("tables.")}
            save_file({f"tables.{name}": weight for name, weight in tables.items()} | layers, draft / WEIGHTS_FILE)
            _save_program(export_program(model, features), draft / PROGRAM_FILE)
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
