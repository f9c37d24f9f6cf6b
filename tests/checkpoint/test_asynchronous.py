"""Saves that are written in the background."""

import copy
import errno
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import recplug
from recplug.app.dlrm import run_folder, trainer
from recplug.app.dlrm.config import load_job
from recplug.app.runner.errors import JobError
from recplug.checkpoint import background
from recplug.checkpoint.writer import DataWriter
from recplug.planning import memory
from tests.app.dlrm.runs import run
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, local_parts, make_batch
from tests.ranks import TIMEOUT_SECONDS, logged_warnings, on_ranks

TABLES = T("a", dim=8), T("b", dim=10, rows=3)


def build(seed=0):
    tables = {"a": {"sharding": "row_wise"}, "b": {"sharding": "data_parallel"}}
    model = recplug.shard(Model(TABLES, seed=seed), {"optimizer": {"name": "rowwise_adagrad"}, "tables": tables})
    optimizer = dense_optimizer(model, torch.optim.Adam)
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(Batch(make_batch(TABLES, 16, 0)))[0].backward()
    optimizer.step()


def state_of(model, optimizer):
    fused = [each for table in model.fused_optimizer.state_dict()["state"].values() for each in table.values()]
    parts = [part.clone() for each in (*model.state_dict().values(), *fused) for part, _ in local_parts(each)]
    return parts, copy.deepcopy(optimizer.state_dict()["state"])


@contextmanager
def before_writing(action, ranks=(0, 1)):
    write = DataWriter.write_shards
    patched = mock.patch.object(DataWriter, "write_shards", lambda self: (action(), write(self))[1])
    with patched if dist.get_rank() in ranks else nullcontext():
        yield


def no_room():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _train_during_a_save(folder):
    model, optimizer = build()
    for number in range(2):  # the second uses the first one's memory
        expected, extra, go = state_of(model, optimizer), {"seen": torch.tensor([number])}, threading.Event()
        with before_writing(go.wait):
            saved = recplug.save_checkpoint(folder, model, optimizer, extra=extra, asynchronous=True)
            step(model, optimizer)
            extra["seen"] += 10
            assert isinstance(saved, Future) and not saved.cancel() and not saved.done()
            fresh = build(seed=1)
            threading.Timer(0.1, go.set).start()
            assert recplug.load_checkpoint(folder, *fresh)["seen"] == number  # which has to wait
        assert saved.result(0) is None
        torch.testing.assert_close(state_of(*fresh), expected, rtol=0, atol=0)


def test_the_checkpoint_is_the_state_at_the_call(tmp_path):
    on_ranks(2, _train_during_a_save, tmp_path)
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    files = {path.name: path.read_bytes() for path in (tmp_path / manifest["data"]).iterdir()}
    assert manifest["files"] == {name: [len(content), zlib.crc32(content)] for name, content in files.items()}


def _two_saves(folder):
    model, _ = build()
    with before_writing(lambda: time.sleep(0.4), ranks=[1]):
        first = recplug.save_checkpoint(folder, model, extra={"number": 1}, asynchronous=True)
        assert recplug.save_checkpoint(folder, model, extra={"number": 2}) is None
    assert first.result(0) is None
    with pytest.raises(recplug.ConfigError, match="`asynchronous` differs between the ranks"):
        recplug.save_checkpoint(folder, model, asynchronous=dist.get_rank() == 0)
    return recplug.load_checkpoint(folder, model)


def test_a_second_save_waits_for_the_first(tmp_path):
    assert on_ranks(2, _two_saves, tmp_path) == [{"number": 2}] * 2


def test_a_save_reads_no_data_back(tmp_path):
    with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opened:
        recplug.save_checkpoint(tmp_path, Model(TABLES), asynchronous=True).result()
    modes = [call.args[1:] for call in opened.call_args_list if call.args[0].suffix in (".distcp", ".pt")]
    assert modes == [("wb",)] * 2


def _failures(folder, rank):
    model, _ = build()
    recplug.save_checkpoint(folder, model, extra={"old": True})
    files, cause = sorted(folder.rglob("*")), rf"stays as it was.*No space left on device \(on rank {rank}\)"
    for later in (recplug.save_checkpoint, recplug.load_checkpoint):
        with before_writing(no_room, [rank]), logged_warnings() as said:
            recplug.save_checkpoint(folder, model, asynchronous=True)
            with pytest.raises(OSError, match=f"an earlier asynchronous save failed.*{cause}"):
                later(folder, model)
        assert len(said) == 1 and "No space left" in said[0]
    with before_writing(no_room, [rank]), pytest.raises(OSError, match=cause):
        recplug.save_checkpoint(folder, model, asynchronous=True).result()
    assert recplug.load_checkpoint(folder, model) == {"old": True}  # a failure that was read is not raised again

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    go = threading.Event()
    with before_writing(go.wait):
        saved = recplug.save_checkpoint(folder, model, asynchronous=True)
        if dist.get_rank() == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # it cannot even write that it has failed
        go.set()
        error = saved.exception()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("too large" if dist.get_rank() == rank else f"rank {rank} could not leave its outcome") in str(error)
    assert recplug.load_checkpoint(folder, model) == {"old": True}
    assert sorted(folder.rglob("*")) == files


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_shows_on_every_rank(tmp_path, rank):
    on_ranks(2, _failures, tmp_path, rank)


def _slow_or_silent(folder):
    model, _ = build()
    with mock.patch.multiple(background, HEARTBEAT_SECONDS=0.02, SILENCE_SECONDS=1):
        with before_writing(lambda: time.sleep(1.5), ranks=[1]):
            recplug.save_checkpoint(folder, model, asynchronous=True).result()
        with mock.patch.object(background.Mailbox, "_follow") if dist.get_rank() else nullcontext() as follow:
            go = threading.Event()
            if follow:
                follow.side_effect = lambda work: go.wait() and background.RankOutcome()
            saved = recplug.save_checkpoint(folder, model, asynchronous=True)
            if not follow:
                assert "rank 1 has given no sign of life" in str(saved.exception())
            dist.barrier()
            go.set()
            saved.exception()


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(tmp_path):
    on_ranks(2, _slow_or_silent, tmp_path)


def _save_and_exit(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model, go = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), threading.Event()

    def late(self, write=DataWriter.write_shards):
        go.wait()
        time.sleep(0.5)
        ThreadPoolExecutor().submit(int).result()  # as a driver does to look a host up
        return write(self)

    DataWriter.write_shards = late
    recplug.save_checkpoint(folder / "ckpt", model, extra={"rank": rank}, asynchronous=True)
    dist.destroy_process_group()
    go.set()


def test_a_process_waits_at_exit_without_its_group(tmp_path):
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=_save_and_exit, args=(tmp_path, rank), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(TIMEOUT_SECONDS)
    assert [process.exitcode for process in processes] == [0, 0]
    assert recplug.load_checkpoint(tmp_path / "ckpt", torch.nn.Linear(2, 2)) == {"rank": 0}


FAILING = """
import sys, torch, recplug
from recplug.checkpoint.writer import DataWriter

DataWriter.write_shards = lambda self: open(sys.argv[1])
recplug.save_checkpoint(sys.argv[1] + "/failed", torch.nn.Linear(2, 2), asynchronous=True)
unclosed = open(sys.argv[1] + "/notes", "w")
unclosed.write("kept")
"""


def test_a_failure_that_nobody_reads_is_the_exit_status(tmp_path):
    usual_exit = os.environ | {"PYTHONPATH": str(Path(recplug.__file__).parents[1])}  # without tests/startup
    done = subprocess.run([sys.executable, "-c", FAILING, tmp_path], capture_output=True, text=True, env=usual_exit)
    assert done.returncode == 1 and "Exiting with status 1" in done.stderr and "Is a directory" in done.stderr
    assert (tmp_path / "notes").read_text() == "kept"


def _job(out, free_bytes, failing_save=None):
    job = load_job(
        overrides=["data.samples=2400", "train={epochs: 1, batch_size: 64, checkpoint_every: 10, keep_checkpoints: 1}"]
    )
    in_background = []

    def note():
        in_background.append(threading.current_thread() is not threading.main_thread())
        time.sleep(0.1)
        if len(in_background) == failing_save:
            no_room()

    with (
        mock.patch.object(memory, "free_host_bytes", lambda: free_bytes[dist.get_rank()]),
        mock.patch.object(trainer, "snapshot_bytes", lambda *_: 100),
        before_writing(note),
        pytest.raises(JobError, match="No space left") if failing_save else nullcontext(),
    ):
        run(job, out)
    dist.barrier()
    return in_background, [path.name for path in run_folder.checkpoints(out)]


@pytest.mark.parametrize(
    ("free_bytes", "failing_save", "in_background", "kept"),
    [((400, 400), None, True, 30), ((400, 399), None, False, 30), ((400, 400), 3, True, 20)],
)
def test_a_job_saves_in_the_background_if_there_is_room(tmp_path, free_bytes, failing_save, in_background, kept):
    assert on_ranks(2, _job, tmp_path, free_bytes, failing_save) == [([in_background] * 3, [f"step-{kept:09}"])] * 2


def test_free_memory_is_the_least_of_the_hosts_and_the_cgroups(tmp_path):
    texts = {
        "proc/meminfo": "MemTotal:  9 kB\nMemAvailable:  4 kB",
        "proc/self/cgroup": "0::/job",
        "proc/self/mountinfo": "40 1 0:36 / /cg rw - cgroup2 cgroup2 rw",
        "cg/job/memory.current": "2500",
        "cg/job/memory.stat": "active_file 7\ninactive_file 200",
    }
    for limit, expected in (("max", 4096), ("3000", 700)):
        for name, text in (texts | {"cg/job/memory.max": limit}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        assert memory.free_host_bytes(tmp_path) == expected


def test_the_working_folder_may_change_during_the_write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write = DataWriter.write_shards
    with mock.patch.object(DataWriter, "write_shards", lambda self: (os.chdir("/"), write(self))[1]):
        recplug.save_checkpoint("here", torch.nn.Linear(1, 1), extra={"step": 3}, asynchronous=True).result()
    assert recplug.load_checkpoint(tmp_path / "here", torch.nn.Linear(1, 1)) == {"step": 3}
