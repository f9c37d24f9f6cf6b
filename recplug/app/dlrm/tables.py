"""A job's embedding tables, each with a feature of its name and those that share it.

torch and TorchRec are imported late, so that the process that starts the ranks checks a job without the wait for them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import recplug
from recplug.app.dlrm.config import Job
from recplug.errors import ConfigError

if TYPE_CHECKING:
    import torch
    from torchrec import EmbeddingBagCollection
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

INITIAL_BOUND = 0.01
_MAX_WEIGHTS = 2**60  # torch counts a tensor's bytes in 64 bits
_NONE_SHARED: Mapping[str, str] = {}

IdLimits = Mapping[str, tuple[int, int | None]]  # by managed table, the `min_count` and `ttl` of its DynamicIds


def check_table_names(names: Iterable[str]) -> None:
    import torch

    modules = torch.nn.ModuleDict()
    for name in names:
        if not name or "." in name or hasattr(modules, name):
            raise ConfigError(
                f"torch cannot name a table {name!r}, which is empty, has a dot, or is a method of its modules; "
                f"name it otherwise, and for a column of that name write OTHER: {{column: {name!r}}}"
            )


def _features_of(table: str, shared: Mapping[str, str]) -> list[str]:
    return [table, *(name for name, own in shared.items() if own == table)]


def pooled_order(job: Job, tables: Iterable[str]) -> list[str]:
    """The features in the order in which the dense layers read them: those of hashed tables, and then the others."""
    places, shared = {name: place for place, name in enumerate(job.sharding.output_order)}, job.data.shared
    features = [name for table in tables for name in _features_of(table, shared)]
    return sorted(features, key=lambda name: (shared.get(name, name) in job.data.managed, places.get(name, 0)))


def collection(
    shapes: Mapping[str, tuple[int, int]],
    device: str = "meta",
    weighted: bool = False,
    init_fn: "Callable[[torch.Tensor], torch.Tensor] | None" = None,
    shared: Mapping[str, str] = _NONE_SHARED,
) -> "EmbeddingBagCollection":
    """`shapes` has each table's rows and dim, and `shared` the table of each feature that has none of its own."""
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    check_table_names(shapes)
    for name, (rows, dim) in shapes.items():
        if rows * dim >= _MAX_WEIGHTS:
            raise ConfigError(f"table {name!r} has {rows:,} rows of {dim:,}, more than any memory holds")
    tables = [
        EmbeddingBagConfig(rows, dim, name, feature_names=_features_of(name, shared), init_fn=init_fn)
        for name, (rows, dim) in shapes.items()
    ]
    return EmbeddingBagCollection(tables, weighted, torch.device(device))


def hashed_and_managed(
    shapes: Mapping[str, tuple[int, int]],
    managed: Collection[str],
    device: str = "meta",
    limits: IdLimits | None = None,
    shared: Mapping[str, str] = _NONE_SHARED,
) -> tuple["EmbeddingBagCollection | None", "ManagedCollisionEmbeddingBagCollection | None"]:
    """A collection for each kind of table, or None if there is no table of that kind. Only training needs `limits`."""
    import torch
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
    from torchrec.modules.mc_modules import ManagedCollisionCollection

    hashed = {name: shape for name, shape in shapes.items() if name not in managed}
    raw = {name: shape for name, shape in shapes.items() if name in managed}
    plain = collection(hashed, device, shared=shared) if hashed else None
    if not raw:
        return plain, None
    # A new id's vector comes from `init_fn`.
    tables = collection(
        raw, device, init_fn=partial(torch.nn.init.uniform_, a=-INITIAL_BOUND, b=INITIAL_BOUND), shared=shared
    )
    modules = {name: recplug.DynamicIds(rows, *(limits or {}).get(name, ())) for name, (rows, _) in raw.items()}
    collisions = ManagedCollisionCollection(modules, tables.embedding_bag_configs())
    return plain, ManagedCollisionEmbeddingBagCollection(tables, collisions)
