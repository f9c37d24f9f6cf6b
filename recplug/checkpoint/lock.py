"""One writer for a folder. The lock refuses a second one; it is folder.py's protocol that keeps the data safe.

filelock takes the `flock`. The lease is our own, since filelock's soft locks need a local path and not a URL.
"""

import errno
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recplug.checkpoint.store import Location, Url, write_whole

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK_FILE = "recplug.lock"
HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 30.0
_CANNOT_LOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderBusy(OSError):
    """Another save or job is writing to the folder."""


class WriterLock:
    """`flock` where the file system has it, and else a lease. Any thread may release it."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._file = folder, folder / LOCK_FILE
        self._flocked: BaseFileLock | None = None
        self._heart: threading.Thread | None = None

    def acquire(self) -> None:
        """Makes the folder if need be. Raises `FolderBusy` if a living writer has it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._token, self._released = uuid.uuid4().hex, threading.Event()
        self._usurper: bytes | None = None
        if not (isinstance(self._file, Path) and self._flock(self._file)):
            self._take_lease()
            self._heart = threading.Thread(target=self._beat, name="recplug-lease", daemon=True)
            self._heart.start()

    def check(self) -> None:
        """Raises `FolderBusy` if this writer stood still for so long that another has taken over."""
        if self._usurper:
            raise self._busy(self._usurper)

    def release(self) -> None:
        """Never fails, since a lock that stays behind is taken over. It does nothing if the lock is not held."""
        if self._flocked and self._flocked.is_locked:  # which it is not in a fork, such as a data loader's worker
            with suppress(OSError):
                self._file.unlink()  # filelock would leave it there
            with suppress(OSError):
                self._flocked.release()
        if self._heart:
            heart, self._heart = self._heart, None
            self._released.set()
            heart.join()
            with suppress(OSError):
                if self._is_own(self._read()):
                    self._file.unlink()

    def _flock(self, file: Path) -> bool:
        """False if the file system has no `flock`."""
        from filelock import FileLock, Timeout  # here, so that `recplug --help` does not wait for it

        def sign(descriptor: int) -> None:
            if not (file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())):
                raise Timeout(str(file))  # the last holder has just removed it, which on NFS only renames it
            with suppress(OSError):  # on a full disk, the save may yet make room
                os.ftruncate(descriptor, 0)
                os.write(descriptor, self._record())

        self._flocked = FileLock(file, blocking=False, thread_local=False, fallback_to_soft=False, on_acquired=sign)
        try:
            self._flocked.acquire()
        except Timeout:
            raise self._busy(self._read()) from None
        except OSError as error:
            if error.errno in _CANNOT_LOCK:
                return False
            raise
        return True

    def _take_lease(self) -> None:
        """Watches the holder's record for a heartbeat, so that no two clocks have to agree."""
        seen, since = None, time.monotonic()
        while not self._is_own(found := self._read()):
            if found and seen and found != seen:
                raise self._busy(found)
            if found is None and isinstance(self._file, Url):
                if self._create(self._file):
                    return
            elif not found or has_died(found) or time.monotonic() - since > LEASE_SECONDS:
                self._file.write_bytes(self._record())
                return
            seen = found or seen
            time.sleep(HEARTBEAT_SECONDS / 6)

    def _create(self, file: Url) -> bool:
        """False if another writer came first, which servers report in several ways."""
        try:
            file.write_bytes(self._record(), only_if_new=True)
        except OSError as error:
            if error.errno in _CANNOT_LOCK:  # no conditional writes, so two that start together may both get in
                file.write_bytes(self._record())
            elif isinstance(error, FileExistsError) or file.exists():
                return False
            else:
                raise
        return True

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # the next may get through
                if (found := self._read()) and not self._is_own(found):
                    self._usurper = found
                    return
                write_whole(self._file, self._record())  # since an empty file is free for the taking

    def _read(self) -> bytes | None:
        try:
            return self._file.read_bytes()
        except FileNotFoundError:
            return None

    def _record(self) -> bytes:
        return this_process(token=self._token, heartbeat=time.time())

    def _is_own(self, record: bytes | None) -> bool:
        return _parsed(record).get("token") == self._token

    def _busy(self, record: bytes | None) -> FolderBusy:
        holder = _parsed(record)
        who = f" (process {holder['pid']} on {holder.get('host')})" if "pid" in holder else ""
        return FolderBusy(f"another save or job{who} is writing to {self._folder}")


def this_process(**more: Any) -> bytes:
    """A record for `has_died`."""
    process = {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}
    return json.dumps({"version": 1, **process, **more}).encode()


def has_died(record: bytes) -> bool:
    """True only if that is certain, which it can be only on the same host, and in the same container."""
    process = _parsed(record)
    if not process.get("pid_space") or process["pid_space"] != _pid_space():
        return False
    try:
        os.kill(process["pid"], 0)  # sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _pid_space() -> str | None:
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _parsed(record: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(record or b"{}"))
    except (ValueError, TypeError):
        return {}
