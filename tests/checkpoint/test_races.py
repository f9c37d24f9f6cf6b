"""Two writers with no lock, stepped through the protocol of folder.py one storage operation at a time."""

import itertools
import os
import threading
from pathlib import Path
from unittest import mock

import pytest

from recplug.checkpoint import folder as disk
from recplug.checkpoint.store import Url, locate
from tests.checkpoint.s3 import s3_server


def _save(folder):
    name = disk.new_data_folder(folder)
    (folder / name / "file").write_bytes(b"")
    disk.commit(folder, {"data": name})
    return name


class Writer(threading.Thread):
    def __init__(self, folder):
        super().__init__(daemon=True)
        self.folder, self.is_over, self.outcome = folder, False, None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self._paused.acquire()

    def run(self):
        try:
            self.outcome = _save(self.folder)
        except Exception as error:
            self.outcome = error
        self.is_over = True
        self._paused.release()

    def pause(self):
        self._paused.release()
        self._go.acquire()

    def step(self):
        self._go.release()
        self._paused.acquire()


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    def paused(operation):
        def call(*args, **kwargs):
            if isinstance(writer := threading.current_thread(), Writer):
                writer.pause()
            return operation(*args, **kwargs)

        return call

    methods = itertools.product((Path, Url), ("write_bytes", "read_bytes", "exists", "unlink"))
    for owner, name in *methods, (Path, "replace"), (disk, "children"), (disk, "remove_tree"), (disk, "write_whole"):
        monkeypatch.setattr(owner, name, paused(getattr(owner, name)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def _is_whole(folder):
    return (folder / disk.read_manifest(folder)["data"] / "file").exists()


def _race(folder, first_steps, second_steps, check_each_step):
    """One writer takes some steps, and then the other; then each runs to its end.

    Returns whether the checkpoint stayed whole, and whether each writer was over before it was interrupted.
    """
    old, writers, whole, over = _save(folder), (Writer(folder), Writer(folder)), True, []
    for writer, steps in zip(writers * 2, (first_steps, second_steps, None, None), strict=True):
        for _ in itertools.islice(iter(lambda writer=writer: writer.is_over, True), steps):
            writer.step()
            whole &= not check_each_step or _is_whole(folder)
        whole &= _is_whole(folder)
        over.append(writer.is_over)
    assert all(isinstance(writer.outcome, str | OSError) for writer in writers)
    saved = [writer.outcome for writer in writers if isinstance(writer.outcome, str)]
    assert disk.read_manifest(folder)["data"] in (saved or [old])
    return whole, *over[:2]


def _all_races(root):
    for first_steps in itertools.count():
        for second_steps in itertools.count():
            whole, first_over, second_over = _race(
                root / f"{first_steps}-{second_steps}", first_steps, second_steps, True
            )
            yield whole
            if second_over:
                break
        if first_over:
            return


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    if request.param == "local":
        yield tmp_path
        return
    from fsspec.implementations.memory import MemoryFileSystem

    class Emptied:
        """A listing takes as long as the whole store is large."""

        def __truediv__(self, name):
            MemoryFileSystem.store.clear()
            MemoryFileSystem.pseudo_dirs[:] = [""]
            return locate(f"memory://{name}")

    with mock.patch.multiple(MemoryFileSystem, store={}, pseudo_dirs=[""]):
        yield Emptied()


def test_the_manifest_never_names_deleted_data(root):
    outcomes = list(_all_races(root))
    assert len(outcomes) > 200 and all(outcomes)


def _skip_step_3(monkeypatch):
    for owner in Path, Url:
        monkeypatch.setattr(owner, "exists", lambda path, real=owner.exists: ".writing" in path.name or real(path))


def _skip_step_b(monkeypatch):
    monkeypatch.setattr(disk, "_may_yet_commit", lambda mark: False)


@pytest.mark.parametrize("spoil", [_skip_step_3, _skip_step_b])
def test_the_races_find_a_broken_protocol(root, monkeypatch, spoil):
    spoil(monkeypatch)
    assert not all(_all_races(root))


def _races_on_s3(root):
    """A whole save at each step of another, since requests are too slow for every pair of steps."""
    for steps in itertools.count():
        whole, first_over, _ = _race(root / str(steps), steps, None, False)
        yield whole
        if first_over:
            return


@pytest.mark.soak
def test_races_on_s3(monkeypatch):
    with s3_server() as (bucket, environment), mock.patch.dict(os.environ, environment):
        root = locate(bucket)
        outcomes = list(_races_on_s3(root / "sound"))
        assert len(outcomes) > 10 and all(outcomes)
        _skip_step_b(monkeypatch)
        assert not all(_races_on_s3(root / "broken"))
