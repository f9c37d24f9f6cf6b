"""`DynamicIds`, and what it does to its table's weights. Once it is sharded, managed_table.py does that.

TorchRec's unsharded collections neither reset a row that has a new id, nor show a collision module its table. So a
hook of torch's, which runs when one of them is given its children, hands each `DynamicIds` its table.
"""

import weakref
import zlib
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrec import JaggedTensor
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from recplug.collisions.dynamic import BaseDynamicIds
from recplug.collisions.id_map import first_vectors
from recplug.embedding.lookup import initial_weights
from recplug.errors import ConfigError
from recplug.utils import compat

_POOL_ROWS = 1024


class DynamicIds(BaseDynamicIds):
    """A collision module for TorchRec's managed collections, whose ids come and go. A step's time follows its batch.

    An id without a row is a zero vector, and trains nothing. `eval()` and a frozen table neither count nor admit ids.
    When a shard is full, the ids that were seen least often for the time since they last were make room.

    Args:
        rows: The table's `num_embeddings`. Each shard keeps one of them for the ids that have none.
        min_count: How often an id has to be seen, over any number of steps, to get a row.
        ttl: The number of training forwards without an id after which it loses its row. With None, there is no limit.

    Raises:
        ConfigError: If an argument is not a positive whole number, or TorchRec's own sharder is given the module.

    Example:
        ids = recplug.DynamicIds(1_000_000, min_count=2, ttl=50_000)
    """

    _table: "_UnshardedTable | None" = None

    def take_table(self, embedding: nn.Module, config: Any) -> None:
        if self._table is not None:
            if self._table.embedding is embedding:
                return
            self._table.lookups.abandoned = self._table.name
        self._table = _UnshardedTable(embedding, config)

    def is_counting(self) -> bool:
        return super().is_counting() and (self._table is None or self._table.embedding.weight.requires_grad)

    @torch.compiler.disable
    def forward(self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True) -> dict[str, JaggedTensor]:
        remapped = super().forward(features)
        if self._table is not None:
            self._table.reset(*self.take_admitted())
        return remapped

    def validate_state(self) -> None:
        super().validate_state()
        if self._table is not None:
            self._table.with_old_state = None


class FirstVectors:
    """The weights with which new ids start. They follow from the table's name and the id, and not from a row or rank.

    Running `init_fn` for each id would be slow, so it fills a pool once, and an id takes each value from another row.
    """

    def __init__(self, name: str, rows: int, dim: int, init_fn: initial_weights.InitFn) -> None:
        self.name, self.rows, self.dim, self._init_fn = name, rows, dim, init_fn

    @cached_property
    def _pool(self) -> Any:
        table: Any = self
        like, seed = torch.empty(0, dtype=torch.float32, device="cpu"), zlib.crc32(self.name.encode())
        pool = initial_weights.fresh_rows(table, self._init_fn, min(self.rows, _POOL_ROWS), like, seed)
        return pool.detach().float().contiguous().numpy()

    def of(self, ids: Tensor) -> Tensor:
        """[ids, dim] fp32, on the host as `ids` are."""
        return torch.from_numpy(first_vectors(self._pool, ids.numpy()))


class _UnshardedTable:
    """Does to an `nn.EmbeddingBag` or `nn.Embedding` what `TableOptimizer.reset_rows` does to a shard."""

    def __init__(self, embedding: Any, config: Any) -> None:
        self.name, self.embedding, self.lookups = config.name, embedding, _Lookups()
        self._first = FirstVectors(config.name, config.num_embeddings, config.embedding_dim, config.init_fn)
        self.with_old_state: Tensor | None = None  # for each row, whether the optimizer has its last owner's state
        embedding.register_forward_hook(self.lookups)
        embedding.weight.data[-1] = 0

    def reset(self, ids: Tensor, rows: Tensor) -> None:
        """Before a lookup. The last row is zeroed each time, since a load or an initialisation may have written it."""
        weight = self.embedding.weight
        with torch.inference_mode(weight.is_inference()):
            weight.data[-1] = 0
        if not len(rows):
            return
        with torch.inference_mode(False), torch.no_grad():
            rows = rows.to(weight.device, copy=True)
            weight.data[rows] = self._first.of(ids).to(weight)
            if weight.grad is not None:
                weight.grad.index_fill_(0, rows, 0)
            for lookup in self.lookups.pending:
                lookup.untrained.append(rows)
            if self.with_old_state is None:
                self.with_old_state = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
            self.with_old_state[rows] = True
        _with_new_ids.add(self)

    def clear_state(self, optimizer: torch.optim.Optimizer) -> None:
        weight = self.embedding.weight
        group = next((each for each in optimizer.param_groups if any(p is weight for p in each["params"])), None)
        if group is None or self.with_old_state is None:
            return
        first = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}  # Adagrad, Rprop
        for name, state in optimizer.state.get(weight, {}).items():
            if isinstance(state, Tensor) and state.shape[:1] == weight.shape[:1]:
                state[self.with_old_state.to(state.device)] = first.get(name, 0)
        self.with_old_state = None
        _with_new_ids.discard(self)


class _GradientFilter:
    """A hook on a lookup's autograd node. It drops the gradient of the last row, and of those with a new id since."""

    def __init__(self) -> None:
        self.untrained: list[Tensor] = []

    def __call__(self, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        if (of_table := gradients[0]) is not None:
            for rows in (-1, *self.untrained):
                of_table[rows] = 0
        return gradients


class _Lookups:
    """A table's forward hook, which gives each lookup a `_GradientFilter`."""

    ends_with_sharding = True  # see compat.has_hooks

    def __init__(self, abandoned: str | None = None) -> None:
        self.abandoned = abandoned  # the table's name, once its module has taken another
        self.pending: weakref.WeakSet[_GradientFilter] = weakref.WeakSet()

    @torch.compiler.disable
    def __call__(self, embedding: nn.Module, args: Any, output: Tensor) -> None:
        if self.abandoned:
            raise ConfigError(f"table {self.abandoned!r} shares its DynamicIds with another table; give each its own")
        if output.grad_fn is not None:
            self.pending.add(lookup := _GradientFilter())
            output.grad_fn.register_hook(lookup)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lookups, (self.abandoned,)


def _bind_tables(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, BaseManagedCollisionEmbeddingCollection) or not (
        modules := compat.collision_modules(parent)
    ):
        return
    holders = getattr(child, "embedding_bags", None) or getattr(child, "embeddings", None)
    if not isinstance(holders, nn.ModuleDict):
        return
    for config in compat.managed_configs(parent):
        module, embedding = modules[config.name], holders[config.name]
        if isinstance(module, DynamicIds) and isinstance(embedding, nn.EmbeddingBag | nn.Embedding):
            module.take_table(embedding, config)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for table in list(_with_new_ids):
        table.clear_state(optimizer)


_with_new_ids: weakref.WeakSet[_UnshardedTable] = weakref.WeakSet()
nn.modules.module.register_module_module_registration_hook(_bind_tables)
register_optimizer_step_pre_hook(_before_step)
