"""Drawn uses of a drawn model, against the unsharded module: extra forwards and reads, modes, freezes and saves."""

import tempfile

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import recplug
from tests.embedding.cases import WORLDS, cases
from tests.embedding.twins import Twin, assert_same_weights, batch_of, collection, gradient_for
from tests.ranks import on_ranks

READS = st.tuples(
    st.integers(0, 2), st.sampled_from(["values", "key", "wait"]), st.sampled_from(["no_grad", "inference", "grad"])
)
MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": torch.enable_grad}
STEPS = st.fixed_dictionaries(
    {
        "frozen": st.sets(st.sampled_from(["t0", "t1", "t2"]), max_size=2),
        "training": st.booleans(),
        # A forward is in the loss, or has a graph that all ranks drop, or has no graph.
        "forwards": st.lists(st.sampled_from(["loss", "loss", "grad", "no_grad", "inference"]), min_size=1, max_size=3),
        "reads": st.lists(st.lists(READS, max_size=3), min_size=4, max_size=4),  # by rank
        "reversed": st.lists(st.booleans(), min_size=4, max_size=4),  # the order in which a rank builds its loss
        "by_key": st.booleans(),
        "save": st.sampled_from([None, None, "state_dict", "state_dict before backward", "checkpoint"]),
    }
)


def _use_beside_twin(case, frozen_at_first, steps, folder):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    module = collection(case.tables, case.weighted, seed=case.seed)
    module.embedding_bags["t0"].requires_grad_(not frozen_at_first)
    twin, model = Twin(module, case), recplug.shard(module, case.config)
    keys = model.module.layout.names
    for number, step in enumerate(steps):
        for each in (model.module, twin.module):
            for name, bag in each.train(step["training"]).embedding_bags.items():
                bag.requires_grad_(name not in step["frozen"])
        results = []
        for index, kind in enumerate(step["forwards"]):
            with MODES.get(kind, torch.enable_grad)():
                result = model(batch_of(case, rank, 3 * number + index))
                results.append((result, [result[key] for key in keys]))
        for index, how, mode in step["reads"][rank]:
            result, items = results[index % len(results)]
            with MODES[mode]():
                (result.values() if how == "values" else items[0] if how == "key" else result.wait().values()).sum()

        losses, used = [], [index for index, kind in enumerate(step["forwards"]) if kind == "loss"]
        for index in reversed(used) if step["reversed"][rank] else used:
            result, items = results[index]
            values = torch.cat(items, dim=1) if step["by_key"] else result.values()
            losses.append((values * gradient_for(values, rank, 3 * number + index)).sum())
            for peer in range(world_size):
                _, expected = twin(batch_of(case, peer, 3 * number + index))
                if peer == rank:
                    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-4)
                if expected.requires_grad:
                    expected.backward(gradient_for(expected, peer, 3 * number + index) / world_size)
        if step["save"] == "state_dict before backward":
            model.state_dict(), model.fused_optimizer.state_dict()
        if losses:
            sum(losses).backward()
        twin.step(model.plan.plan[""])
        if step["save"] == "state_dict":
            model.load_state_dict(model.state_dict())
            model.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())
        elif step["save"] == "checkpoint":
            recplug.save_checkpoint(folder, model)
            model = recplug.shard(collection(case.tables, case.weighted, seed=100), case.config)
            recplug.load_checkpoint(folder, model)
    assert_same_weights(model.state_dict(), twin.module.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("world_size", "hosts"), WORLDS[1:])
@settings(max_examples=15)
@given(data=st.data())
def test_uses_change_nothing(world_size, hosts, data):
    case, steps = data.draw(cases(world_size, hosts)), data.draw(st.lists(STEPS, min_size=2, max_size=4))
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(world_size, _use_beside_twin, case, data.draw(st.booleans()), steps, folder)
