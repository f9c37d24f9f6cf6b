"""A job's embedding tables, each with a feature of its name."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from recplug.errors import ConfigError

if TYPE_CHECKING:
    from torchrec import EmbeddingBagCollection

_MAX_WEIGHTS = 2**60  # torch counts a tensor's bytes in 64 bits


def check_table_names(names: Iterable[str]) -> None:
    modules = torch.nn.ModuleDict()
    for name in names:
        if not name or "." in name or hasattr(modules, name):
            raise ConfigError(
                f"torch cannot name a table {name!r}, which is empty, has a dot, or is a method of its modules; "
                f"name it otherwise, and for a column of that name write OTHER: {{column: {name!r}}}"
            )


def collection(
    shapes: Mapping[str, tuple[int, int]], device: str = "meta", weighted: bool = False
) -> "EmbeddingBagCollection":
    """`shapes` has each table's rows and dim."""
    # Here, so that the process that starts the ranks checks the names without the wait for TorchRec.
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    check_table_names(shapes)
    for name, (rows, dim) in shapes.items():
        if rows * dim >= _MAX_WEIGHTS:
            raise ConfigError(f"table {name!r} has {rows:,} rows of {dim:,}, more than any memory holds")
    tables = [EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name, (rows, dim) in shapes.items()]
    return EmbeddingBagCollection(tables, weighted, torch.device(device))
