"""Which GPU a rank takes, with torch's answers about GPUs replaced."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from recplug import ConfigError
from recplug.app.runner.run import run_on_ranks
from recplug.planning.world import device_for


def see_gpus(monkeypatch, visible, local_rank, current=0):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))


@pytest.mark.parametrize(("visible", "current", "expected"), [(8, 0, 3), (1, 0, 0), (8, 5, 5), (2, 1, 1)])
def test_local_rank_decides_last(monkeypatch, visible, current, expected):
    see_gpus(monkeypatch, visible, 3, current)
    assert device_for(torch.nn.Module()) == torch.device("cuda", expected)


def test_the_device_of_the_process_group_decides(monkeypatch):
    see_gpus(monkeypatch, 8, 3)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    group = SimpleNamespace(bound_device_id=torch.device("cuda", 0))
    assert device_for(torch.nn.Module(), group) == torch.device("cuda", 0)


def test_a_local_rank_without_a_gpu_is_refused(monkeypatch):
    see_gpus(monkeypatch, 2, 3)
    with pytest.raises(ConfigError, match="LOCAL_RANK is 3, and this process sees 2 GPUs"):
        device_for(torch.nn.Module())


def second_of_two_tasks(monkeypatch, gpu_of_first):
    """Runs a job as a rank that sees one GPU, and returns the device of its process group."""
    see_gpus(monkeypatch, 1, 1)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    store = dist.HashStore()
    store.set("recplug/gpu/0", gpu_of_first)
    monkeypatch.setattr("recplug.app.runner.run.fresh_store", lambda *_: store)
    monkeypatch.setattr("recplug.app.runner.run.hide_routine_warnings", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="mine"))
    with mock.patch("recplug.app.runner.run.dist") as distributed:
        distributed.rendezvous.return_value = iter([(store, 1, 2)])
        run_on_ranks(lambda: None)
    return distributed.init_process_group.call_args.kwargs["device_id"]


def test_a_job_runs_where_each_task_sees_only_its_own_gpu(monkeypatch):
    assert second_of_two_tasks(monkeypatch, "another") == torch.device("cuda", 0)


def test_two_ranks_on_one_gpu_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="ranks 0 and 1 need a GPU each"):
        second_of_two_tasks(monkeypatch, "mine")
