"""Which optimizer a table gets, and what a user is told of it."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import yaml
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad, optimizers
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recplug
from recplug.config import ShardingConfig
from recplug.embedding.optim.arguments import model_params
from tests.embedding.models import Batch, Model
from tests.embedding.twins import T, assert_same_weights, collection, make_batch, sequences
from tests.ranks import logged_warnings, on_ranks

ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.5, "eps": 0.25}
EXTERNAL = {"sharding": "data_parallel", "optimizer": {"name": "external"}}


def _chosen(config, in_backward=None, fused_params=None):
    module = nn.ModuleList([collection([T("a"), T("b")]), sequences([T("s")])])
    if in_backward:
        arguments = copy.deepcopy(in_backward[1])
        _apply_optimizer_in_backward(in_backward[0], module.parameters(), arguments)
    with logged_warnings() as said:
        try:
            params = recplug.shard(module, config, fused_params=fused_params).module[0].layout.table("a").fused_params
        except recplug.ConfigError as error:
            return str(error), said
    assert not in_backward or arguments == in_backward[1], "the user's dict has changed"
    return (params.get("optimizer", EmbOptimType.EXACT_SGD).name, params.get("learning_rate"), params.get("eps")), said


def own(**keys):
    return {"tables": {"a": {"optimizer": keys}}}


IN_BACKWARD = torch.optim.Adagrad, {"lr": 0.5, "eps": 0.25, "lr_decay": 0, "foreach": False}
KEPT = "EXACT_ADAGRAD", 0.5, 0.25


@pytest.mark.parametrize(
    ("config", "in_backward", "fused_params", "expected", "warning"),
    [
        ({}, None, None, ("EXACT_SGD", None, None), "like 1 more, has no optimizer.*SGD.*0.01"),
        ({"optimizer": {"step": "manual"}}, None, None, ("EXACT_SGD", None, None), "has no optimizer"),
        ({}, IN_BACKWARD, None, KEPT, None),
        ({"optimizer": {"step": "manual"}}, IN_BACKWARD, None, KEPT, None),
        ({"optimizer": {"max_gradient": 1, "step": "backward"}}, None, ADAGRAD, KEPT, None),
        ({"optimizer": {"name": "adagrad", "lr": 0.5}}, None, ADAGRAD, KEPT, None),
        (
            {"optimizer": {"lr": 0.05}},
            IN_BACKWARD,
            None,
            ("EXACT_SGD", 0.05, None),
            r"adagrad\(lr=0.5, eps=0.25\) from the model.*sgd\(lr=0.05\)",
        ),
        (
            own(lr=0.1),
            None,
            ADAGRAD,
            ("EXACT_ADAGRAD", 0.1, 0.25),
            r"Table 'a' has adagrad\(lr=0.5\) from fused_params",
        ),
        (own(name="sgd"), IN_BACKWARD, None, ("EXACT_SGD", 0.5, None), r"replaces with sgd\(lr=0.5\)"),
        (own(eps=1) | {"optimizer": {"name": "adagrad"}}, None, None, ("EXACT_ADAGRAD", 0.01, 1), None),
        ({"optimizer": {}}, (torch.optim.RMSprop, {}), None, ("EXACT_SGD", 0.01, None), "RMSprop.*from the model"),
        ({}, (torch.optim.SGD, {}), None, ("EXACT_SGD", 0.001, None), None),
        ({}, (torch.optim.Adam, {}), None, ("ADAM", 0.001, 1e-8), None),
        ({}, (RowWiseAdagrad, {}), None, ("EXACT_ROWWISE_ADAGRAD", 0.01, 1e-10), None),
        ({}, (torch.optim.Adagrad, {"lr": 0.5}), {"eps": 0.25}, KEPT, None),
        ({}, (optimizers.SGD, {}), None, ("EXACT_SGD", None, None), "has no lr in its SGD"),
        ({}, None, ADAGRAD | {"beta1": 0.5}, KEPT, "ignores beta1 .*adagrad has none"),
        ({}, None, ADAGRAD | {"max_gradient": 2}, KEPT, "ignores max_gradient .*needs gradient_clipping"),
        ({}, None, ADAGRAD | {"cache_load_factor": 0.1}, KEPT, "ignores cache_load_factor"),
    ],
)
def test_no_optimizer_changes_without_a_word(config, in_backward, fused_params, expected, warning):
    (found, said), (_, said_by_rank_1) = on_ranks(2, _chosen, config, in_backward, fused_params)
    assert found == expected and len(said) == bool(warning) and not said_by_rank_1
    assert not warning or re.search(warning, said[0]), said


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, "has no momentum"),
        (torch.optim.SGD, {"maximize": True}, "has no maximize"),
        (torch.optim.Adagrad, {"weight_decay": 0.1}, "has no weight_decay"),
        (torch.optim.Adagrad, {"lr_decay": 0.1}, "has no lr_decay"),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}, "has no initial_accumulator_value"),
        (RowWiseAdagrad, {"weight_decay": 0.1}, "no weight_decay for FP32 tables on CPU"),
        (torch.optim.Adam, {}, "only on a GPU"),
        (torch.optim.AdamW, {}, "only on a GPU"),
        (torch.optim.SparseAdam, {}, "only on a GPU"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "Adam with an L2 weight_decay"),
        (torch.optim.RMSprop, {}, "RMSprop, which FBGEMM does not have"),
    ],
)
def test_an_optimizer_that_would_not_be_followed_is_refused(kind, arguments, message):
    for refusal, _ in on_ranks(2, _chosen, {"backward_kernel": "fbgemm"}, (kind, {"lr": 0.5, **arguments})):
        assert refusal.startswith("table 'a'") and message in refusal


@pytest.mark.parametrize(
    ("fused_params", "message"),
    [
        ({"optimizer": EmbOptimType.LARS_SGD}, "state of lars_sgd"),
        ({"optimizer": EmbOptimType.NONE}, "FBGEMM does not have"),
        ({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "max_norm": 1.0}, "max_norm"),
        ({"learnig_rate": 0.1}, "has no learnig_rate"),
        ({"table_names": ["x"]}, "TorchRec sets table_names itself"),
    ],
)
def test_fused_params_that_would_not_be_followed_are_refused(fused_params, message):
    assert message in on_ranks(1, _chosen, {}, None, fused_params)[0][0]


def _step_of_a_tiny_gradient():
    module = collection([T("a", rows=1)])
    before = module.embedding_bags["a"].weight.detach().clone()
    _apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 0.1})
    model = recplug.shard(module)
    (model(KeyedJaggedTensor(["a"], torch.tensor([0]), lengths=torch.tensor([1]))).values().sum() * 1e-8).backward()
    return before - recplug.full_state_dict(model)["embedding_bags.a.weight"]


def test_an_argument_that_is_left_out_has_the_class_default():
    torch.testing.assert_close(
        on_ranks(1, _step_of_a_tiny_gradient)[0], torch.full((1, 8), 0.1 * 1e-8 / (1e-8 + 1e-10))
    )


def _held_by_a_dense_optimizer(kind, built):
    """Returns the refusal. If that has a line for the config, the tables then train as under the dense optimizer."""
    tables, config = [T("a", rows=2)], {"tables": {"a": {"sharding": "table_wise", "rank": 1}}}
    module, twin, batch = Model(tables), Model(tables), Batch(make_batch(tables, 16, 0))
    optimizer = kind(module.parameters()) if built == "before sharding" else None
    model = recplug.shard(module, config)
    optimizer = kind(model.parameters()) if built == "after sharding" else optimizer
    with pytest.raises(recplug.ConfigError, match="holds table 'a'") as refusal:
        model(batch)[0].backward()
        kind(model.parameters()).step()
    if optimizer:
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    line = re.findall("`([^`]*: [^`]*)`", str(refusal.value))[0]
    if line.startswith("optimizer"):
        model = recplug.shard(Model(tables), config | yaml.safe_load(line))
        for each, optimizer in [(model, kind(model.parameters())), (twin, kind(twin.parameters()))] * 2:
            optimizer.zero_grad()
            each(batch)[0].backward()
            optimizer.step()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    return line


@pytest.mark.parametrize(
    ("kind", "built", "line"),
    [
        (torch.optim.Adam, "after sharding", "optimizer: {name: adam, lr: 0.001, "),
        (partial(torch.optim.AdamW, lr=0.1, betas=(0.0, 0.5)), "before sharding", "weight_decay: 0.01"),
        (torch.optim.Adagrad, "after a backward", "optimizer: {name: adagrad, lr: 0.01, eps: 1e-10}"),
        (partial(torch.optim.SGD, momentum=0.9), "after sharding", "{name: external}"),
    ],
)
def test_a_table_without_an_optimizer_that_a_dense_one_holds_is_refused(kind, built, line):
    assert all(line in each for each in on_ranks(2, _held_by_a_dense_optimizer, kind, built))


def test_torchs_adams_become_fbgemms():
    weight = nn.Parameter(torch.ones(1))
    _apply_optimizer_in_backward(torch.optim.AdamW, [weight], {"lr": 0.5, "betas": (0.25, 0.75)})
    expected = {
        "optimizer": EmbOptimType.ADAM,
        "learning_rate": 0.5,
        "beta1": 0.25,
        "beta2": 0.75,
        "eps": 1e-8,
        "weight_decay": 0.01,
    }
    assert model_params(weight) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (own(name="external"), "needs `sharding: data_parallel`"),
        ({"tables": {"a": EXTERNAL | {"optimizer": {"name": "external", "lr": 1}}}}, "remove `lr`"),
        ({"optimizer": {"name": "external"}}, "optimizer.name"),
    ],
)
def test_external_is_for_data_parallel_tables(config, message):
    with pytest.raises(recplug.ConfigError, match=message):
        recplug.sharders(config)


@pytest.mark.parametrize("block", [{"step": "manual"}, {"max_gradient": 1}, {"lr": 0.01, "step": "manual"}, {}])
def test_a_config_that_is_written_out_keeps_its_meaning(block):
    config = ShardingConfig(optimizer=block)
    assert ShardingConfig(**config.model_dump()).optimizer.chooses == config.optimizer.chooses


@pytest.mark.parametrize("config", [{"optimizer": {"step": "manual"}}, {"optimizer": {"max_gradient": 1}}, own(lr=1)])
def test_a_module_that_recplug_does_not_shard_refuses_what_it_would_ignore(config):
    tables = collection([T("a")]).embedding_bag_configs()
    module = FusedEmbeddingBagCollection(tables, torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
    with pytest.raises(recplug.ConfigError, match="table 'a' cannot have"):
        recplug.plan(module, config, world_size=2)


def _each_with_its_own(folder):
    tables = [T("user"), T("item"), T("country", dim=6, features=("country", "user"))]
    config = {
        "optimizer": {"name": "adagrad", "lr": 0.1, "eps": 0.1},
        "tables": {
            "user": {"sharding": "row_wise", "optimizer": {"name": "rowwise_adagrad", "eps": 0.2}},
            "country": EXTERNAL,
        },
    }
    twin = Model(tables)
    bags = twin.sparse.embedding_bags
    dense = [bags["country"].weight, *twin.dense.parameters()]
    twin_optimizers = [
        RowWiseAdagrad(bags["user"].parameters(), 0.1, eps=0.2),
        torch.optim.Adagrad(bags["item"].parameters(), 0.1, eps=0.1),
        torch.optim.Adam(dense),
    ]
    for step in range(3):
        model = recplug.shard(Model(tables), config)
        adam = KeyedOptimizerWrapper(dict(in_backward_optimizer_filter(model.named_parameters())), torch.optim.Adam)
        optimizer = GradientClippingOptimizer(adam, GradientClipping.NORM, 0.5)
        if step:
            recplug.load_checkpoint(folder, model, optimizer)
        batches = [Batch(make_batch(tables, 5, 2 * step + peer)) for peer in range(2)]
        model(batches[dist.get_rank()])[0].backward()
        twin.zero_grad()
        (sum(twin(batch)[0] for batch in batches) / 2).backward()
        torch.testing.assert_close(model.module.sparse.embedding_bags["country"].weight.grad, dense[0].grad)
        nn.utils.clip_grad_norm_(dense, 0.5)
        for each in (optimizer, *twin_optimizers):
            each.step()
        assert_same_weights(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
        recplug.save_checkpoint(folder, model, optimizer)


def test_each_table_trains_under_its_own_optimizer_and_an_external_one_is_clipped(tmp_path):
    on_ranks(2, _each_with_its_own, tmp_path)


def _load_other_rates(folder):
    tables, config = [T("a"), T("b")], {"optimizer": {"lr": 0.1}}
    recplug.save_checkpoint(
        folder, recplug.shard(collection(tables), config | {"tables": {"b": {"optimizer": {"lr": 3}}}})
    )
    model = recplug.shard(collection(tables, seed=1), config | {"tables": {"*": {"sharding": "table_wise", "rank": 1}}})
    with pytest.raises(recplug.InputError, match=r"different learning rates.*keep_learning_rates"):
        recplug.load_checkpoint(folder, model)
    assert_same_weights(model.state_dict(), collection(tables, seed=1).state_dict(), rtol=0, atol=0)
    recplug.load_checkpoint(folder, model, keep_learning_rates=True)
    apart = recplug.shard(collection(tables), config | {"tables": {"a": {"optimizer": {"lr": 7}}}})
    recplug.load_checkpoint(folder, apart)
    return [[group["lr"] for group in each.fused_optimizer.param_groups] for each in (model, apart)]


def test_a_saved_rate_does_not_spread_to_a_neighbour(tmp_path):
    assert on_ranks(2, _load_other_rates, tmp_path) == [[[0.1], [0.1, 3]]] * 2
