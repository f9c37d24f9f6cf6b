"""`recplug.profile` and the count of every byte. Advice is tested on set times, and not by the clock."""

import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

import recplug
from recplug.utils import compat, profiling
from tests.as_device import as_device
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, collection, make_batch
from tests.embedding.wrapped import managed, raw_batch
from tests.ranks import on_ranks

ON = [{"sharding": "table_wise", "rank": rank} for rank in range(2)]
MIXED = [T("a"), T("b", dim=12), T("c"), T("d")]
PLACES = {"a": ON[0], "b": {"sharding": "row_wise"}, "c": {"sharding": "data_parallel"}, "d": ON[1]}


def _one_hot(ids):
    lengths = torch.ones(sum(map(len, ids.values())), dtype=torch.int32)
    return KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=lengths)


def _piped(profiled, config):
    model = recplug.shard(Model(MIXED, weighted=True), {"tables": PLACES} | config)
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), torch.device("cpu"))
    batches = iter([Batch(make_batch(MIXED, 6, 2 * step + dist.get_rank(), weighted=True)) for step in range(3)])
    with recplug.profile(model) if profiled else nullcontext() as report:
        outputs = [pipeline.progress(batches) for _ in range(3)]
    return torch.stack(outputs), report, recplug.wire_stats(model)


@pytest.mark.parametrize(
    "config", [{}, {"comm": {"forward": "mx4"}, "dense_comm": "mx8", "transport": "process_group"}]
)
def test_it_changes_no_result_and_its_bytes_are_those_of_wire_stats(config):
    plain, profiled = (on_ranks(2, _piped, each, config) for each in (False, True))
    for rank, (outputs, report, stats) in enumerate(profiled):
        assert torch.equal(outputs, plain[rank][0]) and stats == plain[rank][2]
        assert str(report) == str(profiled[0][1]) and not report.advice
        sent = [3 * each for each in report.ranks[rank].sent_bytes.values()]
        expected = [stats.id_bytes + stats.weight_bytes, stats.wire_bytes, stats.replica_bytes, stats.dense_bytes]
        assert sent == pytest.approx(expected) and min(expected) > 0 and sum(expected) == stats.total_bytes
        assert stats.replica_bytes == 3 * 23 * (8 * 4 + 1)
        assert {"lookup", "update", "wait", "wait_ids", "wait_dense", "wait_replicas"} <= set(
            report.ranks[rank].seconds
        )


def _dense_bytes(by_shard):
    config = {"tables": {"a": ON[0]}, "optimizer": {}}
    if by_shard:
        model = recplug.shard(Model([T("a")]), config)
    else:
        unsharded = Model([T("a")], device=torch.device("cpu"))
        plan, sharders = recplug.plan(unsharded, config), recplug.sharders(config)
        model = DistributedModelParallel(unsharded, device=torch.device("cpu"), plan=plan, sharders=sharders)
    ddp, batch, counts = model._dmp_wrapped_module, Batch(make_batch([T("a")], 4, dist.get_rank())), []
    for context in (nullcontext, nullcontext, ddp.no_sync, torch.no_grad, nullcontext):
        with context():
            loss, _ = model(batch)
            if loss.requires_grad:
                loss.backward()
        counts.append(recplug.wire_stats(model).dense_bytes)
    assert not ddp._comm_hooks
    return counts


@pytest.mark.parametrize("by_shard", [True, False])
def test_plain_ddp_counts_as_a_ring_and_only_when_it_all_reduces(by_shard):
    ring = 2 * 2 * (8 + 1) * 4 // 3
    assert on_ranks(3, _dense_bytes, by_shard) == 3 * [[ring * count for count in (1, 2, 2, 2, 3)]]


def _replica_bytes():
    model = recplug.shard(collection([T("t", 16, 50_000)]), {"tables": {"t": PLACES["c"]}, "optimizer": {}})
    model(_one_hot({"t": torch.arange(100) + 100 * dist.get_rank()})).values().sum().backward()
    return recplug.wire_stats(model).replica_bytes


def test_a_large_replica_counts_the_rows_that_it_sends():
    """Each rank sends 50 of its rows to the other, and then its 100 sums, each with an int32 number."""
    assert on_ranks(2, _replica_bytes) == 2 * [150 * (16 * 4 + 4)]


def _set_seconds(recording, wait=0):
    """A lookup takes 10 ms for each 1,000 ids, and `Recording.clock` makes the block take 100 ms."""
    seconds = {("wait", None): wait}
    for (owner, kind, _), count in recording.counts.items():
        if kind == "ids":
            seconds["lookup", owner] = seconds.get(("lookup", owner), 0) + count * 1e-5
    return seconds


def _advised(tables, ids, config, wait=0, placed_by=None):
    """`placed_by` is another config, whose plan stands for one that the planner has measured."""
    if placed_by:
        plan = recplug.plan(module := collection(tables), placed_by)
        model = DistributedModelParallel(module, plan=plan, sharders=recplug.sharders(config))
    else:
        model = recplug.shard(collection(tables), config)
    lengths = torch.tensor([each.size(1) for each in ids]).repeat_interleave(len(ids[0]))
    batch = KeyedJaggedTensor(
        [each.name for each in tables], torch.cat([each.ravel() for each in ids]), lengths=lengths
    )
    with (
        mock.patch.object(profiling.Recording, "seconds", lambda self: _set_seconds(self, wait)),
        mock.patch.object(profiling.Recording, "clock", side_effect=[0, 0.1]),
        mock.patch("recplug.embedding.report.advice._SLOWEST_SECONDS_PER_VALUE", 1),
        recplug.profile(model) as report,
    ):
        model(batch).values().sum().backward()
    return report


def _pasted(report, config):
    text = str(report)
    config = config | yaml.safe_load(text[text.index("# Put") :])
    assert recplug.ShardingConfig(**config) == report.config
    return config


@pytest.mark.filterwarnings("error:Glyph")
def test_it_names_the_rank_and_the_tables_and_its_advice_evens_them_out(tmp_path):
    names = ["$\\frac{x$ [0]", "no", "用户", "item"]
    tables, bags = [T(name, rows=1000) for name in names], (200, 160, 1, 1)
    ids = [torch.arange(10 * size).view(10, size) % 1000 for size in bags]
    entries = {"$*": ON[1] | {"optimizer": {"lr": 1e-8}}, "no": ON[1] | {"dedup": False}, "*": ON[0]}
    config = {"tables": entries, "optimizer": {}, "dedup": False}
    report = on_ranks(2, _advised, tables, ids, config)[0]
    assert (report.busiest_rank, report.busiest_tables) == (1, names[:2])
    assert [(each.ids, each.distinct_rows) for each in report.ranks[1].tables.values()] == [
        (4000, 1000),
        (3200, 1000),
        (0, 0),
        (0, 0),
    ]
    after = on_ranks(2, _advised, tables, ids, _pasted(report, config))[0]
    assert not after.advice and "No advice" in str(after)
    saved = report.ranks[1].busy_seconds - after.ranks[after.busiest_rank].busy_seconds
    assert report.advice[0].gain_seconds == pytest.approx(saved, rel=0.1)
    assert report.config.table(names[0]).optimizer.lr == 1e-8 and report.config.table("no").dedup is False
    report.save(tmp_path / "step.png")
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("rows_read", "sharding"), [(2000, "row_wise"), (1000, "column_wise")])
def test_one_heavy_table_is_split_by_rows_only_if_its_ids_spread(rows_read, sharding):
    case = [T("t", 64, 2000)], [torch.arange(4000).view(10, -1) % rows_read]
    config = {"tables": {"t": ON[0]}, "optimizer": {}, "dedup": False}
    config = _pasted(on_ranks(2, _advised, *case, config)[0], config)
    assert config["tables"]["t"]["sharding"] == sharding and not on_ranks(2, _advised, *case, config)[0].advice


def test_a_table_that_is_placed_anew_loses_its_shard_rows():
    case = [T("t", 64, 2000)], [torch.arange(4000).view(10, -1) % 1000]
    config = {"tables": {"t": {"sharding": "row_wise", "shard_rows": [1999, 1]}}, "optimizer": {}, "dedup": False}
    config = _pasted(on_ranks(2, _advised, *case, config)[0], config)
    assert config["tables"] == {"t": {"sharding": "column_wise", "ranks": [0, 1]}}
    assert not on_ranks(2, _advised, *case, config)[0].advice


def test_a_table_that_is_held_in_place_keeps_its_unequal_shards():
    tables = [T("a", rows=1000), T("b", rows=1000), T("cut", rows=1000)]
    ids = [torch.arange(2000).view(10, -1) % rows for rows in (1000, 1000, 200)]
    config, cut = {"optimizer": {}, "dedup": False}, {"sharding": "row_wise", "shard_rows": [100, 900]}
    report = on_ranks(2, _advised, tables, ids, config, placed_by={"tables": {"cut": cut, "*": ON[0]}})[0]
    assert _pasted(report, config)["tables"]["cut"] == cut


def test_a_format_is_advised_where_all_ranks_wait_for_many_bytes():
    case = [T("a", 128, 1000), T("b", 128, 1000)], [torch.arange(1000).view(-1, 1)] * 2
    config = {"tables": {"a": ON[0], "b": ON[1]}, "optimizer": {}, "transport": "process_group"}
    assert not on_ranks(2, _advised, *case, config, wait=0.005)[0].advice
    report = on_ranks(2, _advised, *case, config, wait=0.05)[0]
    assert _pasted(report, config)["comm"] == {"forward": "mx8", "backward": "mx4"}
    assert report.advice[0].gain_seconds == pytest.approx(0.05 * (1 - (132 + 68) / 1024))


def _two_collections_on_the_last_rank():
    group = dist.new_group([1])
    if dist.get_rank() == 0:
        return
    sequences = EmbeddingCollection([EmbeddingConfig(23, 8, "s", feature_names=["a"])])
    model = recplug.shard(
        torch.nn.ModuleList([collection([T("a")]), sequences]), {"optimizer": {}}, process_group=group
    )
    with recplug.profile(model) as report:
        pooled, rows = (each(_one_hot({"a": torch.tensor([1, 1, 2])})) for each in model.module)
        (pooled.values().sum() + rows["a"].values().sum()).backward()
    assert [(each.ids, each.distinct_rows) for each in report.ranks[0].tables.values()] == [(3, 2), (3, 2)]
    assert report.busiest_rank == 0 and "No advice" in str(report)


def test_it_takes_several_collections_and_a_subgroup():
    on_ranks(2, _two_collections_on_the_last_rank)


def _managed():
    model = recplug.shard(managed([T("t", rows=40)], returns=True), {"optimizer": {}, "dedup": False})
    batch = raw_batch([T("t")], 20, dist.get_rank())
    with recplug.profile(model) as report:
        model(batch)[0].values().sum().backward()
    assert report.ranks[dist.get_rank()].sent_bytes["ids"] == recplug.wire_stats(model).id_bytes
    assert report.ranks[0].tables["t"].seconds["remap"] > 0 and not report.advice
    return len(batch.values()), report.ranks[dist.get_rank()].tables["t"].ids


def test_it_counts_the_ids_of_a_managed_table():
    given, looked_up = zip(*on_ranks(2, _managed), strict=True)
    assert sum(given) == sum(looked_up)


def _syncs_on_a_device(profiled):
    with as_device("torch") as device:
        model = recplug.shard(collection(MIXED), {"tables": PLACES, "optimizer": {}, "backward_kernel": "fbgemm"})
        batch = make_batch(MIXED, 6, dist.get_rank()).to(model.device)
        with recplug.profile(model) if profiled else nullcontext(), device.counted() as log:
            model(batch).values().sum().backward()
    return [name for kind, name in log if kind == "syncs"]


def test_it_adds_no_wait_for_a_device_to_a_step():
    plain, profiled = (on_ranks(2, _syncs_on_a_device, each) for each in (False, True))
    assert all(plain) and profiled == plain


def _no_step_and_an_error():
    model = recplug.shard(collection(MIXED), {"optimizer": {}})
    with recplug.profile(model) as report:
        pass
    assert report.busiest_rank is None and not report.busiest_tables and "No step" in str(report)
    with pytest.raises(recplug.ConfigError, match="nothing to draw"):
        report.save("step.png")
    if dist.get_rank():  # alone, so a collective would hang
        with pytest.raises(KeyError), recplug.profile(model):
            raise KeyError
    assert not profiling.recordings and isinstance(profiling.phase("lookup"), nullcontext)


def test_a_block_may_be_empty_or_raise():
    on_ranks(2, _no_step_and_an_error)


def _waits_after(case):
    models = [recplug.shard(Model(MIXED), {"optimizer": {}}) for _ in range(2)]
    losses = [model(Batch(make_batch(MIXED, 6, dist.get_rank())))[0] for model in models]
    if case == "two models":
        sum(losses).backward()
    else:

        def fail():
            raise KeyError

        last = [each for each in models[0].parameters() if type(each) is torch.nn.Parameter][-1]
        last.register_post_accumulate_grad_hook(lambda _: compat.at_end_of_backward(fail))
        with pytest.raises(KeyError):
            losses[0].backward()
    before = profiling.waited["wait_dense"]
    with profiling.phase("wait_data"):
        return profiling.waited["wait_dense"] - before


@pytest.mark.parametrize("case", ["two models", "an error at its end"])
def test_the_wait_for_dense_gradients_ends_with_backward(case):
    assert on_ranks(2, _waits_after, case) == [0, 0]


def test_on_cuda_the_times_are_those_of_events_and_belong_to_the_innermost_phase():
    ticks = itertools.count()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.ms = next(ticks) ** 2

        def elapsed_time(self, end):
            return end.ms - self.ms

    recording = profiling.Recording(torch.device("cuda"))
    with mock.patch.multiple(torch.cuda, Event=Event, current_stream=mock.DEFAULT, synchronize=mock.DEFAULT) as cuda:
        profiling.recordings.append(recording)
        with profiling.phase("update"), profiling.phase("sort"):
            pass
        profiling.recordings.remove(recording)
    assert not cuda["synchronize"].called
    assert recording.seconds() == pytest.approx({("update", None): 0.001 + 0.005, ("sort", None): 0.003})
