"""Drawn tables, plans, formats, pooling, weights, batch shapes and scripts, against the unsharded module."""

import tempfile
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
from tests.embedding.cases import SHARDINGS, WORLDS, cases, entries
from tests.embedding.twins import (
    SCHEDULERS,
    Script,
    Twin,
    batch_of,
    collection,
    gradient_for,
    learned_weights_beside_twin,
    local_parts,
    train_beside_twin,
)
from tests.ranks import on_ranks

# The largest error, as a share of the largest magnitude in the row.
ERROR = {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "mx4": 1 / 5, "mx8": 1 / 127}


@st.composite
def scripted_cases(draw, world_size, hosts):
    case = draw(cases(world_size, hosts))
    rates = {table.name: draw(st.sampled_from([{}, {"optimizer": {"lr": 0.03}}])) for table in case.tables}
    tables, resume = {name: entry | rates[name] for name, entry in case.config["tables"].items()}, None
    if draw(st.sampled_from([False, False, False, True])):
        resume = {
            table.name: draw(entries(table.dim, world_size, hosts, SHARDINGS, False, True)) | rates[table.name]
            for table in case.tables
        }
        if case.config["optimizer"]["name"] == "rowwise_adagrad":  # whose result depends on the column shards
            case.config["optimizer"]["name"] = "adagrad"
    scale, overflow = draw(st.sampled_from([(None, None), (65536.0, None), (1024.0, 0), (1024.0, 1)]))
    script = Script(scale, overflow, draw(st.sampled_from([None, *SCHEDULERS])), resume)
    steps = 3 if resume or overflow is not None else 2
    return replace(case, config=case.config | {"tables": tables}, steps=steps), script


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=25)
@given(data=st.data())
def test_lossless_equals_unsharded(world_size, hosts, data):
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(world_size, train_beside_twin, *data.draw(scripted_cases(world_size, hosts)), folder)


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
    # A row-wise table's bytes depend on the ids, and test_traffic.py counts them.
    if not case.variable and not any(table.sparse_replies for table in model.module.layout.tables):
        assert sent <= predicted if any(config.dedup_of(table.name) for table in case.tables) else sent == predicted


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS)
@settings(max_examples=20)
@given(data=st.data())
def test_lossy_is_within_bounds_and_sends_what_the_plan_predicts(world_size, hosts, data):
    on_ranks(world_size, _within_the_formats_bounds, data.draw(cases(world_size, hosts, lossy=True)))
