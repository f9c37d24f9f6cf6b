"""Drawn tables, plans, formats, pooling, weights and batch shapes, against the unsharded module."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import recplug
from recplug.config import load_config
from recplug.planning.report import report_plan
from tests.embedding.test_weights import learned_weights_beside_twin
from tests.embedding.twins import Case, T, Twin, batch_of, collection, gradient_for, local_parts, train_beside_twin
from tests.ranks import on_ranks

WORLDS = [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2)]  # ranks, hosts
SEQUENCE_SHARDINGS = ("table_wise", "column_wise", "row_wise", "data_parallel", None)
SHARDINGS = ("table_row_wise", "table_column_wise", "grid", *SEQUENCE_SHARDINGS)
FORMATS = st.sampled_from(["mx4", "mx8", "bf16", "fp16", "fp32"])
# The largest error, as a share of the largest magnitude in the row.
ERROR = {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "mx4": 1 / 5, "mx8": 1 / 127}


@st.composite
def entries(draw, dim, world_size, hosts, shardings, lossy, dedup):
    sharding, per_host = draw(st.sampled_from(shardings)), world_size // hosts
    blocks = draw(st.sampled_from([count for count in (2, 1, 3) if dim % count == 0]))
    a_host = st.integers(0, hosts - 1).map(lambda host: list(range(host * per_host, (host + 1) * per_host)))
    entry = {"sharding": sharding, "dedup": dedup and draw(st.sampled_from([True, True, False]))}
    if draw(st.booleans()):  # or the planner picks the ranks
        if sharding == "table_wise":
            entry["rank"] = draw(st.integers(0, world_size - 1))
        elif sharding in ("column_wise", "table_column_wise"):
            choices = range(world_size) if sharding == "column_wise" else draw(a_host)
            entry["ranks"] = [draw(st.sampled_from(choices)) for _ in range(blocks)]
        elif sharding in ("table_row_wise", "grid"):
            entry["ranks"] = [rank for _ in range(blocks if sharding == "grid" else 1) for rank in draw(a_host)]
    if lossy and sharding != "data_parallel":
        entry["comm"] = {
            "forward": draw(FORMATS),
            "backward": draw(FORMATS),
            "group_size": draw(st.sampled_from([8, 32])),
        }
    return entry


@st.composite
def cases(draw, world_size, hosts, lossy=False, sequence=False):
    dims = st.sampled_from([12, 1, 10, 8, 48, 3])
    dims = st.just(draw(dims)) if sequence else dims
    features = st.lists(st.sampled_from("abcd"), min_size=1, max_size=2, unique=True).map(tuple)
    tables = tuple(
        T(
            f"t{index}",
            draw(dims),
            draw(st.sampled_from([17, 2, 40])),
            draw(features),
            not sequence and draw(st.booleans()),
        )
        for index in range(draw(st.integers(1, 5)))
    )
    dedup = draw(st.booleans())
    shardings = SEQUENCE_SHARDINGS if sequence else SHARDINGS
    config = {
        "cluster": {"hosts": hosts},
        "indices": draw(st.sampled_from(["auto", "int64"])),
        # A large eps, because Adagrad's first step is the sign of a gradient that may be rounding noise.
        "optimizer": {"name": draw(st.sampled_from(["rowwise_adagrad", "adagrad"])), "lr": 0.1, "eps": 0.01},
        "tables": {
            table.name: draw(entries(table.dim, world_size, hosts, shardings, lossy, dedup)) for table in tables
        },
    }
    if lossy or draw(st.booleans()):
        config["optimizer"] = {"name": "sgd", "lr": 1.0}
    sizes = tuple(draw(st.sampled_from([3, 7, 0, 1])) for _ in range(world_size))
    weighted = not sequence and draw(st.booleans())
    return Case(tables, config, sizes, weighted, seed=draw(st.integers(0, 99)), variable=draw(st.booleans()))


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=25)
@given(data=st.data())
def test_lossless_equals_unsharded(world_size, hosts, data):
    on_ranks(world_size, train_beside_twin, data.draw(cases(world_size, hosts)))


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS[-2:])
@settings(max_examples=10)
@given(data=st.data())
def test_weights_get_their_gradient(world_size, hosts, data):
    case = replace(data.draw(cases(world_size, hosts)), weighted=True, batch_sizes=(4, 5, 6, 7))
    on_ranks(world_size, learned_weights_beside_twin, case, {0, 2})


def _row_bounds(values, case, direction):
    """For each value, the most that the table's format can change it."""
    tables = [table for table in case.tables for _ in table.keys]
    parts = values.detach().abs().split([table.dim for table in tables], dim=1)
    formats = [case.config["tables"][table.name].get("comm", {}).get(direction, "fp32") for table in tables]
    return torch.cat(
        [ERROR[name] * part.amax(1, True).expand_as(part) for name, part in zip(formats, parts, strict=True)], 1
    )


def _within_the_formats_bounds(case):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = collection(case.tables, case.weighted)
    twin, magnitudes = Twin(module, case), Twin(module, case)
    # With each row at its largest magnitude, the output bounds any sum of a bag's parts, and backward sums the errors.
    for weight in magnitudes.module.parameters():
        weight.data = weight.data.abs().amax(1, True).expand_as(weight).clone()
    config = load_config(case.config)
    predicted = report_plan(module, config, np.array(case.batch_sizes), "cpu").wire_bytes[rank]
    model = recplug.shard(module, config)
    values = model(batch_of(case, rank, 0)).values()
    values.backward(gradient_for(values, rank, 0))
    for peer in range(world_size):
        (_, exact), (_, largest) = twin(batch_of(case, peer, 0)), magnitudes(batch_of(case, peer, 0))
        if peer == rank:
            assert ((values - exact).abs() <= _row_bounds(largest, case, "forward") + 1e-5).all()
        gradient = gradient_for(exact, peer, 0) / world_size
        exact.backward(gradient)
        largest.backward(_row_bounds(gradient, case, "backward"))
    twin.step(model.plan.plan[""])
    for (key, expected), bounds in zip(twin.module.state_dict().items(), magnitudes.module.parameters(), strict=True):
        for part, place in local_parts(model.state_dict()[key]):
            slack = 0 if bounds.grad is None else bounds.grad[place]
            assert ((part - expected[place]).abs() <= slack + 1e-5).all()
    sent = recplug.wire_stats(model).wire_bytes
    if not case.variable:
        assert sent <= predicted if any(config.dedup_of(table.name) for table in case.tables) else sent == predicted


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=20)
@given(data=st.data())
def test_lossy_is_within_bounds_and_sends_what_the_plan_predicts(world_size, hosts, data):
    on_ranks(world_size, _within_the_formats_bounds, data.draw(cases(world_size, hosts, lossy=True)))
