import pytest
import torch
from torchrec.distributed import DistributedModelParallel

import recplug
from recplug.app.bench.run import run_bench
from recplug.app.bench.workload import Reference
from recplug.config import load_config
from recplug.planning.memory import MemoryLimit, gather_limits, host_limits
from recplug.planning.planner import plan_for
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks

GB = 10**9
CPU, META = torch.device("cpu"), torch.device("meta")
ONE_HOST = {MemoryLimit("host a", 10 * GB, ""): [0, 1]}
TWO_HOSTS = {MemoryLimit("host a", 5 * GB, ""): [0], MemoryLimit("host b", 5 * GB, ""): [1]}


def planned(gigabytes, config, pools, device=CPU, frozen=False):
    model = collection([T("t", dim=20, rows=int(gigabytes * GB / 80))], device=META).requires_grad_(not frozen)
    return plan_for(model, load_config(config), 2, device, pools).plan[""]["t"].sharding_type


def placed(sharding):
    return {"tables": {"t": {"sharding": sharding}}}


def test_one_rank_may_take_nearly_all_of_its_host():
    assert planned(9.9, placed("table_wise"), ONE_HOST) == "table_wise"
    big_host = {MemoryLimit("host a", 1000 * GB, ""): [0, 1]}
    assert planned(990, placed("table_wise"), big_host) == "table_wise"


@pytest.mark.parametrize(("gigabytes", "sharding"), [(4, "table_wise"), (4.9, "row_wise"), (8.9, "row_wise")])
def test_a_table_is_split_only_where_memory_asks_for_it(gigabytes, sharding):
    model = collection([T("t", dim=20, rows=int(gigabytes * GB / 80)), T("u", dim=20, rows=GB // 80)], device=META)
    config = load_config({"cluster": {"hosts": 2}})
    assert plan_for(model, config, 2, CPU).plan[""]["t"].sharding_type == "table_wise"
    assert plan_for(model, config, 2, CPU, TWO_HOSTS).plan[""]["t"].sharding_type == sharding


@pytest.mark.parametrize(
    ("config", "pools", "message"),
    [
        (
            {"optimizer": {"name": "adagrad"}},
            ONE_HOST,
            "need 12 GB, of which 't' takes 12 GB, and the ranks have 10 GB",
        ),
        (placed("data_parallel"), ONE_HOST, "needs 24 GB on rank 0 and 1 more, and host a has 10 GB"),
        (placed("table_wise"), TWO_HOSTS, "needs 6 GB on rank 0, and host a has 5 GB"),
        (placed("table_wise") | {"cluster": {"memory_per_rank_gb": 80}}, TWO_HOSTS, "host a has 5 GB"),
        ({}, ONE_HOST | {MemoryLimit("a cgroup", 5 * GB, ""): [0, 1]}, "the ranks have 5 GB"),
        ({}, ONE_HOST | {MemoryLimit("a cgroup", 2 * GB, str(rank)): [rank] for rank in (0, 1)}, "the ranks have 4 GB"),
    ],
)
def test_what_cannot_fit_is_refused(config, pools, message):
    with pytest.raises(recplug.ConfigError, match=message):
        planned(6, config, pools)


def test_a_frozen_table_has_no_state_or_gradient():
    config = placed("data_parallel") | {"optimizer": {"name": "adagrad"}}
    assert planned(4.9, config, ONE_HOST, frozen=True) == "data_parallel"


def test_a_gpu_is_held_to_its_own_memory():
    pools = ONE_HOST | {MemoryLimit(f"the GPU of rank {rank}", 2 * GB, "", on_gpu=True): [rank] for rank in (0, 1)}
    entry, cuda = {"sharding": "table_wise", "compute_kernel": "fused_uvm"}, torch.device("cuda")
    assert planned(6, {"tables": {"t": entry}}, pools, cuda) == "table_wise"
    with pytest.raises(recplug.ConfigError, match="the GPU of rank 0 has 2 GB"):
        planned(6, {"tables": {"t": entry | {"compute_kernel": "fused"}}}, pools, cuda)


def _shard_too_much():
    pools = gather_limits(CPU)
    assert all(ranks == [0, 1] for ranks in pools.values())
    size = min(pool.size_bytes for pool in pools)
    for rows in (size // 30, 10**15):
        with pytest.raises(recplug.ConfigError, match=r"of which 't' takes .* GB, and the ranks have"):
            recplug.shard(collection([T("t", dim=8, rows=rows)], device=META))
    model = collection([T("t", dim=8, rows=size // 30)], device=META)
    plan = recplug.plan(model, {"cluster": {"memory_per_rank_gb": 9 * size / GB}})
    with pytest.raises(recplug.ConfigError, match="of which 't' takes"):
        DistributedModelParallel(model, device=CPU, plan=plan, sharders=recplug.sharders())
    for sections in (["embedding"], ["tbe"], ["twa"]):
        with pytest.raises(recplug.ConfigError, match="use fewer rows"):
            run_bench(sections, Reference(rows=10**15), (), 1)
    with pytest.raises(recplug.ConfigError, match="section dlrm needs"):  # one contender would fit
        run_bench(["dlrm"], Reference(rows=size // (4 * 26 * 512)), (), 1)
    # Another cluster is planned for by its own figures.
    cluster = {"cluster": {"memory_per_rank_gb": size / GB}}
    recplug.plan(collection([T("t", dim=8, rows=size // 30)], device=META), cluster, world_size=4)


def test_real_ranks_refuse_together():
    on_ranks(2, _shard_too_much)


VERSION_1 = "4:memory:/job/task\n0::/", "/ /cg rw - cgroup cgroup rw,memory"
VERSION_2 = "0::/job/task", "/ /cg rw shared:4 - cgroup2 cgroup2 rw"
CONTAINER = "4:cpu,memory:/docker/1", "/docker/1 /cg ro - cgroup cgroup rw,cpu,memory"


@pytest.mark.parametrize(
    ("system", "files", "limits"),
    [
        (VERSION_2, {"job/task/memory.max": "max"}, []),
        (VERSION_2, {"job/task/memory.max": 3000, "job/memory.max": 5000, "job/memory.swap.max": 0}, [4024, 5000]),
        (VERSION_1, {"job/task/memory.limit_in_bytes": 2**63 - 4096, "job/memory.limit_in_bytes": 5000}, [6024]),
        (CONTAINER, {"memory.limit_in_bytes": 5000, "memory.memsw.limit_in_bytes": 5100}, [5100]),
    ],
)
def test_cgroups_and_swap(tmp_path, system, files, limits):
    texts = {f"cg/{name}": text for name, text in files.items()} | {
        "proc/meminfo": "MemTotal:  9 kB\nMemFree:  2 kB\nSwapTotal:  1 kB",
        "proc/self/cgroup": system[0],
        "proc/self/mountinfo": f"1 0 8:1 / / rw - ext4 /dev/sda rw\n40 1 0:36 {system[1]}",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert [pool.size_bytes for pool in host_limits(tmp_path)] == [10240, *limits]
