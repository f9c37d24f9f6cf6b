"""The state of `DynamicIds`, and the rules by which ids gain and lose their rows. It knows nothing of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionModule

from recplug.collisions.id_map import COUNT, ID, STEP, IdMap
from recplug.errors import ConfigError, InputError
from recplug.utils import compat
from recplug.utils.arrays import Ints

# The keys in a state dict, which end in the version of their layout.
HELD, WAITING = "held_v1", "waiting_v1"
WAITING_PER_ROW = 4
_by_recplug = ContextVar("recplug shards", default=False)


@contextmanager
def sharded_by_recplug() -> Iterator[None]:
    token = _by_recplug.set(True)
    try:
        yield
    finally:
        _by_recplug.reset(token)


class BaseDynamicIds(ManagedCollisionModule):
    """A whole table's ids, or a shard's. Its last row serves the ids that have none, and is kept at zero.

    Its buffers stay on the host. They have a part for each row, so TorchRec shards them with the table: `HELD` is
    [rows, 3], the entries of id_map.py, and `WAITING` is [rows, WAITING_PER_ROW, 3], those of the ids below
    `min_count`. With a `min_count` of 1 there is none.
    """

    def __init__(self, rows: int, min_count: int = 1, ttl: int | None = None) -> None:
        for name, value, least in ("rows", rows, 2), ("min_count", min_count, 1), ("ttl", 1 if ttl is None else ttl, 1):
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
                raise ConfigError(f"DynamicIds needs a whole number of at least {least} for `{name}`, not {value!r}")
        self.rows, self.min_count, self.ttl = int(rows), int(min_count), ttl and int(ttl)
        with torch.inference_mode(False):
            super().__init__(torch.device("cpu"), [0, self.rows])
            # NumPy's zeros take no memory until they are written, and those of a model that is to be sharded never are.
            self.register_buffer(HELD, torch.from_numpy(np.zeros((rows, 3), np.int64)))
            if min_count > 1:
                self.register_buffer(WAITING, torch.from_numpy(np.zeros((rows, WAITING_PER_ROW, 3), np.int64)))
        self.first_row, self.is_shard = 0, False
        self.evictions = 0  # the ids that have lost their row since it was built
        self._maps: dict[str, tuple[Any, IdMap]] = {}
        self._admitted = np.empty(0, np.int64)

    @property
    def entries(self) -> Tensor:
        return getattr(self, HELD)

    @property
    def waiting(self) -> Tensor:
        """[ids, 3]"""
        return getattr(self, WAITING, self.entries[:0]).view(-1, 3)

    @property
    def segments(self) -> Tensor:
        return getattr(self, compat.SEGMENTS)

    @property
    def steps(self) -> Tensor:
        """[1]: the training forwards so far."""
        return getattr(self, compat.STEPS)

    def set_segments(self, bounds: list[int]) -> None:
        self.segments.fill_(-1)[: len(bounds)] = torch.tensor(bounds, device="cpu")

    def _map(self, key: str) -> IdMap:
        """It is built anew whenever torch has written to the buffer, as any kind of load does."""
        buffer = getattr(self, key)
        version = compat.version_of(buffer)
        if key not in self._maps or self._maps[key][0] != version:
            self._maps[key] = version, IdMap(buffer.numpy()[:-1] if key == HELD else buffer.numpy().reshape(-1, 3))
        return self._maps[key][1]

    def rows_of(self, ids: Tensor, counts: bool, copies: Tensor | None = None) -> Tensor:
        """The rows of `ids` in this shard, on their device. Both are [ids] int64.

        With `counts` this is a training forward, in which each id stands for as many as `copies` says.
        """
        held, own = self._map(HELD), _on_host(ids)
        rows = held.find(own)
        if counts:
            self._train(held, own, rows, np.ones_like(own) if copies is None else _on_host(copies))
        rows[rows < 0] = self.rows - 1
        return torch.from_numpy(rows).to(ids.device)

    def _train(self, held: IdMap, ids: Ints, rows: Ints, copies: Ints) -> None:
        """Counts and admits ids, writing the new ones' rows into `rows`, and then drops the stale ones."""
        step = int(self.steps.add_(1))
        held.see(rows, copies, step)
        if len(missed := np.flatnonzero(rows < 0)):
            new, inverse = np.unique(ids[missed], return_inverse=True)
            given = self._admit(held, new, np.bincount(inverse, copies[missed]).astype(np.int64), step)
            rows[missed], given = given[inverse], given[given >= 0]
            self._admitted = np.union1d(self._admitted, given) if len(self._admitted) else given
        if self.ttl is not None:
            self.evictions += held.evict(self.rows, step - self.ttl, step)

    def _admit(self, held: IdMap, ids: Ints, counts: Ints, step: int) -> Ints:
        """The row of each of these distinct ids, or -1 for one that has to wait."""
        if self.min_count == 1:
            rows, evictions = held.admit(ids, counts, step)
        else:
            waiting, rows = self._map(WAITING), np.full(len(ids), -1)
            waiting.see(places := waiting.find(ids), counts, step)
            waits = places >= 0
            counts[waits] = waiting.entries[places[waits], COUNT]
            ready = counts >= self.min_count
            rows[ready], evictions = held.admit(ids[ready], counts[ready], step)
            waiting.remove(places[waits & (rows >= 0)], step)
            first_seen = ~waits & (rows < 0)
            waiting.admit(ids[first_seen], counts[first_seen], step, by_age=True)
        self.evictions += evictions
        return rows

    def rescale_ages(self, old: int, new: int) -> None:
        """For a loop whose steps had `old` forwards each and now have `new`: every id keeps its age in whole steps."""
        now = int(self.steps)
        self.steps.fill_(-(-now // old) * new)
        for entries in (self.entries, self.waiting):
            entries[:, STEP] = self.steps - (now - entries[:, STEP]) // old * new

    def take_admitted(self) -> tuple[Tensor, Tensor]:
        """The ids that have been given a row since the last call, and those rows of this shard, on the host."""
        rows, self._admitted = self._admitted, self._admitted[:0]
        return torch.from_numpy(self.entries.numpy()[rows, ID]), torch.from_numpy(rows)

    def held(self, start: int = 0, stop: int | None = None) -> tuple[Tensor, Tensor]:
        """Every id in this range of the rows here, and its row in the whole table: [ids] int64, on the host."""
        rows = self.entries[start:stop, COUNT].nonzero()[:, 0] + start
        return self.entries[rows, ID], rows + self.first_row

    def serve(self, came_ids: Tensor, went_ids: Tensor) -> Tensor:
        """Drops `went_ids`, and returns a row for each of `came_ids`, which keeps any that it has. It writes no weight.

        Raises:
            InputError: If the ids do not fit. Nothing has changed then.
        """
        if self.is_shard:
            raise ConfigError("only an unsharded DynamicIds can be given its ids")
        held, came, step = self._map(HELD), _on_host(came_ids), int(self.steps)
        rows, gone = held.find(came), held.find(_on_host(went_ids))
        new, gone = np.unique(came[rows < 0]), np.setdiff1d(gone[gone >= 0], rows)
        if (needed := len(held) - len(gone) + len(new)) >= self.rows:
            raise InputError(f"{needed:,} ids need DynamicIds of {needed + 1:,} rows, and this one has {self.rows:,}")
        held.remove(gone, step)
        held.add(new, np.ones_like(new), step)
        return torch.from_numpy(held.find(came))

    def preprocess(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        return features

    def profile(self, features: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        if self.is_counting():
            self.rows_of(torch.cat([each.values() for each in features.values()]), True)
        return features

    def remap(self, features: dict[str, JaggedTensor], *_: Any, **__: Any) -> dict[str, JaggedTensor]:
        return self._remapped(features, False)

    @torch.compiler.disable
    def forward(self, features: dict[str, JaggedTensor], mutate_miss_lengths: bool = True) -> dict[str, JaggedTensor]:
        return self._remapped(features, self.is_counting())

    def is_counting(self) -> bool:
        """In a backward, an activation checkpoint repeats a forward whose ids have been counted."""
        return self.training and compat.current_backward() < 0

    def _remapped(self, features: dict[str, JaggedTensor], counts: bool) -> dict[str, JaggedTensor]:
        ids = [each.values() for each in features.values()]
        rows = (self.rows_of(torch.cat(ids), counts) + self.first_row).split([len(each) for each in ids])
        return {
            name: JaggedTensor(own, each.weights_or_none(), each.lengths(), each.offsets())
            for (name, each), own in zip(features.items(), rows, strict=True)
        }

    def evict(self) -> Tensor | None:
        """The rows that have a new id, for a caller that looks them up in a table of its own."""
        rows = self.take_admitted()[1]
        return rows + self.first_row if len(rows) else None

    def output_size(self) -> int:
        return self.rows

    def input_size(self) -> int:
        return 2**63 - 1

    def buckets(self) -> int:
        return 1

    def open_slots(self) -> Tensor:
        return torch.tensor([self._map(HELD).open], device="cpu")

    def validate_state(self) -> None:
        """Runs after a load. A shard keeps the segments that it was given, which tell whether its ids have to move."""
        self._maps, self._admitted = {}, self._admitted[:0]
        for name, buffer in self.named_buffers():  # load_state_dict(assign=True) may have brought any kind
            setattr(self, name, buffer.cpu().contiguous())
        if not self.is_shard:
            self.set_segments([0, self.rows])

    def rebuild_with_output_id_range(
        self, output_id_range: tuple[int, int], output_segments: list[int], device: torch.device | None = None
    ) -> Self:
        if not _by_recplug.get():
            raise ConfigError(
                "TorchRec's own sharder would train the row of ids that have none, so it cannot take DynamicIds. Use "
                "recplug.shard or recplug.sharders, and keep modules that need TorchRec's in another collection"
            )
        shard = type(self)(output_id_range[1] - output_id_range[0], self.min_count, self.ttl)
        shard.first_row, shard.is_shard = output_id_range[0], True
        return shard.train(self.training)

    def _apply(self, *_: Any, **__: Any) -> Self:
        """`to`, `cuda` and `to_empty` leave the buffers as they are."""
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """It also takes the state that an MCH module of its size, or one with another `min_count`, has saved."""
        saved = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if not self.is_shard and compat.MCH_IDS in saved and compat.shape_of(saved[compat.MCH_IDS]) == (self.rows,):
            entries, rows = entries_of_mch(saved)
            state[prefix + HELD] = torch.zeros_like(self.entries).index_copy(0, rows, entries)
            for key in saved.keys() - {compat.SEGMENTS, compat.STEPS}:
                del state[prefix + key]
        if self.min_count == 1:
            state.pop(prefix + WAITING, None)
        elif prefix + HELD in state and WAITING not in saved:
            state[prefix + WAITING] = torch.zeros_like(getattr(self, WAITING))
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_maps": {}}

    def extra_repr(self) -> str:
        return f"rows={self.rows}, min_count={self.min_count}, ttl={self.ttl}"


def entries_of_mch(saved: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The [ids, 3] entries of the ids in an MCH module's slots, and their rows. Their `ttl` starts anew."""
    ids = saved[compat.MCH_IDS].cpu()
    entries = ids.new_ones(len(ids), 3)
    entries[:, ID], entries[:, STEP] = ids, int(saved[compat.STEPS])
    if compat.MCH_COUNTS in saved:
        entries[:, COUNT] = saved[compat.MCH_COUNTS].clamp(min=1)
    taken = ids != compat.MCH_EMPTY
    return entries[taken], saved[compat.MCH_ROWS].cpu()[taken]


def _on_host(values: Tensor) -> Ints:
    return np.ascontiguousarray(values.cpu().numpy(), np.int64)
