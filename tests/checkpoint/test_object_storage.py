"""Checkpoints at URLs."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import recplug
from recplug.app.cli.start import prepare
from recplug.checkpoint import reader, store
from recplug.checkpoint.store import locate
from recplug.checkpoint.writer import DataWriter
from tests.checkpoint.s3 import in_environment, s3_server
from tests.checkpoint.training import build, step, whole
from tests.embedding.twins import T
from tests.ranks import on_ranks


@pytest.fixture(scope="module")
def server():
    with s3_server() as (bucket, environment), mock.patch.dict(os.environ, environment):
        yield bucket, environment


@pytest.fixture(autouse=True)
def s3(server):
    return fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def url(server, tmp_path):
    return f"{server[0]}/{tmp_path.name}"


@pytest.fixture
def ranks(server):
    return lambda count, function, *args: on_ranks(count, in_environment, server[1], function, *args)


def _train_and_save(folder, asynchronous=False, number=1):
    """Returns the weights one step after the save, which depend on both optimizers' state."""
    model, optimizer = build("row_wise")
    step(model, optimizer, number)
    saved = recplug.save_checkpoint(folder, model, optimizer, extra={"number": number}, asynchronous=asynchronous)
    step(model, optimizer, 0)
    if saved:
        saved.result()
    return whole(model)


def _load_and_train(folder, sharding="row_wise"):
    model, optimizer = build(sharding, seed=1)
    number = recplug.load_checkpoint(folder, model, optimizer)["number"]
    step(model, optimizer, 0)
    return number, whole(model)


def _failure(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


@pytest.mark.parametrize(("asynchronous", "name"), [(False, "run[1]"), (True, "a*b ?é")])
def test_s3_resumes_under_another_plan_and_keeps_one_checkpoint(ranks, s3, url, asynchronous, name):
    folder = f"{url}/{name}"
    s3.pipe_file(neighbour := f"{url}/run1/recplug-{'0' * 32}/kept", b"")
    ranks(2, _train_and_save, folder, asynchronous, 1)
    expected, _ = ranks(2, _train_and_save, folder, asynchronous, 2)
    for count, sharding in (2, "row_wise"), (2, "table_wise"), (1, "table_wise"):
        for number, weights in ranks(count, _load_and_train, folder, sharding):
            assert number == 2
            torch.testing.assert_close(weights, expected)
    data = json.loads(s3.cat_file(f"{folder}/checkpoint.json"))["data"]
    files = [f"{data}/{each}" for each in (".metadata", "__0_0.distcp", "__1_0.distcp", "state.pt")]
    assert [key.partition(f"{name}/")[2] for key in s3.find(folder)] == ["checkpoint.json", *files]
    assert s3.exists(neighbour)


def _through_a_plain_folder(folder):
    saved, model = build("row_wise")[0], build("table_wise", seed=1)[0]
    dcp.save({"model": saved.state_dict(), "step": 7}, checkpoint_id=folder)
    assert recplug.load_checkpoint(folder, model, weights_only=True, output_order=["a", "b"]) == {"step": 7}
    torch.testing.assert_close(whole(model), whole(saved), rtol=0, atol=0)


def test_a_plain_folder_on_s3(ranks, url):
    ranks(2, _through_a_plain_folder, url)


def test_a_file_goes_up_in_parts_of_the_configured_size(s3, url):
    saved, model = nn.Embedding(3 << 10, 1 << 10), nn.Embedding(3 << 10, 1 << 10)
    with mock.patch.dict(fsspec.config.conf, s3={"default_block_size": 5 << 20, "fixed_upload_size": True}):
        recplug.save_checkpoint(url, saved)
        recplug.load_checkpoint(url, model)
    assert torch.equal(model.weight, saved.weight)
    [file] = s3.glob(f"{url}/*/*.distcp")
    assert s3.info(file)["ETag"].endswith('-3"')  # 12 MiB


def _bytes_fetched(folder, temporary_bytes):
    """By each rank, as S3 reports them, for a table of 2 MiB and as much optimizer state, in chunks of 256 KiB."""
    from aiobotocore.client import AioBaseClient

    tables, fetched, call = [T("t", dim=64, rows=8192)], [], AioBaseClient._make_api_call
    saved, model = build("table_wise", tables=tables)[0], build("row_wise", seed=1, tables=tables)[0]
    with mock.patch("recplug.checkpoint.ranks.CHUNK_BYTES", 1 << 18):
        recplug.save_checkpoint(folder, saved)

    async def counted(client, operation, arguments):
        response = await call(client, operation, arguments)
        fetched.append(response["ContentLength"] if operation == "GetObject" else 0)
        return response

    with (
        mock.patch.object(AioBaseClient, "_make_api_call", counted),
        mock.patch.object(reader, "_REQUEST_BYTES", 200_000),
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=temporary_bytes)),
    ):
        recplug.load_checkpoint(folder, model, weights_only=True)
    torch.testing.assert_close(whole(model), whole(saved), rtol=0, atol=0)
    return sum(fetched)


def test_a_load_fetches_the_data_once_if_it_has_room_to_keep_it(ranks, s3, url):
    assert sum(ranks(2, _bytes_fetched, url, 1 << 30)) == pytest.approx(size := s3.du(url), rel=0.02)
    assert size < sum(ranks(2, _bytes_fetched, url, 1 << 21)) < 1.5 * size


def _slow_on_rank_1(folder):
    group = dist.new_group()
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2), process_group=group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)

    def slow(function):
        delays = iter([1.2 * dist.get_rank()])
        return lambda *args: (time.sleep(next(delays, 0)), function(*args))[1]

    with mock.patch.object(DataWriter, "write_shards", slow(DataWriter.write_shards)):
        recplug.save_checkpoint(folder, model, extra={"step": 7})
    with mock.patch.object(reader, "read_range", slow(reader.read_range)):
        assert recplug.load_checkpoint(folder, model) == {"step": 7}
    del model  # DDP would end the group while it holds the GIL, for which gloo's thread may be waiting
    dist.destroy_process_group(group)


def test_a_rank_waits_longer_than_its_timeout_for_one_that_reads_or_writes(tmp_path):
    on_ranks(2, _slow_on_rank_1, tmp_path)


def _save_as_the_server_goes_away(out):
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import EndpointConnectionError

    with mock.patch.object(store, "_LEAST_SILENCE_SECONDS", 0):
        job_folder = prepare("train", None, None, None, ["train.timeout_seconds=9"], out, overwrite=False).out
    model, gone, write = build("row_wise")[0], threading.Event(), DataWriter.write_shards
    refused = EndpointConnectionError(endpoint_url=out)
    written = threading.Event()
    with mock.patch.object(DataWriter, "write_shards", lambda self: (write(self), written.set(), gone.wait())[0]):
        saved = recplug.save_checkpoint(job_folder, model, asynchronous=True)
        assert written.wait(60)
        with mock.patch.object(AioBaseClient, "_make_api_call", side_effect=refused):
            gone.set()
            return str(saved.exception())


def test_a_jobs_save_fails_by_its_timeout_when_the_server_goes_away(ranks, url):
    """Rank 0 would otherwise wait 120 s for the other's sign of life."""
    errors = ranks(2, _save_as_the_server_goes_away, url)
    assert all(url in error for error in errors)
    assert "rank 1 cannot be reached: the store has not answered" in errors[0]


class _Stalling(MemoryFileSystem):
    """Its writes wait for `released`, and so does all else unless it `answers`."""

    protocol, released, answers = "memory", threading.Event(), True

    def pipe_file(self, path, value, **options):
        self.released.wait()

    def info(self, path, **options):
        if not self.answers:
            self.released.wait()
        raise FileNotFoundError(path)


def test_a_slow_transfer_is_waited_for_and_a_silent_store_is_not():
    url, registry = locate("memory://stalling"), sys.modules["fsspec.registry"]._registry
    with mock.patch.dict(registry, memory=_Stalling), mock.patch.object(store, "_LEAST_SILENCE_SECONDS", 0):
        url.limit_silence(1.5)
        threading.Timer(0.8, _Stalling.released.set).start()
        (url / "file").write_bytes(b"")
        _Stalling.released.clear()
        with mock.patch.object(_Stalling, "answers", False), pytest.raises(TimeoutError, match="has not answered"):
            (url / "file").write_bytes(b"")
        _Stalling.released.set()
        assert not (url / "file").exists()  # it answers again


@pytest.mark.soak
def test_listings_of_several_pages_are_pruned_whole(s3, url):
    from moto.s3.models import s3_backends  # much quicker than a request for each key

    [backend] = [each for account in s3_backends.values() for each in account.values() if each.buckets]
    bucket, prefix, _ = s3.split_path(url)
    leftover = f"recplug-{'f' * 32}"
    for index in range(1001):
        backend.put_object(bucket, f"{prefix}/other-{index}", b"")  # which puts the leftover on the second page
        backend.put_object(bucket, f"{prefix}/{leftover}/__{index}_0.distcp", b"")
    recplug.save_checkpoint(url, nn.Linear(2, 3))
    keys = s3.find(url)
    assert not [key for key in keys if leftover in key]
    assert sum("/other-" in key for key in keys) == 1001


def test_memory_serves_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, model = nn.Linear(2, 3), nn.Linear(2, 3)
    recplug.save_checkpoint(f"memory://{tmp_path.name}/c", saved, extra={"step": 7})
    assert recplug.load_checkpoint(f"memory://{tmp_path.name}/c", model) == {"step": 7}
    assert torch.equal(model.weight, saved.weight)
    assert not os.listdir()


def _save_to_memory(cwd, asynchronous):
    with contextlib.chdir(cwd):
        return _failure(_train_and_save, "memory://unshared/c", asynchronous), MemoryFileSystem().find("/unshared")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_memory_is_refused_on_each_of_two_ranks(ranks, tmp_path, asynchronous):
    for error, left in ranks(2, _save_to_memory, tmp_path, asynchronous):
        assert isinstance(error, OSError)
        assert "memory://unshared/c" in str(error) and "all ranks need the same file system or store" in str(error)
        assert not left
    assert not os.listdir(tmp_path)


def _without_driver_on_rank_1(function, folder):
    if torch.distributed.get_rank() == 0:
        return _failure(function, folder)
    with mock.patch.dict(sys.modules, s3fs=None), mock.patch.dict(sys.modules["fsspec.registry"]._registry, clear=True):
        return _failure(function, folder)


def test_a_driver_that_one_rank_lacks_is_named_on_all(ranks, url):
    ranks(2, _train_and_save, url)
    for function, kind in (_train_and_save, OSError), (_load_and_train, recplug.InputError):
        for error in ranks(2, _without_driver_on_rank_1, function, url):
            assert isinstance(error, kind) and "pip install 'recplug[s3]'" in str(error)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("s4://bucket/c", "Protocol not known: s4"), ("s3://misspelt/c", "bucket does not exist")],
    ids=["scheme", "bucket"],
)
def test_a_wrong_url_is_named_on_every_rank(ranks, s3, folder, cause):
    for function, kind in (_train_and_save, OSError), (_load_and_train, recplug.InputError):
        for error in ranks(2, _failure, function, folder):
            assert isinstance(error, kind) and folder in str(error) and cause in str(error)
    assert "misspelt" not in s3.ls("")


@pytest.mark.parametrize(
    ("denied", "asynchronous"),
    [("recplug.lock", False), ("*/__1_0.distcp", False), ("*/__1_0.distcp", True), ("checkpoint.json", True)],
)
def test_a_refused_write_fails_on_every_rank_and_keeps_the_old(ranks, s3, url, denied, asynchronous):
    expected, _ = ranks(2, _train_and_save, url)
    bucket, prefix, _ = s3.split_path(url)
    resource = f"arn:aws:s3:::{bucket}/{prefix}/{denied}"
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject", "Resource": resource}
    s3.call_s3("put_bucket_policy", Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    try:
        errors = ranks(2, _failure, _train_and_save, url, asynchronous, 2)
    finally:
        s3.call_s3("delete_bucket_policy", Bucket=bucket)
    for error in errors:
        assert isinstance(error, OSError) and url in str(error) and "Forbidden" in str(error)
    for number, weights in ranks(2, _load_and_train, url):
        assert number == 1
        torch.testing.assert_close(weights, expected)
    assert not s3.exists(f"{url}/recplug.lock")


@pytest.mark.parametrize(
    "form", ["s3://id:{}@{}", "s3://id:/{}@{}", "s3://id:12/{}@{}", "s3://id:a/b+{}@{}", "s3://{1}?token={0}"]
)
def test_credentials_that_a_driver_would_take_for_a_name_are_refused(s3, server, url, form):
    secret = "hunter2"
    for function in recplug.save_checkpoint, recplug.load_checkpoint:
        error = _failure(function, form.format(secret, url.removeprefix("s3://")), nn.Linear(2, 3))
        assert url in str(error) and "put them in the environment" in str(error)
        assert secret not in "".join(traceback.format_exception(error))
    assert not [key for key in s3.find(server[0]) if secret in key]


class _Vault(MemoryFileSystem):
    """A driver that takes a password from the URL, and quotes it in its errors."""

    protocol = "vault"

    def __init__(self, password):
        super().__init__()
        if password != "hunter2":
            raise ValueError(f"cannot log in with {password}")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url)["password"]}

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"]


def test_credentials_that_a_driver_takes_are_neither_stored_nor_printed(tmp_path):
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, vault=_Vault):
        recplug.save_checkpoint(f"vault://me:hunter2@host/{tmp_path.name}", nn.Linear(2, 3), extra={"step": 7})
        assert recplug.load_checkpoint(f"vault://me:hunter2@host/{tmp_path.name}", nn.Linear(2, 3)) == {"step": 7}
        error = _failure(recplug.save_checkpoint, f"vault://me:hunter{1 + 2}@host/c", nn.Linear(2, 3))
    stored = MemoryFileSystem().cat(f"/{tmp_path.name}/", recursive=True, on_error="omit")
    assert len(stored) == 4 and "hunter2" not in repr(stored)
    assert "cannot log in with ***" in str(error) and "hunter3" not in "".join(traceback.format_exception(error))


def test_a_read_that_fails_late_prints_no_credentials(tmp_path):
    url, lost = f"vault://me:hunter2@host/{tmp_path.name}", ValueError("lost the session of hunter2")
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, vault=_Vault):
        recplug.save_checkpoint(url, nn.Linear(2, 3))

        def read_unless_shards(fs, path, **bounds):
            if path.endswith(".distcp"):
                raise lost
            return MemoryFileSystem.cat_file(fs, path, **bounds)

        with mock.patch.object(_Vault, "cat_file", read_unless_shards):
            error = _failure(recplug.load_checkpoint, url, nn.Linear(2, 3))
    assert "lost the session of ***" in str(error) and "hunter2" not in "".join(traceback.format_exception(error))


def test_a_url_in_a_path_is_not_taken_for_a_local_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function in recplug.save_checkpoint, recplug.load_checkpoint:
        with pytest.raises(recplug.ConfigError, match=r"pass the string s3://"):
            function(Path(url), nn.Linear(2, 3))
    assert not os.listdir()


@pytest.mark.parametrize("name", ["a:b", "12:30/c", "runs:/c", "/s3:/c", "what?a=b"])
def test_other_names_are_local(name):
    assert locate(name) == locate(f"file://{name}") == Path(name)


@pytest.mark.parametrize(
    ("folder", "cause"), [("memory://a*b/c", "for a pattern"), ("simplecache::{url}", "a cache would hide")]
)
def test_a_url_whose_save_could_be_lost_is_refused(url, folder, cause):
    with pytest.raises(OSError, match=cause):
        recplug.save_checkpoint(folder.format(url=url), nn.Linear(1, 1))


def test_a_chained_url_to_s3_is_an_object_store(url):
    for number in (1, 2):
        recplug.save_checkpoint(f"dir://x*y::{url}", nn.Linear(1, 1), extra={"number": number})
    assert recplug.load_checkpoint(f"{url}/x*y", nn.Linear(1, 1)) == {"number": 2}
