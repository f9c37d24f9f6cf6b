"""Where checkpoints and jobs are kept: a local `Path`, or a `Url` with the same methods. It imports no torch.

`Url` is not universal_pathlib's `UPath`, whose `unlink` takes `run[1]/file` for a pattern and deletes `run1/file`, and
whose `mkdir` makes a bucket of a misspelt name.
"""

import errno
import inspect
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, total_ordering
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from recplug.errors import ConfigError, InputError, quote
from recplug.utils.drafts import Draft

_SCHEME = r"(?:[a-z][a-z0-9+.-]*::)*([a-z][a-z0-9+.-]+)"
_URL = re.compile(_SCHEME + "://", re.IGNORECASE)
_FLATTENED_URL = re.compile(_SCHEME + ":/", re.IGNORECASE)  # what `Path` makes of one
# `host:22/a@b` has a port and no password. S3 has no ports, and its secret keys may have a slash anywhere.
_PASSWORD = re.compile(r"(?:(?<=s3://)|(?<=s3a://)|(?<=://)(?![^/:@]*:\d*/))[^/:@]*:((?:(?!://).)*)@")
_QUERY = re.compile(r"\?(\w[\w-]*=.*)")

_LEAST_SILENCE_SECONDS = 5.0  # a first request also has to connect


class _Store:
    """The file system behind a URL. Each process opens it at first use, so that all ranks can hear of a failure."""

    def __init__(self, url: str, silence_limit: float = 0) -> None:
        self.url, self.silence_limit = url, silence_limit
        self._answered_at = self._failing_since = self._failed_at = float("-inf")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Store, (self.url, self.silence_limit)

    def call(self, request: Callable[..., Any], is_remote: bool, *args: Any, **kwargs: Any) -> Any:
        """Waits as long as the store answers any request, so that a large transfer may take any time."""
        limit, started, probe = self.silence_limit, time.monotonic(), None
        answer = self._start(partial(request, *args, **kwargs), is_remote)
        while True:
            futures.wait([answer], limit / 20)
            if answer.done() and _is_answer(answer.exception()):
                return answer.result()
            # The silence goes on from one failed request to the next, or each step of a clean-up would wait anew.
            since = min(started, self._failing_since) if started - self._failed_at < limit else started
            silence = (now := time.monotonic()) - max(since, self._answered_at)
            if answer.done() or silence > limit:
                self._failing_since, self._failed_at = now - silence, now
                if silence > limit:
                    raise TimeoutError(errno.ETIMEDOUT, f"the store has not answered for {silence:.0f} s")
                return answer.result()
            if silence > limit / 3 and (probe is None or probe.done()):
                fs, root = self.opened
                probe = self._start(partial(fs.info, f"{root}/recplug.probe"), is_remote=True)

    def _start(self, request: Callable[[], Any], is_remote: bool) -> futures.Future[Any]:
        """On a thread that the process does not wait for, since a driver's call cannot be cancelled."""
        answer = futures.Future[Any]()

        def run() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)
            if is_remote and _is_answer(answer.exception()):
                self._answered_at = time.monotonic()

        threading.Thread(target=run, name="recplug-request", daemon=True).start()
        return answer

    @cached_property
    def opened(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs
        from fsspec.implementations.cached import CachingFileSystem

        try:
            fs, root = url_to_fs(self.url, skip_instance_cache=True)
        except ImportError as error:
            advice = "; pip install 'recplug[s3]'" if "s3" in str(error).lower() else ""
            raise OSError(f"its fsspec driver is missing: {error}{advice}") from None
        if _QUERY.search(root) or any(f":{secret}@" in root for secret in _PASSWORD.findall(self.url)):
            raise OSError("its driver takes no credentials or ?options from a URL; put them in the environment")
        for layer in _layers(fs):
            if isinstance(layer, CachingFileSystem):
                raise OSError("a cache would hide what other processes write there; give the URL without it")
            layer.dircache.use_listings_cache = False  # for the same reason
        if not _is_object_store(fs) and re.search(r"[*?[]", root + getattr(fs, "path", "")):
            raise OSError("its driver would take *, ? or [ for a pattern when it renames a file; choose another name")
        return fs, root.rstrip("/")


def _is_answer(error: BaseException | None) -> bool:
    return error is None or isinstance(error, FileNotFoundError | FileExistsError | PermissionError)


class _Watched:
    """A file system or an open file, whose methods go through `_Store.call`."""

    def __init__(self, target: Any, store: _Store) -> None:
        self._target, self._store = target, store

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        is_remote = name not in ("open", "write", "close")  # which may touch only a buffer, and so prove nothing
        return partial(self._store.call, value, is_remote) if inspect.isroutine(value) else value


@total_ordering
@dataclass(frozen=True, repr=False)
class Url:
    """A file or folder of an fsspec file system. It prints without credentials, and fails only with `OSError`."""

    _text: str
    _store: _Store = field(compare=False)
    _below: str = ""

    def __str__(self) -> str:
        return self._text + self._below

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __lt__(self, other: "Url") -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: str) -> "Url":
        return replace(self, _below=f"{self._below}/{name}")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        """Undoes a `/`."""
        return replace(self, _below=self._below[: self._below.rindex("/")])

    @contextmanager
    def driver(self) -> Iterator[tuple[Any, str]]:
        """The file system, and this path on it."""
        try:
            fs, root = self._store.opened
            yield self._watched(fs), root + self._below
        except FileNotFoundError as error:
            cause = "its bucket does not exist" if "bucket does not" in str(error) else os.strerror(errno.ENOENT)
            raise FileNotFoundError(errno.ENOENT, cause, str(self)) from None
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self)) from None
        except Exception as error:  # drivers raise their own kinds, whose text may quote the URL
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            for secret in filter(None, _PASSWORD.findall(self._store.url) + _QUERY.findall(self._store.url)):
                cause = cause.replace(secret, "***").replace(unquote(secret), "***")
            raise OSError(getattr(error, "errno", None) or errno.EIO, cause, str(self)) from None

    @contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        with self.driver() as (fs, path), closing(self._watched(fs.open(path, mode))) as file:
            yield file

    def _watched(self, target: Any) -> Any:
        return _Watched(target, self._store) if self._store.silence_limit else target

    def limit_silence(self, job_timeout_seconds: float) -> None:
        """Makes requests fail once the store has answered none for a third of the timeout. Drivers retry for minutes.

        The rest of the time is for cleaning up, and for ending the ranks.
        """
        self._store.silence_limit = max(job_timeout_seconds / 3, _LEAST_SILENCE_SECONDS)

    def read_bytes(self) -> bytes:
        with self.driver() as (fs, path):
            return fs.cat_file(path)

    def write_bytes(self, content: bytes, only_if_new: bool = False) -> None:
        with self.driver() as (fs, path):
            fs.pipe_file(path, content, mode="create" if only_if_new else "overwrite")

    def exists(self) -> bool:
        with suppress(FileNotFoundError), self.driver() as (fs, path):
            fs.info(path)  # fsspec's `exists` takes any failure for a no
            return True
        return False

    def iterdir(self) -> Iterator["Url"]:
        """An object store has no empty folders, so a missing one counts as empty."""
        entries: list[str] = []
        with suppress(FileNotFoundError), self.driver() as (fs, path):
            entries = [each.rstrip("/") for each in fs.ls(path, detail=False) if each.rstrip("/") != path]
        return (self / entry.rpartition("/")[2] for entry in entries)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with self.driver() as (fs, path):
            if not _is_object_store(fs):  # where it would make a bucket of any misspelt name
                fs.makedirs(path, exist_ok=True)

    def rmdir(self) -> None:
        with self.driver() as (fs, path):
            if not _is_object_store(fs):
                fs.rmdir(path)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self.driver() as (fs, path):
            fs.rm_file(path)


Location = Path | Url


def _layers(fs: Any) -> list[Any]:
    """A chained URL's file systems, the outermost first."""
    return [fs, *_layers(fs.fs)] if hasattr(getattr(fs, "fs", None), "dircache") else [fs]


def _is_object_store(fs: Any) -> bool:
    """Whether a file appears whole when it is closed, and needs no folder."""
    fs = _layers(fs)[-1]
    names = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
    return bool(names & {"s3", "gs", "abfs", "oss", "oci"})


def locate(given: "str | os.PathLike[str] | Url") -> Location:
    """Text that starts with `scheme://` is a URL. Any other is a local path, whatever characters it has."""
    if isinstance(given, Url):
        return given
    text = os.fspath(given)
    if text.startswith(("file://", "local://")):
        return Path(text.partition("://")[2])
    if _URL.match(text):
        return Url(_QUERY.sub("", _PASSWORD.sub("", text)).rstrip("/"), _Store(text))
    if flattened := _FLATTENED_URL.match(text):
        from fsspec import available_protocols

        if (scheme := flattened[1]) in available_protocols():
            raise ConfigError(
                f"a path that starts with {scheme}:/ is a URL that has lost a slash, as it does in a pathlib.Path; "
                f"pass the string {scheme}://..., or an absolute path for a local folder of that name"
            )
    return Path(text)


def inside(folder: Location, name: str) -> Location:
    """For a name that a checkpoint's own files give, which must not lead a load to any other folder."""
    if name.startswith("/") or ".." in re.split(r"[/\\]", name):
        raise InputError(f"checkpoint {folder} is damaged: it names {quote(name)}, which is outside its folder")
    return folder / name


def children(folder: Location) -> list[Location]:
    """In order of their names, and none if there is no such folder."""
    try:
        return [folder / name for name in sorted(path.name for path in folder.iterdir())]
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    with suppress(FileNotFoundError), folder.driver() as (fs, path):
        for name in fs.find(path):  # `rm` would take the path for a pattern
            with suppress(FileNotFoundError):
                fs.rm_file(name)
        if not _is_object_store(fs):
            for name in sorted({path, *fs.find(path, withdirs=True)}, reverse=True):
                with suppress(FileNotFoundError):
                    fs.rmdir(name)


def size_of(file: Location) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    with file.driver() as (fs, path):
        return fs.size(path)


def read_range(file: Location, start: int, stop: int) -> bytes:
    """One request for exactly these bytes. An open file of a driver would read far ahead."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            opened.seek(start)
            return opened.read(stop - start)
    with file.driver() as (fs, path):
        return fs.cat_file(path, start=start, end=stop)


def write_whole(target: Location, content: bytes) -> None:
    """Readers find the old content or the new, even after a kill."""
    if isinstance(target, Path):
        with Draft(target) as draft:
            draft.write_bytes(content)
        return
    with target.driver() as (fs, path):
        if _is_object_store(fs):
            fs.pipe_file(path, content)
        else:
            fs.pipe_file(draft_path := f"{path}.{os.urandom(8).hex()}.tmp", content)
            fs.mv(draft_path, path)


def sync(path: Location) -> None:
    """Puts a local file or folder on disk. A remote store has done so once the file is closed."""
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
