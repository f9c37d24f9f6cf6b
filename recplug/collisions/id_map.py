"""A map from int64 ids to the rows of an array, on the host, which knows the order in which its ids were last seen.

The array of entries is the whole state. The hash table, the list of rows by age and the stack of free rows follow from
it, and building them anew changes no later result. Nor does any result depend on the order of the ids in a batch.
Every operation takes time in proportion to its ids, and not to the rows.
"""

import numpy as np
from numpy.typing import NDArray

from recplug.errors import ConfigError
from recplug.kernels.cpu.native import native
from recplug.utils.arrays import INT32_MAX, Ints

# The columns of an entry: its id, the last step that saw it, and how often it was seen. A free row has a count of 0,
# and the step that freed it. Checkpoints depend on these.
ID, STEP, COUNT = range(3)
_OLDER, _NEWER = range(2)  # the columns of the list's links
_SAMPLED_PER_EVICTION = 8
_LOW = 0xFFFFFFFF
INDEX_BYTES = 2 * 8 + 2 * 4 + 4  # for each entry: two slots, two links, and a place in the stack


class IdMap:
    """`entries` is [rows, 3] int64, and is changed in place."""

    def __init__(self, entries: Ints) -> None:
        if (size := len(entries)) > INT32_MAX // 2:
            raise ConfigError(f"DynamicIds cannot keep {size:,} ids in one process; shard the table over more ranks")
        self.entries = entries
        # Open addressing. A slot has 32 bits of the id's hash and its row + 1, so a probe reads no entry in vain.
        self._slots = np.zeros(2 * size + 1, np.int64)
        self._links = np.zeros((size + 1, 2), np.int32)  # a ring, which the last one closes
        self._links[size] = size
        free, taken = np.flatnonzero(entries[:, COUNT] == 0), np.flatnonzero(entries[:, COUNT])
        self._free, self.open = np.empty(size, np.int32), len(free)
        self._free[: self.open] = free[::-1][np.argsort(entries[free[::-1], STEP], kind="stable")]
        _enter(self._slots, self._links, entries, self._by_usefulness(taken))
        # The rows of any later step are listed in the order of its batch.
        self._sorted_until = int(entries[taken, STEP].max(initial=0))

    def __len__(self) -> int:
        return len(self.entries) - self.open

    def find(self, ids: Ints) -> Ints:
        """The row of each id, or -1."""
        _find(self._slots, self.entries, ids, rows := np.empty(len(ids), np.int64))
        return rows

    def see(self, rows: Ints, copies: Ints, step: int) -> None:
        """Counts the ids of these rows, leaving out any -1."""
        _see(self._links, self.entries, rows, copies, step)

    def add(self, ids: Ints, counts: Ints, step: int) -> Ints:
        """Gives free rows to distinct new ids, and returns them."""
        rows = self._free[self.open - len(ids) : self.open][::-1].astype(np.int64)
        self.open -= len(ids)
        self.entries[rows] = np.stack([ids, np.full(len(ids), step), counts], 1)
        _enter(self._slots, self._links, self.entries, rows)
        return rows

    def admit(self, ids: Ints, counts: Ints, step: int, by_age: bool = False) -> tuple[Ints, int]:
        """The row of each of the distinct new `ids`, and the number of ids that had to make room.

        No id that this step has seen makes room. If there is too little, the new ids with the lowest counts get -1.
        With `by_age`, the oldest ids make room, however often they were seen.
        """
        evicted = self.evict(len(ids) - self.open, step - 1, step, by_age)
        if len(ids) <= self.open:
            return self.add(ids, counts, step), evicted
        rows, best = np.full(len(ids), -1), np.argsort(-counts, kind="stable")[: self.open]
        rows[best] = self.add(ids[best], counts[best], step)
        return rows, evicted

    def remove(self, rows: Ints, step: int) -> None:
        """Frees distinct rows. They are the next to be given out, the lowest first."""
        if len(rows):
            _leave(self._slots, self._links, self.entries, rows, step)
            start = self.open
            if start and self.entries[self._free[start - 1], STEP] == step > 0:  # a rebuilt stack would join these
                start = _first_freed_at(self._free, self.entries, start, step)
            self.open += len(rows)
            self._free[start : self.open] = np.sort(np.append(self._free[start : self.open - len(rows)], rows))[::-1]

    def evict(self, count: int, until: int, step: int, by_age: bool = True) -> int:
        """Removes the least useful ids that no step after `until` has seen, at most `count`, and returns how many."""
        if count <= 0:
            return 0
        rows = _oldest(self._links, self.entries, count, until, self._sorted_until)
        if len(rows) > count:  # those that are not evicted stay sorted, so that a huge batch is paid for once
            start = int(np.searchsorted(steps := self.entries[rows, STEP], self._sorted_until, "right"))
            rows[start:], self._sorted_until = self._by_usefulness(rows[start:]), int(steps[-1])
            _put_first(self._links, rows)
        self.remove(rows[:count] if by_age or not len(rows) else self._rarest_for_their_age(rows[:count], step), step)
        return min(len(rows), count)

    def _rarest_for_their_age(self, oldest: Ints, step: int) -> Ints:
        """As many rows as `oldest` has: of these and a sample of all rows, those with the lowest count over age.

        By age alone, a stream of ids that come once would push out the frequent ones. The sample follows from the step.
        """
        draws = np.random.PCG64(step).random_raw(_SAMPLED_PER_EVICTION * len(oldest))
        rows = np.sort(np.append(oldest, (draws % np.uint64(len(self.entries))).astype(np.int64)))
        own = self.entries.take(rows, axis=0)
        may_go = (own[:, COUNT] > 0) & (own[:, STEP] < step) & (np.diff(rows, prepend=-1) > 0)
        rows, worth = rows[may_go], own[:, COUNT][may_go] / (step - own[:, STEP][may_go])
        bound = np.partition(worth, len(oldest) - 1)[len(oldest) - 1]
        return np.append(rows[worth < bound], rows[worth == bound])[: len(oldest)]

    def _by_usefulness(self, rows: Ints) -> Ints:
        """First the ids that were seen longest ago, and among those the rarest."""
        own = self.entries[rows]
        return rows[np.lexsort((own[:, ID], own[:, COUNT], own[:, STEP]))]


def first_vectors(pool: NDArray[np.float32], ids: Ints) -> NDArray[np.float32]:
    """[ids, dim]: in each column, the value of a row of `pool` that depends on the id and the column alone."""
    _mix_rows(pool, ids, vectors := np.empty((len(ids), pool.shape[1]), np.float32))
    return vectors


@native
def _hash(value: int) -> int:
    """32 bits, by the constants of SplitMix64. They are independent of the hash that chooses an id's rank."""
    value = (value ^ (value >> 30 & (1 << 34) - 1)) * -0x40A7B892E31B1A47
    value = (value ^ (value >> 27 & (1 << 37) - 1)) * -0x6B2FB644ECCEEE15
    return value >> 32 & _LOW


@native
def _next(slots: Ints, place: int) -> int:
    return place + 1 if place + 1 < len(slots) else 0


@native
def _unlink(links: Ints, row: int) -> None:
    older, newer = links[row, _OLDER], links[row, _NEWER]
    links[older, _NEWER], links[newer, _OLDER] = newer, older


@native
def _link_as_newest(links: Ints, row: int) -> None:
    end = len(links) - 1
    links[row, _OLDER], links[row, _NEWER] = links[end, _OLDER], end
    links[links[end, _OLDER], _NEWER] = row
    links[end, _OLDER] = row


@native
def _find(slots: Ints, entries: Ints, ids: Ints, rows: Ints) -> None:
    for index in range(len(ids)):
        tag, row = _hash(ids[index]), -1
        place = tag * len(slots) >> 32
        while slots[place]:
            if slots[place] >> 32 & _LOW == tag and entries[(slots[place] & _LOW) - 1, ID] == ids[index]:
                row = (slots[place] & _LOW) - 1
                break
            place = _next(slots, place)
        rows[index] = row


@native
def _see(links: Ints, entries: Ints, rows: Ints, copies: Ints, step: int) -> None:
    for index in range(len(rows)):
        row = rows[index]
        if row >= 0:
            entries[row, COUNT] += copies[index]
            if entries[row, STEP] != step:
                entries[row, STEP] = step
                _unlink(links, row)
                _link_as_newest(links, row)


@native
def _put_first(links: Ints, rows: Ints) -> None:
    end = len(links) - 1
    for index in range(len(rows) - 1, -1, -1):
        row = rows[index]
        _unlink(links, row)
        links[row, _OLDER], links[row, _NEWER] = end, links[end, _NEWER]
        links[links[end, _NEWER], _OLDER] = row
        links[end, _NEWER] = row


@native
def _enter(slots: Ints, links: Ints, entries: Ints, rows: Ints) -> None:
    for index in range(len(rows)):
        tag = _hash(entries[rows[index], ID])
        place = tag * len(slots) >> 32
        while slots[place]:
            place = _next(slots, place)
        slots[place] = tag << 32 | rows[index] + 1
        _link_as_newest(links, rows[index])


@native
def _leave(slots: Ints, links: Ints, entries: Ints, rows: Ints, step: int) -> None:
    """The slots after a freed one move back if their probes have passed it, so that no tombstones pile up."""
    for index in range(len(rows)):
        row = rows[index]
        hole = _hash(entries[row, ID]) * len(slots) >> 32
        while slots[hole] & _LOW != row + 1:
            hole = _next(slots, hole)
        place = _next(slots, hole)
        while slots[place]:
            home = (slots[place] >> 32 & _LOW) * len(slots) >> 32
            if not (hole < home <= place if hole < place else home > hole or home <= place):
                slots[hole], hole = slots[place], place
            place = _next(slots, place)
        slots[hole] = 0
        _unlink(links, row)
        entries[row, ID], entries[row, STEP], entries[row, COUNT] = 0, step, 0


@native
def _first_freed_at(free: Ints, entries: Ints, top: int, step: int) -> int:
    while top and entries[free[top - 1], STEP] == step:
        top -= 1
    return top


@native(allocates=True)
def _oldest(links: Ints, entries: Ints, count: int, until: int, sorted_until: int) -> Ints:
    """It goes on past `count` to the end of a step whose rows are in no order."""
    end, rows, found, step = len(links) - 1, np.empty(1024, np.int64), 0, -1
    row = links[end, _NEWER]
    while row != end and entries[row, STEP] <= until:
        if found >= count and (entries[row, STEP] != step or step <= sorted_until):
            break
        if found == len(rows):
            shorter, rows = rows, np.empty(2 * found, np.int64)
            for index in range(found):
                rows[index] = shorter[index]
        rows[found], step = row, entries[row, STEP]
        found, row = found + 1, links[row, _NEWER]
    return rows[:found]


@native
def _mix_rows(pool: NDArray[np.float32], ids: Ints, vectors: NDArray[np.float32]) -> None:
    for index in range(len(ids)):
        seed = _hash(ids[index]) << 32 | _hash(~ids[index])
        for column in range(pool.shape[1]):
            vectors[index, column] = pool[_hash(seed + column) * len(pool) >> 32, column]
