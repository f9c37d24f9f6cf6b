"""Ranks killed at random moments of a save. scripts/soak runs the long form."""

import os
import random
import signal
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import recplug
from recplug.checkpoint.store import children, locate
from tests.checkpoint.s3 import in_environment, s3_server
from tests.embedding.twins import T, collection, local_parts
from tests.ranks import on_ranks

KILLS = 24 if os.environ.get("RECPLUG_SOAK") else 3


def _model():
    tables = [T(name, dim=64, rows=20_000) for name in "abcd"]
    config = {"optimizer": {"name": "rowwise_adagrad"}, "tables": {"*": {"sharding": "row_wise"}}}
    model = recplug.shard(collection(tables, device=torch.device("meta")), config)
    state = [each for table in model.fused_optimizer.state_dict()["state"].values() for each in table.values()]
    return model, [part for each in (*model.state_dict().values(), *state) for part, _ in local_parts(each)]


def _save_until_killed(folder, asynchronous, first, victim, share):
    """Every value of checkpoint `n` is `n`, so a mix of two would show."""
    model, parts = _model()
    for number in range(first, first + 1000):
        for part in parts:
            part.fill_(number)
        started = time.perf_counter()
        saved = recplug.save_checkpoint(folder, model, extra={"number": number}, asynchronous=asynchronous)
        if number == first + 1:
            if saved:
                saved.result()
            if dist.get_rank() == victim:
                delay = share * (time.perf_counter() - started)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def _load(folder):
    model, parts = _model()
    number = recplug.load_checkpoint(folder, model)["number"]
    assert all((part == number).all() for part in parts)
    return number


def _data_folders(folder):
    return {path.name.partition(".")[0] for path in children(locate(folder)) if path.name.startswith("recplug-")}


@pytest.fixture
def on_s3():
    with s3_server() as (bucket, environment):
        yield f"{bucket}/ckpt", environment


@pytest.mark.parametrize("kind", ["blocking", "asynchronous", pytest.param("s3", marks=pytest.mark.soak)])
def test_a_kill_leaves_the_old_checkpoint_or_the_new(tmp_path, request, kind):
    folder, environment = request.getfixturevalue("on_s3") if kind == "s3" else (tmp_path, {})
    on_both = partial(on_ranks, 2, in_environment, environment)
    generator, outcomes = random.Random(0), []
    for kill in range(KILLS):
        asynchronous = kill % 4 in (1, 2) if kind == "s3" else kind == "asynchronous"
        with pytest.raises(AssertionError, match=r"died|by peer"):
            on_both(_save_until_killed, folder, asynchronous, 1000 * kill, kill % 2, 1.2 * generator.random())
        first, second = on_both(_load, folder)
        assert first == second > 1000 * kill
        outcomes.append("old" if first == 1000 * kill + 1 else "new")
    print({outcome: outcomes.count(outcome) for outcome in ("old", "new")})
    assert 1 <= len(in_environment(environment, _data_folders, folder)) <= 2  # each save clears away what a kill left
