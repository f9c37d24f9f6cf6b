"""Between the CPU ranks of one host, a step goes through shared memory, as safely as through gloo."""

import datetime
import gc
import multiprocessing
import os
import random
import resource
import signal
import stat
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

import recplug
from recplug.exchange import shared_memory
from tests.embedding.twins import Case, T, assert_same_weights, collection, make_batch, train_beside_twin
from tests.ranks import RankGroup, logged_warnings, on_ranks

KILLS = 24 if os.environ.get("RECPLUG_SOAK") else 3
TABLES = T("whole", 16, 500), T("split", 16, 500)
CONFIG = {
    "optimizer": {"lr": 0.01},
    "tables": {"whole": {"sharding": "table_wise", "rank": 0}, "split": {"sharding": "row_wise"}},
}


def _memory_files():
    found = set()
    for path in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if "memfd:recplug" in os.readlink(path):
                found.add(path)
    return found


def _collectives_in_training(config, environment=None):
    with (
        mock.patch.dict(os.environ, (environment or {}).get(dist.get_rank(), {})),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collectives,
        logged_warnings() as said,
    ):
        train_beside_twin(Case(TABLES, CONFIG | config))
    return collectives.call_count, said


@pytest.mark.parametrize(
    ("config", "environment", "collectives"),
    [
        ({}, None, 0),
        ({"transport": "process_group"}, None, 8),
        ({}, {1: {"GROUP_RANK": "1"}}, 8),
        ({}, {rank: {"LOCAL_WORLD_SIZE": "1"} for rank in range(2)}, 8),
    ],
)
def test_only_the_ranks_of_one_node_leave_the_process_group(config, environment, collectives):
    assert on_ranks(2, _collectives_in_training, config, environment) == 2 * [(collectives, [])]


def _where_it_cannot_be_had(rank, name, effect):
    failing = mock.patch.object(os, name if dist.get_rank() == rank else "nice", side_effect=effect)
    with failing, mock.patch.object(shared_memory, "_problems", []):
        return [_collectives_in_training({}) for _ in range(2)]


@pytest.mark.parametrize(
    ("rank", "name", "effect", "reason"),
    [
        (0, "memfd_create", PermissionError(1, "Operation not permitted"), "not permitted"),
        (1, "readlink", str, "is not rank 0's memory"),  # equal host names, and another process under that number
        (0, "readlink", str, "rank 1 cannot be seen"),
    ],
)
def test_where_it_cannot_be_had_rank_0_says_so_once(rank, name, effect, reason):
    ((collectives, (said,)), second), other = on_ranks(2, _where_it_cannot_be_had, rank, name, effect)
    assert collectives == 8 and reason in said and [second, *other] == 3 * [(8, [])]


def _under_a_limit(rank, limit):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (2**46, before[1]) if dist.get_rank() == rank else before)
    try:
        with mock.patch.object(shared_memory, "_problems", []):
            return _collectives_in_training({})
    finally:
        resource.setrlimit(limit, before)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("limit", "name"), [(resource.RLIMIT_FSIZE, "ulimit -f"), (resource.RLIMIT_AS, "ulimit -v")])
def test_a_limit_on_any_rank_leaves_the_step_to_the_process_group(rank, limit, name):
    (collectives, (said,)), other = on_ranks(2, _under_a_limit, rank, limit)
    assert collectives == 8 and name in said and other == (8, [])


def _with_different_transports():
    with pytest.raises(recplug.ConfigError, match="ranks disagree on the transport"):
        recplug.shard(collection(TABLES), CONFIG | {"transport": ["auto", "process_group"][dist.get_rank()]})


def test_ranks_have_to_choose_the_same():
    on_ranks(2, _with_different_transports)


def _forwards_ahead_of_their_backwards():
    """The batches grow, each rank reads the results in another order, and drops one that the others read."""
    rank, size, twin = dist.get_rank(), dist.get_world_size(), collection(TABLES)
    first, second = (recplug.shard(collection(TABLES), CONFIG) for _ in range(2))
    batches = [[make_batch(TABLES, 3 * 4**step, size * step + peer) for step in range(7)] for peer in range(size)]
    with torch.no_grad():
        kept = [model(batch) for batch in batches[rank] for model in (first, second)]
        for index in random.Random(rank).sample(range(len(kept)), len(kept) - 1):
            torch.testing.assert_close(kept[index].values(), twin(batches[rank][index // 2]).values())
    del kept
    sum(first(batch).values().sin().mean() for batch in batches[rank]).backward()
    (sum(twin(batch).values().sin().mean() for own in batches for batch in own) / size).backward()
    torch.optim.SGD(twin.parameters(), 0.01).step()
    assert_same_weights(first.state_dict(), twin.state_dict())


@pytest.mark.parametrize("world_size", [2, 4])
def test_many_results_may_be_under_way(world_size):
    on_ranks(world_size, _forwards_ahead_of_their_backwards)


def _life_of_the_file():
    gc.collect()
    before = _memory_files()
    model, batch = recplug.shard(collection(TABLES), CONFIG), make_batch(TABLES, 600, dist.get_rank())
    (file,) = _memory_files() - before
    held, sizes = model(batch), []
    for step in range(400):  # more messages than a ring has places
        result = model(batch)
        if step % 2:
            result.values().sum().backward()
        sizes.append(file.stat().st_blocks)
    torch.testing.assert_close(held.values(), collection(TABLES)(batch).values())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert sizes[-1] <= 2 * sizes[3]
    dist.barrier()
    del model, held, result
    gc.collect()
    assert _memory_files() == before


def test_the_memory_is_private_stays_small_and_goes_with_the_model():
    on_ranks(2, _life_of_the_file)


def _fork_while_a_result_is_under_way():
    rank, twin = dist.get_rank(), collection(TABLES)
    model, batches = recplug.shard(collection(TABLES), CONFIG), [make_batch(TABLES, 9, 9 * rank + i) for i in range(6)]
    with torch.no_grad():
        result = model(batches[0])
        model(batches[1]).wait()  # by which the first has arrived
        if not (child := os.fork()):
            del result
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        for batch in batches[2:]:
            model(batch).wait()
        torch.testing.assert_close(result.values(), twin(batches[0]).values())


def test_a_forked_child_gives_back_no_buffer():
    on_ranks(2, _fork_while_a_result_is_under_way)


def _a_peer_that_never_comes():
    group = dist.new_group([0, 2], timeout=datetime.timedelta(seconds=60))
    if dist.get_rank() != 1:
        model, batch = recplug.shard(collection(TABLES), CONFIG, process_group=group), make_batch(TABLES, 5, 0)
        torch.testing.assert_close(model(batch).values(), collection(TABLES)(batch).values())
        group.set_timeout(datetime.timedelta(seconds=0.3))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"timed out after waiting \d\.\d s for rank 2"):
            model(batch)
    dist.barrier()


def test_a_frozen_peer_of_a_subgroup_is_an_error_after_the_groups_timeout():
    on_ranks(3, _a_peer_that_never_comes)


def _going_on_after_a_timeout():
    """Rank 0's second header meets rank 1's first ids, which for one of these batches have as many bytes."""
    group, tables = dist.new_group(), (T("a", 16, 500), T("b", 16, 500))
    placement = {table.name: {"sharding": "table_wise", "rank": rank} for rank, table in enumerate(tables)}
    model = recplug.shard(collection(tables), CONFIG | {"tables": placement}, process_group=group)
    for samples in range(12, 0, -2):
        batch = KeyedJaggedTensor(["a", "b"], torch.arange(2 * samples), lengths=torch.ones(2 * samples).int())
        if dist.get_rank() == 0:
            group.set_timeout(datetime.timedelta(seconds=0.01))
            with pytest.raises(RuntimeError, match="timed out"):
                model(batch)
            group.set_timeout(datetime.timedelta(seconds=60))
        dist.barrier()
        with pytest.raises(RuntimeError, match="the same forwards and backwards"):
            model(batch)
        torch.testing.assert_close(model(batch).values(), collection(tables)(batch).values())
        dist.barrier()


def test_ranks_that_are_out_of_step_never_take_one_kind_of_message_for_another():
    on_ranks(2, _going_on_after_a_timeout)


def _train_until_killed(victim, delay, outcome):
    model, batch = recplug.shard(collection(TABLES), CONFIG), make_batch(TABLES, 300, dist.get_rank())
    model(batch).values().sum().backward()
    dist.barrier()
    if dist.get_rank() == victim:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def train():
        try:
            while True:
                model(batch).values().sum().backward()
        except RuntimeError as error:
            outcome.write_text(str(error))
            os._exit(0)

    threading.Thread(target=train).start()
    return [os.readlink(path) for path in _memory_files()]


def test_a_kill_ends_the_peer_and_leaves_no_memory(tmp_path):
    generator = random.Random(0)
    for kill in range(KILLS):
        ranks, outcome = RankGroup(2, "gloo"), tmp_path / str(kill)
        try:
            (name,), _ = ranks.call(_train_until_killed, (kill % 2, 0.2 + 0.1 * generator.random(), outcome), {})
            for process in ranks.processes:
                process.join(60)
            assert not set(ranks.processes) & set(multiprocessing.active_children())
        finally:
            ranks.close()
        assert outcome.read_text().startswith(f"rank {kill % 2} has ended")
        assert name.startswith("/memfd:") and name.endswith("(deleted)")  # so it ends with the ranks
