"""A job's embedding tables, each with a feature of its name."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from recplug.errors import ConfigError

if TYPE_CHECKING:
    from torchrec import EmbeddingBagCollection
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

INITIAL_BOUND = 0.01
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
    shapes: Mapping[str, tuple[int, int]],
    device: str = "meta",
    weighted: bool = False,
    init_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> "EmbeddingBagCollection":
    """`shapes` has each table's rows and dim."""
    # Here, so that the process that starts the ranks checks the names without the wait for TorchRec.
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    check_table_names(shapes)
    for name, (rows, dim) in shapes.items():
        if rows * dim >= _MAX_WEIGHTS:
            raise ConfigError(f"table {name!r} has {rows:,} rows of {dim:,}, more than any memory holds")
    tables = [
        EmbeddingBagConfig(rows, dim, name, feature_names=[name], init_fn=init_fn)
        for name, (rows, dim) in shapes.items()
    ]
    return EmbeddingBagCollection(tables, weighted, torch.device(device))


def hashed_and_managed(
    shapes: Mapping[str, tuple[int, int]], managed: Collection[str], device: str = "meta"
) -> tuple["EmbeddingBagCollection | None", "ManagedCollisionEmbeddingBagCollection | None"]:
    """A collection for each kind of table, or None if there is no table of that kind."""
    hashed = {name: shape for name, shape in shapes.items() if name not in managed}
    raw = {name: shape for name, shape in shapes.items() if name in managed}
    return collection(hashed, device) if hashed else None, _managed_collection(raw, device) if raw else None


def _managed_collection(shapes: Mapping[str, tuple[int, int]], device: str) -> "ManagedCollisionEmbeddingBagCollection":
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
    from torchrec.modules.mc_modules import (
        DistanceLFU_EvictionPolicy,
        ManagedCollisionCollection,
        MCHManagedCollisionModule,
    )

    # An evicted row starts again from `init_fn`.
    tables = collection(shapes, device, init_fn=partial(torch.nn.init.uniform_, a=-INITIAL_BOUND, b=INITIAL_BOUND))
    # With an interval of 1, an id has its row from its first step. Checkpoints whose ids lie by TorchRec's rule were
    # written with a hash size of 0.
    modules = {
        name: MCHManagedCollisionModule(
            rows, torch.device(device), DistanceLFU_EvictionPolicy(), eviction_interval=1, input_hash_size=0
        )
        for name, (rows, _) in shapes.items()
    }
    collisions = ManagedCollisionCollection(modules, tables.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(tables, collisions)
