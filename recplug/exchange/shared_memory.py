"""An all-to-all between the CPU ranks of one host, in memory that all of them have mapped.

A rank packs into a buffer of its own, and its peers unpack straight from there. A message goes like this:

1. The sender takes a buffer that nobody reads, fills it, and writes in its head where each peer's part lies.
2. It notes the buffer's place in its ring, and posts a semaphore for each peer.
3. Each peer waits on its semaphore, reads its part, and posts the buffer's own semaphore to give it back.

As with collectives, all ranks start their messages in one order. They may wait for them in any order, or not at all.

The memory is one sparse memfd, which the ranks open through /proc. It has no name in /dev/shm, so that folder's size
does not limit it, only this user can reach it, and the kernel frees it with the last process, however that ends.
"""

import ctypes
import logging
import mmap
import os
import resource
import time
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from recplug.errors import ConfigError
from recplug.utils import compat, devices, distributed

logger = logging.getLogger("recplug")

_LINE = 64  # bytes of a cache line, which has room for any libc's sem_t
_RING = 1024  # how many messages a rank may be ahead of a peer. A forward waits for all peers, so it is a few
_FIRST_SEGMENT = 2**20
_SMALLEST_BUFFER = 2**16
# A rank yields its core for this long before it sleeps, since waking takes longer than many a wait.
_SPIN_SECONDS = 5e-4
_SLEEP_SECONDS = 0.1  # between two looks at whether a peer still runs

_problems: list[str] = []  # for each collection that could not share memory, the reason


def _libc(name: str, *arguments: type, blocks: bool = False) -> Any:
    """Only a call that blocks gives up the GIL, which another thread might then keep for milliseconds."""
    function = (ctypes.CDLL if blocks else ctypes.PyDLL)(None)[name]
    function.argtypes = ctypes.c_void_p, *arguments
    return function


_sem_init, _madvise = _libc("sem_init", ctypes.c_int, ctypes.c_uint), _libc("madvise", ctypes.c_size_t, ctypes.c_int)
_sem_post, _sem_trywait = _libc("sem_post"), _libc("sem_trywait")
_sem_timedwait = _libc("sem_timedwait", ctypes.c_void_p, blocks=True)


def connect(transport: str, group: dist.ProcessGroup, device: torch.device) -> "SharedMemory | None":
    """The group's memory, or None on all ranks if they have to use the process group. All have to call it alike."""
    on_cpu = devices.kernels_for(device) == "numba" and distributed.is_gloo(group, device)
    if transport != "auto" or group.size() == 1 or not on_cpu or distributed.spans_hosts(group):
        return None
    try:
        return SharedMemory(group)
    except OSError as error:
        if group.rank() == 0 and not _problems:
            logger.warning(
                "The ranks of this host cannot share memory (%s), so recplug sends through the process group, which is "
                "slower. `transport: process_group` chooses that without this warning.",
                error,
            )
        _problems.append(str(error))
        return None


def _check_limits() -> None:
    """Both count the file's holes, so a later, larger step could fail that fits through the process group."""
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        raise OSError("`ulimit -f` limits the size of files")
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        raise OSError("`ulimit -v` limits the address space")


@dataclass(slots=True)
class Buffer:
    """A rank's own part of the file. Its head has a semaphore, the bounds of the parts, its own end and a kind."""

    offset: int
    capacity: int  # with the head
    readers: int = 0  # the ranks that have not given it back


class SharedMemory:
    """One collection's connection to its peers. The constructor raises an OSError on all ranks, or on none."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size, self._pid = group, group.rank(), group.size(), os.getpid()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._head = _LINE + -(-8 * (self.size + 3) // _LINE) * _LINE
        # The file opens with each rank's ring, and then a semaphore for each receiver and sender.
        self._first_semaphore = self.size * _RING * 16
        self._buffers: list[Buffer] = []
        self._segment, self._used = _FIRST_SEGMENT, 0
        self._sent, self._arrived = 0, [0] * self.size
        self._open: weakref.WeakValueDictionary[int, SharedMessage] = weakref.WeakValueDictionary()

        first, self._link = distributed.on_rank_0(self._create, group)
        distributed.all_or_none(lambda: self._join(first), group)
        distributed.all_or_none(self._find_peers, group)

    def _create(self) -> tuple[str, str]:
        """The file's path, and what that links to."""
        name = f"recplug-{uuid.uuid4().hex}"
        if not hasattr(os, "memfd_create"):
            raise OSError("this Python has no os.memfd_create")
        self._keep(os.memfd_create(name))
        os.fchmod(self._file, 0o600)
        os.posix_fallocate(self._file, 0, self._first_semaphore + _LINE * self.size**2)
        return f"/proc/{self._pid}/fd/{self._file}", f"/memfd:{name} (deleted)"

    def _keep(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file).atexit = False

    def _join(self, first: str) -> None:
        """Maps rank 0's file, and notes at the start of this rank's ring where the others can see it in /proc."""
        _check_limits()
        if self.rank:
            if os.readlink(first) != self._link:  # in another namespace, that number is another process's
                raise OSError(f"{first} is not rank 0's memory")
            self._keep(os.open(first, os.O_RDWR))
        self._map()
        for sender in self.peers:
            _sem_init(self._semaphore(self.rank, sender), 1, 0)
        self.words[2 * _RING * self.rank], self.words[2 * _RING * self.rank + 1] = self._pid, self._file

    def _find_peers(self) -> None:
        """Reading a peer's note proves that the two share the memory."""
        self._paths = ["/proc/{}/fd/{}".format(*self.words[2 * _RING * rank :][:2]) for rank in range(self.size)]
        for peer in self.peers:
            if not self._is_running(peer):
                raise OSError(f"rank {peer} cannot be seen through /proc")

    def _is_running(self, peer: int) -> bool:
        try:
            return os.readlink(self._paths[peer]) == self._link
        except OSError:
            return False

    def _map(self) -> None:
        """Maps all that the file has now. An earlier mapping lasts as long as a tensor uses it."""
        size = os.fstat(self._file).st_size
        try:
            self.tensor = torch.from_file(f"/proc/self/fd/{self._file}", shared=True, size=size, dtype=torch.uint8)
        except RuntimeError as error:
            raise OSError(f"cannot map {size:,} bytes of shared memory: {error}") from None
        self.bytes, self._address = self.tensor.numpy(), self.tensor.data_ptr()
        self.words = self.bytes.data.cast("q")
        _madvise(self._address, size, mmap.MADV_DONTDUMP)  # a core dump would fill every hole

    def _semaphore(self, receiver: int, sender: int) -> int:
        return self._address + self._first_semaphore + _LINE * (receiver * self.size + sender)

    def reserve(self, size: int) -> tuple[Buffer, int]:
        """The smallest free buffer that holds that many bytes, and where in the file they start."""
        size, outgrown = max(size + self._head, _SMALLEST_BUFFER), None
        for buffer in self._buffers:
            if size // 4 <= buffer.capacity <= 4 * size:
                while buffer.readers and not _sem_trywait(self._address + buffer.offset):
                    buffer.readers -= 1
                if not buffer.readers and buffer.capacity >= size:
                    return buffer, buffer.offset + self._head
                outgrown = outgrown if buffer.readers else buffer
        if outgrown:
            self._buffers.remove(outgrown)
            _madvise(self._address + outgrown.offset, outgrown.capacity, mmap.MADV_REMOVE)
        buffer = self._allocate(-(-(size + size // 8) // mmap.PAGESIZE) * mmap.PAGESIZE)
        self._buffers = sorted([*self._buffers, buffer], key=lambda each: each.capacity)
        return buffer, buffer.offset + self._head

    def _allocate(self, capacity: int) -> Buffer:
        """Each rank has one segment of the file for every power of two, so ranks allocate without asking each other."""
        while self._used + capacity > self._segment:
            self._segment, self._used = 2 * self._segment, 0
        buffer = Buffer((self.size + self.rank) * self._segment + self._used, capacity)
        try:  # takes the pages now, so that a lack of them is an error here, and no bus error in a kernel
            os.posix_fallocate(self._file, buffer.offset, capacity)
        except OSError as error:
            raise MemoryError(f"no room for {capacity:,} more bytes of shared memory: {error.strerror}") from None
        self._used += capacity
        if buffer.offset + capacity > len(self.bytes):
            self._map()
        _sem_init(self._address + buffer.offset, 1, 0)
        return buffer

    def send(self, buffer: Buffer, start: int, splits: Sequence[int], kind: int) -> "SharedMessage":
        """Sends a filled buffer. From `start` in the file, it has `splits[rank]` bytes for each rank in turn.

        All ranks have to give the same `kind`. Without it, one that is out of step might take a header for ids.
        """
        words, head = self.words, (buffer.offset + _LINE) // 8
        for rank, bound in enumerate(accumulate(splits, initial=start)):
            words[head + rank] = bound
        words[head + self.size + 1], words[head + self.size + 2] = buffer.offset + buffer.capacity, kind
        number, self._sent, buffer.readers = self._sent, self._sent + 1, self.size
        slot = 2 * (_RING * self.rank + number % _RING)
        words[slot], words[slot + 1] = number, buffer.offset
        message = self._open[number] = SharedMessage(self, number, buffer.offset, kind)
        for peer in self.peers:
            _sem_post(self._semaphore(peer, self.rank))
        return message

    def send_copy(self, values: np.ndarray, splits: Sequence[int]) -> "SharedMessage":
        """Sends a flat array, of which `splits[rank]` elements go to each rank in turn."""
        buffer, start = self.reserve(values.nbytes)
        self.bytes[start : start + values.nbytes] = values.view(np.uint8)
        return self.send(buffer, start, [values.itemsize * count for count in splits], -values.dtype.num)

    def receive_up_to(self, number: int) -> None:
        """Hands each peer's buffers to their messages, and gives back at once those of messages that were dropped."""
        for peer in self.peers:
            while (arriving := self._arrived[peer]) <= number:
                if _sem_trywait(self._semaphore(self.rank, peer)):
                    self._wait_for(peer)
                self._arrived[peer] += 1
                slot = 2 * (_RING * peer + arriving % _RING)
                offset = self.words[slot + 1]
                if self.words[slot] != arriving:
                    raise ConfigError(f"over {_RING} exchanges are under way; set `transport: process_group` for that")
                last = (offset + _LINE) // 8 + self.size + 1
                if last >= len(self.words) or self.words[last] > len(self.bytes):
                    self._map()
                if message := self._open.get(arriving):
                    message.buffers[peer] = offset
                else:
                    self.give_back(offset)

    def _wait_for(self, peer: int) -> None:
        semaphore, started = self._semaphore(self.rank, peer), time.perf_counter()
        while time.perf_counter() - started < _SPIN_SECONDS:
            os.sched_yield()
            if not _sem_trywait(semaphore):
                return
        while _sem_timedwait(semaphore, (ctypes.c_long * 2)(*divmod(int(1e9 * (time.time() + _SLEEP_SECONDS)), 10**9))):
            running, waited = self._is_running(peer), time.perf_counter() - started
            if not _sem_trywait(semaphore):  # it may have sent just before it ended
                return
            who = f"rank {dist.get_global_rank(self.group, peer)}"
            if not running:
                raise dist.DistBackendError(f"{who} has ended, or has dropped its model, before it sent its embeddings")
            if waited > compat.timeout_seconds(self.group):
                raise dist.DistBackendError(f"timed out after waiting {waited:.1f} s for {who} to send its embeddings")

    def give_back(self, offset: int) -> None:
        if os.getpid() == self._pid:  # a forked data loader has copies of the messages that were under way
            _sem_post(self._address + offset)


class SharedMessage:
    """One all-to-all. The ranks' buffers stay as they are for as long as this object lives."""

    def __init__(self, memory: SharedMemory, number: int, own_buffer: int, kind: int) -> None:
        self.memory, self._number, self._kind = memory, number, kind
        self.buffers = {memory.rank: own_buffer}  # by rank, the offsets of those that have arrived

    def wait(self, splits: Sequence[int]) -> list[int]:
        """Where in the file each rank's part for this one starts. `splits` has the bytes that each has to have."""
        memory, starts = self.memory, []
        memory.receive_up_to(self._number)
        for rank, size in enumerate(splits):
            head = (self.buffers[rank] + _LINE) // 8
            starts.append(start := memory.words[head + memory.rank])
            sent, kind = memory.words[head + memory.rank + 1] - start, memory.words[head + memory.size + 2]
            if sent != size or kind != self._kind:
                what = f"{sent:,} bytes where {size:,} were due" if kind == self._kind else "another part of a step"
                raise dist.DistBackendError(
                    f"rank {rank} of the group sent {what}; "
                    "every rank has to run the same forwards and backwards, in the same order"
                )
        return starts

    def read(self, splits: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """A copy of the ranks' parts, one after another. `splits` has the elements of each."""
        sizes = [dtype.itemsize * count for count in splits]
        parts = zip(self.wait(sizes), sizes, strict=True)
        return np.concatenate([self.memory.bytes[start : start + size].view(dtype) for start, size in parts])

    def __del__(self) -> None:
        for offset in self.buffers.values():
            self.memory.give_back(offset)
