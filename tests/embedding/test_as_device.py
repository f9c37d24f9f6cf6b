"""The step's device branches on CPU: parity, the budgets of host work, and the pipelines' streams. See as_device.py."""

import copy
import inspect
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec.distributed import train_pipeline
from torchrec.distributed.train_pipeline import train_pipelines

import recplug
from recplug.embedding.input import input_dist
from recplug.embedding.input.ids_all_to_all import ReceivedBags
from recplug.embedding.input.validate import BatchValidator
from recplug.embedding.lookup.tbe import FbgemmTbe, Tbe
from recplug.embedding.step import StepContext
from recplug.exchange import all_to_all
from recplug.utils.arrays import on_device
from tests.as_device import DEVICE, as_device
from tests.embedding.cases import cases
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import (
    Case,
    T,
    Twin,
    collection,
    learned_weights_beside_twin,
    local_parts,
    make_batch,
    sequences_beside_twin,
    train_beside_twin,
)
from tests.embedding.wrapped import dynamic, managed, processed, raw_batch
from tests.ranks import close_ranks, on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
FBGEMM = {"backward_kernel": "fbgemm"}  # as on CUDA


def on_two(function, *args):
    return on_ranks(2, function, *args, interpreted=True)


@pytest.fixture(scope="module", autouse=True)
def _free_the_interpreted_ranks():
    yield
    close_ranks(2)


def _parity(kernels, check, case, *args):
    with as_device(kernels) as device:
        check(replace(case, config=case.config | FBGEMM), *args)
    return {name for kind, name in device.log if kind == "launches"}


@pytest.mark.parametrize(("world_size", "hosts"), [(2, 1), (4, 2)])
@settings(max_examples=6)
@given(data=st.data())
def test_the_references_equal_the_unsharded_module(world_size, hosts, data):
    case = data.draw(cases(world_size, hosts))
    on_ranks(world_size, _parity, "torch", train_beside_twin, case)


@settings(max_examples=6)
@given(case=cases(2, 1, sequence=True))
def test_the_references_equal_the_unsharded_sequences(case):
    on_ranks(2, _parity, "torch", sequences_beside_twin, case)


def _each_sharding(shardings, mean=False, weighted=False):
    """Few rows, so that bags repeat. One rank has a variable batch."""
    tables = tuple(T(name, 6, 5, mean=mean and index % 2 == 0) for index, name in enumerate(shardings))
    config = {"tables": {name: {"sharding": name, "dedup": True} for name in shardings}, "optimizer": {"lr": 1.0}}
    return Case(tables, config, (9, 6), weighted, steps=1, variable=True)


POOLED = "row_wise", "table_row_wise", "column_wise", "table_wise", "data_parallel", "grid"
SEQUENCES = "row_wise", "column_wise", "table_wise", "data_parallel"
PARITY = {
    "pooled": (train_beside_twin, _each_sharding(POOLED, mean=True)),
    "weighted": (train_beside_twin, _each_sharding(POOLED[::3], mean=True, weighted=True)),
    "learned weights": (learned_weights_beside_twin, _each_sharding(POOLED[1::2], mean=True, weighted=True), {0}),
    "sequences": (sequences_beside_twin, _each_sharding(SEQUENCES)),
}


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("name", PARITY)
def test_every_sharding_equals_the_unsharded_module(name, kernels):
    for launched in on_two(_parity, kernels, *PARITY[name]):
        assert ({"pack", "unpack"} <= launched) == (kernels == "triton")


def _lossy(kernels):
    """Two batches with an id out of range, their gradients summed and clipped, and then one step."""
    case, rank = _each_sharding(POOLED[::3]), dist.get_rank()
    options = {"comm": {"forward": "mx4", "backward": "bf16"}, "bad_ids": "drop"}
    config, results = case.config | FBGEMM | options | {"optimizer": {"lr": 1.0, "step": "manual"}}, []
    with as_device(kernels) if kernels else nullcontext():
        model = recplug.shard(collection(case.tables), config)
        for step in range(2):
            batch = make_batch(case.tables, 6, 10 * step + rank)
            batch[case.tables[0].name].values()[0] = 99
            results.append(model(batch.to(model.device)).values().cpu())
            results[-1].square().sum().backward()
        results.append(recplug.clip_grad_norm_(model, 0.1).cpu())
        model.fused_optimizer.step()
        results += [part.cpu() for tensor in model.state_dict().values() for part, _ in local_parts(tensor)]
    return [each.detach() for each in results]


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_lossy_formats_bad_ids_and_clipping_equal_the_hosts(kernels):
    torch.testing.assert_close(on_two(_lossy, kernels), on_two(_lossy, None))


# The most launches, uploads and syncs of a step, for 26 tables on two ranks. The input dist ends at the TBE's input.
BUDGETS = {
    ("table_wise", False): {"input dist": (12, 3, 2), "output dist": (2, 2, 0), "backward": (3, 2, 0)},
    ("row_wise", True): {"input dist": (33, 4, 4), "output dist": (5, 4, 0), "backward": (6, 4, 0)},
}


def _within_budget(sharding, dedup, count=26):
    tables, logs = [T(f"t{index}", rows=6) for index in range(count)], {}
    with as_device("triton") as device:
        config = {"tables": {"*": {"sharding": sharding, "dedup": dedup}}} | FBGEMM
        sparse = recplug.shard(collection(tables), config).module
        ctx, features = sparse.create_context(), make_batch(tables, 8, 2 * dist.get_rank()).to(DEVICE)
        with device.counted() as logs["input dist"]:
            outputs = sparse.compute(ctx, sparse.input_dist(ctx, features).wait().wait())
        del logs["input dist"][logs["input dist"].index(("launches", "FBGEMM's forward")) :]
        assert len(outputs) == 1
        with device.counted() as logs["output dist"]:
            values = sparse.output_dist(ctx, outputs).wait().values()
        gradient = torch.ones_like(values)
        with device.counted() as logs["backward"]:
            values.backward(gradient)
    for stage, log in logs.items():
        for kind, most in zip(("launches", "uploads", "syncs"), BUDGETS[sharding, dedup][stage], strict=True):
            found = [name for each, name in log if each == kind]
            assert len(found) <= most, f"the {stage} has {len(found)} {kind}, and a budget of {most}: {found}"


@pytest.mark.parametrize(("sharding", "dedup"), BUDGETS)
def test_a_step_is_within_its_budget(sharding, dedup):
    on_two(_within_budget, sharding, dedup)


def _through_pipeline(kernels, name, shardings=POOLED[:1], lookup_stream=None, with_state_dicts=False):
    """TorchRec's own pipeline, with the streams that it would make for a GPU."""
    case = _each_sharding(shardings, mean=True)
    tables, config = case.tables, case.config | {"optimizer": {"lr": 0}}
    module = Model(tables)
    twin = Twin(module.sparse, case)
    batches = [make_batch(tables, 8, 10 * step + dist.get_rank()) for step in range(4)]
    with as_device(kernels) as device:
        model, streams = recplug.shard(module, config | FBGEMM), device.streams
        options = {"start_batch": 1} if name == "TrainPipelineSemiSync" else {}
        pipeline = getattr(train_pipelines, name)(model, dense_optimizer(model), DEVICE, **options)
        pipeline._stream_context = streams.stream
        pipeline._memcpy_stream, pipeline._data_dist_stream = streams.new("memcpy"), streams.new("data dist")
        pipeline._emb_lookup_stream = streams.new(lookup_stream) if lookup_stream else pipeline._data_dist_stream
        loader = map(Batch, batches)
        outputs = []
        for _ in batches:
            outputs.append(pipeline.progress(loader))  # a copy to the host would hide races
            if with_state_dicts:  # which copy the padded tables on the default stream
                model.state_dict()
        for values, batch in zip(outputs, batches, strict=True):
            torch.testing.assert_close(values.cpu(), twin(batch)[1])


# The references and the replicas wait for the device, which can hide a race. Triton's exchange never does.
PIPELINES = {
    "sparse dist": ("torch", "TrainPipelineSparseDist", POOLED),
    "fused": ("torch", "TrainPipelineFusedSparseDist", POOLED),
    "fused, with Triton": ("triton", "TrainPipelineFusedSparseDist", POOLED[:2]),
    "fused, on a third stream": ("torch", "TrainPipelineFusedSparseDist", POOLED, "lookup"),
    "fused, with state dicts": ("torch", "TrainPipelineFusedSparseDist", POOLED[:1], None, True),
    "semi-sync": ("torch", "TrainPipelineSemiSync", POOLED),
    "semi-sync, with Triton": ("triton", "TrainPipelineSemiSync"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_orders_and_records_its_streams(name):
    on_two(_through_pipeline, *PIPELINES[name])


def _stepped_outside_backward(sharding):
    """The update runs on the default stream, between a backward and a lookup that both run on another."""
    tables, reads = [T("a", rows=6)], []
    config = {"tables": {"*": {"sharding": sharding}}, "optimizer": {"step": "manual"}} | FBGEMM
    module, batches, look_up = Model(tables), [make_batch(tables, 99, step) for step in range(3)], FbgemmTbe.forward

    def through_the_table(tbe, bags):  # FBGEMM's own reads and writes are hidden from the streams
        reads.append(tbe.module.split_embedding_weights()[0].data.mul_(1))
        return look_up(tbe, bags)

    with as_device("torch") as device, patch.object(FbgemmTbe, "forward", through_the_table):
        model, streams = recplug.shard(module, config), device.streams
        optimizer = dense_optimizer(model)
        optimizer.step = lambda: (recplug.clip_grad_norm_(model, 1.0), model.fused_optimizer.step())
        pipeline = train_pipelines.TrainPipelineFusedSparseDist(model, optimizer, DEVICE)
        pipeline._stream_context, pipeline._memcpy_stream = streams.stream, streams.new("memcpy")
        pipeline._data_dist_stream = pipeline._emb_lookup_stream = streams.new("data dist")
        loader = map(Batch, batches)
        for _ in batches:
            pipeline.progress(loader)
    return len(reads)


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_a_lookup_waits_for_a_step_on_another_stream(sharding):
    assert min(on_two(_stepped_outside_backward, sharding)) >= 6


def _after_the_check(extra):
    read = BatchValidator.read

    def planted(validator, features):
        batch = read(validator, features)
        extra(batch.bags)
        return batch

    return patch.object(BatchValidator, "read", planted)


def _nothing(owner, name):
    return patch.object(owner, name, lambda *_: None)


def _budget():
    _within_budget("table_wise", False, 2)


def _pipeline(name):
    return lambda: _through_pipeline("torch", name)


def _host_table():
    return patch.object(input_dist, "on_device", lambda array, _: torch.from_numpy(array))


PLANTED = {
    "launch": (lambda: _after_the_check(lambda bags: bags.ids + 1), _budget, r"input dist has \d+ launches"),
    "upload": (
        lambda: _after_the_check(lambda bags: on_device(bags.id_counts, bags.ids.device)),
        _budget,
        r"input dist has \d+ uploads",
    ),
    "sync": (lambda: _after_the_check(lambda bags: bags.ids[0].item()), _budget, r"input dist has \d+ syncs"),
    "host tensor in an operator": (
        lambda: _after_the_check(lambda bags: bags.ids + torch.arange(len(bags.ids))),
        _budget,
        "add is given a host tensor",
    ),
    "host tensor in a kernel": (
        _host_table,
        lambda: _within_budget("row_wise", True, 2),
        r"_\w+ is given a host tensor",
    ),
    "device tensor in NumPy": (lambda: _after_the_check(lambda bags: bags.ids.numpy()), _budget, "NumPy is given"),
    "unrecorded ids": (
        lambda: _nothing(ReceivedBags, "record_stream"),
        _pipeline("TrainPipelineSparseDist"),
        "data dist stream is used on the default stream without record_stream",
    ),
    "unrecorded row map": (
        lambda: _nothing(StepContext, "record_stream"),
        _pipeline("TrainPipelineSparseDist"),
        "data dist stream is used on the default stream without record_stream",
    ),
    "unrecorded wire": (
        lambda: patch.object(all_to_all, "devices", Mock()),
        _pipeline("TrainPipelineFusedSparseDist"),
        "data dist stream is used on the default stream without record_stream, at recplug.kernels",
    ),
    "no wait for the ids": (
        lambda: patch("recplug.utils.devices.current_stream", lambda _: None),
        _pipeline("TrainPipelineSemiSync"),
        "the default stream, which has not waited for a write on the NCCL stream",
    ),
}


def _planted(name):
    plant, run, message = PLANTED[name]
    with plant(), pytest.raises(AssertionError, match=message):
        run()


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(name):
    if name == "no wait for the ids" and hasattr(train_pipeline.utils, "_start_embedding_lookup_stream_synced"):
        pytest.skip("from TorchRec 1.9 on the pipeline waits too, so this is no fault")
    on_two(_planted, name)


def _with_the_tbes_current_device():
    source = textwrap.dedent(inspect.getsource(Tbe.__init__))
    exec(
        source.replace("module.D_offsets.device", "module.current_device"), vars(sys.modules[Tbe.__module__]), new := {}
    )
    config = {"tables": {"*": {"sharding": "data_parallel"}}} | FBGEMM
    with patch.object(Tbe, "__init__", new["__init__"]):
        recplug.shard(collection([T("a")]), config)
        with as_device("torch"), pytest.raises(Exception, match="'int' object has no attribute 'type'"):
            recplug.shard(collection([T("a")]), config)


def test_a_crash_that_only_a_cuda_tbe_causes_is_caught():
    on_ranks(1, _with_the_tbes_current_device)


def _wrapped_steps(kind):
    tables = [T("a", features=("a", "c")), T("b")]
    module = processed(tables) if kind == "positions" else managed(tables, kind == "bags", returns=True, interval=1)
    module = dynamic(tables, min_count=2, ttl=1, returns=True) if kind == "dynamic" else module
    config = {"tables": {"*": {"sharding": "row_wise"}}, "dedup": True, "optimizer": {"lr": 0.1}} | FBGEMM
    batches = [(make_batch if kind == "positions" else raw_batch)(tables, 9, n + dist.get_rank()) for n in (0, 10)]
    found = []
    for place, own in ((nullcontext(), copy.deepcopy(module)), (as_device("triton"), module)):
        with place:
            model = recplug.shard(own, config).module
            for batch in batches:
                result = model(batch.to(DEVICE))
                pooled, ids = result if isinstance(result, tuple) else (result, batch)
                values = pooled["b"].values() if kind == "sequences" else pooled.values()
                values.square().sum().backward()
            found.append([values.detach().cpu(), ids.values().cpu()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["positions", "bags", "sequences", "dynamic"])
def test_wrapped_collections_give_the_hosts_results(kind):
    on_two(_wrapped_steps, kind)
