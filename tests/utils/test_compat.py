"""The private names of TorchRec that recplug relies on still mean what it takes them to mean."""

import ast
import importlib
import re
from pathlib import Path

import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_node_group_size
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug
from recplug.utils import compat
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks

# An attribute of another object or module, apart from those of named tuples.
PRIVATE = r"\b(?!self\b|cls\b)\w+\._(?!_|replace|asdict|fields)\w+"


def _calls(source, function):
    """A comment that names it does not count."""
    nodes = ast.walk(ast.parse(source)) if function in source else ()
    return any(isinstance(node, ast.Call) and ast.unparse(node.func).endswith(function) for node in nodes)


def test_every_binding_of_the_default_sharders_is_listed():
    root = Path(torchrec.__file__).parent
    users = {
        ".".join(("torchrec", *path.relative_to(root).with_suffix("").parts))
        for path in root.rglob("*.py")
        if "test" not in str(path.relative_to(root)) and _calls(path.read_text(), "get_default_sharders")
    }
    assert users == set(compat.DEFAULT_SHARDER_MODULES)
    assert all(callable(importlib.import_module(name).get_default_sharders) for name in users)


def test_every_default_sharder_is_accounted_for():
    """A new one that trains tables needs the config's optimizer from `recplug.sharders`."""
    kinds = (sharder.module_type for sharder in get_default_sharders())
    assert {kind.__name__ for kind in kinds if not kind.__module__.startswith("torchrec.quant.")} <= {
        "EmbeddingBagCollection",
        "EmbeddingCollection",
        "FeatureProcessedEmbeddingBagCollection",
        "FusedEmbeddingBagCollection",  # it brings its own optimizer
        "ManagedCollisionEmbeddingBagCollection",
        "ManagedCollisionEmbeddingCollection",
        "PECEmbeddingCollection",
    }


def _stock_internals():
    module = collection([T("a"), T("b"), T("c")])
    for name, bag in module.embedding_bags.items():
        _apply_optimizer_in_backward(torch.optim.SGD, [bag.weight], {"lr": 0.5})
        assert compat.in_backward_optimizers(bag.weight) == ([torch.optim.SGD], {"lr": 0.5})
        compat.in_backward_optimizers(bag.weight)[1][compat.TBE_GROUP_KEY] = name == "b"
    plan = recplug.plan(module)
    sharded = DistributedModelParallel(module, plan=plan, sharders=[EmbeddingBagCollectionSharder()]).module

    kernels = list(compat.kernels(sharded))
    assert sorted(kernel.config.table_names() for kernel in kernels) == [["a", "c"], ["b"]]
    tbe = kernels[0].emb_module
    assert compat.tbe_storage(tbe).data_ptr() == tbe.split_embedding_weights()[0].data_ptr()

    before = set(vars(sharded))
    compat.mark_input_dist_ready(sharded)
    compat.set_fused_optimizer(sharded, "an optimizer")
    assert set(vars(sharded)) == before and sharded.fused_optimizer == "an optimizer"


def test_stock_internals():
    on_ranks(1, _stock_internals)


def _stock_state_entries():
    module = collection([T("a")])
    plan = recplug.plan(module)
    sharded = DistributedModelParallel(module, plan=plan, sharders=[EmbeddingBagCollectionSharder()]).module

    def rebuilt(entry):
        return compat.sharded_tensor(entry.local_shards(), entry.metadata(), compat.group_of(entry))

    before = sharded.state_dict()["embedding_bags.a.weight"]
    compat.map_state_entry(sharded, "a", rebuilt)
    after = sharded.state_dict()["embedding_bags.a.weight"]
    assert after is not before and after.local_tensor().data_ptr() == before.local_tensor().data_ptr()
    with compat.ranks_per_host(7):
        assert get_node_group_size() == 7
    assert get_node_group_size() == 1


def test_stock_state_entries():
    on_ranks(1, _stock_state_entries)


def test_a_marked_parameter_is_filtered():
    parameter = torch.nn.Parameter(torch.ones(1))
    compat.mark_stepped_in_backward(parameter, None)
    assert not list(in_backward_optimizer_filter([("p", parameter)]))


def test_private_names_of_other_objects_stay_in_one_module():
    package = Path(recplug.__file__).parent
    found = [
        f"{path.relative_to(package)}: {match}"
        for path in package.rglob("*.py")
        if path.name not in ("compat.py", "numba_compat.py")
        for match in re.findall(PRIVATE, path.read_text())
    ]
    assert found == []
