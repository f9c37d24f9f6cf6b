"""The lock, with real processes."""

import errno
import json
import os
import signal
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn

import recplug
from recplug.checkpoint import lock
from recplug.checkpoint.lock import FolderBusy, WriterLock
from recplug.checkpoint.store import Url, children, locate
from tests.checkpoint.s3 import in_environment, s3_server
from tests.checkpoint.training import build
from tests.ranks import on_ranks


@pytest.fixture(scope="module")
def server():
    with s3_server() as (bucket, environment), mock.patch.dict(os.environ, environment):
        yield bucket, environment


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.2)


@pytest.fixture
def url(server, tmp_path):
    return f"{server[0]}/{tmp_path.name}"


@pytest.fixture(params=["local", "s3"])
def folder(request, url, tmp_path):
    return url if request.param == "s3" else str(tmp_path)


@pytest.fixture
def ranks(server):
    return lambda count, function, *args: on_ranks(count, in_environment, server[1], function, *args)


def _save(folder, number):
    model = nn.Linear(2, 3).requires_grad_(False)
    model.weight.fill_(number)
    recplug.save_checkpoint(folder, model, extra={"number": number})


def _load(folder):
    number = recplug.load_checkpoint(folder, model := nn.Linear(2, 3))["number"]
    assert (model.weight == number).all()
    return number


def _refusal(folder):
    with pytest.raises(OSError) as caught:
        recplug.save_checkpoint(folder, build("row_wise")[0])
    return str(caught.value)


def test_a_second_writer_is_refused_by_name_on_every_rank(ranks, folder):
    _save(folder, 1)
    first = WriterLock(locate(folder))
    first.acquire()
    try:
        for message in ranks(2, _refusal, folder):
            assert f"another save or job (process {os.getpid()} on " in message and folder in message
        first.check()
    finally:
        first.release()
    assert _load(folder) == 1
    _save(folder, 2)
    assert _load(folder) == 2


def _save_at_once(folder, rounds, locked):
    """The model is unsharded, so each process is a writer of its own."""
    outcomes = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(lock, "HEARTBEAT_SECONDS", 0.2))
        if not locked:
            stack.enter_context(mock.patch("recplug.checkpoint.save.WriterLock"))
        for index in range(rounds):
            dist.barrier()
            number, failure = 1 + 2 * index + dist.get_rank(), None
            try:
                _save(folder, number)
            except OSError as error:
                failure = str(error)
            dist.barrier()
            outcomes.append((number, failure, _load(folder)))
    return outcomes


@pytest.mark.parametrize("locked", [True, False], ids=["locked", "unlocked"])
def test_two_processes_that_save_in_a_loop_lose_nothing(ranks, folder, locked):
    _save(folder, latest := 0)
    for outcomes in zip(*ranks(2, _save_at_once, folder, 3 if "://" in folder else 30, locked), strict=True):
        saved = [number for number, failure, _ in outcomes if not failure]
        assert all(loaded in (saved or [latest]) for _, _, loaded in outcomes)
        latest = outcomes[0][2]
        if locked:
            assert saved and all("another save or job" in failure for _, failure, _ in outcomes if failure)


def _die_before_the_manifest(folder):
    def die(path):
        if path.name.endswith(".committing"):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch("recplug.checkpoint.folder.sync", die):
        _save(folder, 2)


def _names(folder):
    return [path.name for path in children(locate(folder))]


def test_a_killed_writer_needs_no_person(ranks, folder, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 600)  # not to be waited for on the same host
    _save(folder, 1)
    with pytest.raises(AssertionError, match="died"):
        ranks(1, _die_before_the_manifest, folder)
    assert lock.LOCK_FILE in _names(folder) and _load(folder) == 1
    _save(folder, 3)
    assert _load(folder) == 3 and len(_names(folder)) == 2


def _other_host():
    return json.dumps({"version": 1, "host": "far", "pid": 7, "pid_space": "far", "token": "theirs"}).encode()


def test_a_silent_lease_of_another_host_runs_out(url, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    (locate(url) / lock.LOCK_FILE).write_bytes(_other_host())
    started = time.monotonic()
    _save(url, 1)
    assert time.monotonic() - started > lock.LEASE_SECONDS and _load(url) == 1


def test_a_writer_that_has_lost_its_lease_hears_so_and_leaves_the_new_one(url):
    writer, file = WriterLock(locate(url)), locate(url) / lock.LOCK_FILE
    writer.acquire()
    with pytest.raises(FolderBusy, match="process 7 on far"):
        for _ in range(200):
            file.write_bytes(_other_host())
            time.sleep(0.1)
            writer.check()
    writer.release()
    assert file.read_bytes() == _other_host()


def test_a_local_disk_without_flock_has_a_lease(tmp_path):
    first = WriterLock(tmp_path)
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        first.acquire()
        with pytest.raises(FolderBusy):
            _save(tmp_path, 1)
        first.release()
        _save(tmp_path, 2)
    assert _load(tmp_path) == 2


def _on_conditional_writes(react):
    write = Url.write_bytes
    return mock.patch.object(
        Url, "write_bytes", lambda path, content, only_if_new=False: (react if only_if_new else write)(path, content)
    )


def _s3_error(code):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    return translate_boto_error(ClientError({"Error": {"Code": code, "Message": code}}, "PutObject"))


def test_a_server_without_conditional_writes_still_has_a_lease(url):
    def refuse(path, content):
        with path.driver():
            raise _s3_error("NotImplemented")

    first = WriterLock(locate(url))
    with _on_conditional_writes(refuse):
        first.acquire()
        with pytest.raises(FolderBusy):
            _save(url, 1)
        first.release()
        _save(url, 2)
    assert _load(url) == 2


@pytest.mark.parametrize("code", ["PreconditionFailed", "ConditionalRequestConflict"])
def test_losing_the_race_for_the_lease_is_a_refusal_by_name(url, code):
    first = WriterLock(locate(url))

    def lose(path, content):
        patch.stop()
        first.acquire()
        with path.driver():
            raise _s3_error(code)

    (patch := _on_conditional_writes(lose)).start()
    try:
        with pytest.raises(FolderBusy):
            _save(url, 1)
    finally:
        patch.stop()
        first.release()
