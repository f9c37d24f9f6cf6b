"""`dense_comm`, against float64 means of each rank's own gradient and against plain DDP."""

import contextlib
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeProcessGroup
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.model_parallel import DataParallelWrapper, DefaultDataParallelWrapper

import recplug
from recplug.app.data.sources import load_dataset
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.compare import train_pairs
from recplug.app.dlrm.config import load_job
from recplug.exchange import all_to_all, dense_gradients
from recplug.utils import distributed
from tests.ranks import logged_warnings, on_ranks

SIZES = [1, 70, 32, 5, 1000, 31, 257]
# Two roundings, each of at most half a step: 2**-7 of a group's largest value, and 2**-8 of a bf16 value.
ERROR = {"mx8": 2.1 * 2**-7, "bf16": 2.1 * 2**-8}


class Model(nn.Module):
    """The gradient of each dense parameter is what `forward` is given for it. Rank 0 alone owns a table."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 8, "t")])
        self.dense = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in SIZES)
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.unused = nn.Parameter(torch.ones(40))

    def forward(self, gradients):
        terms = [(each * gradient).sum().float() for each, gradient in zip(self.dense, gradients, strict=True)]
        ids = KeyedJaggedTensor(["t"], torch.tensor([1, 2]), lengths=torch.tensor([1, 1]))
        return sum(terms) + self.tables(ids).values().sum()


def _shard(name, dtype=torch.float32, group=None, **options):
    torch.manual_seed(0)
    config = {"dense_comm": name, "tables": {"t": {"sharding": "table_wise", "rank": 0}}}
    wrapper = DefaultDataParallelWrapper(**options)
    return recplug.shard(Model(dtype), config, process_group=group, data_parallel_wrapper=wrapper)


def _gradients(rank, step, dtype=torch.float32):
    """Neighbours differ 4,096-fold, so a group that spanned two would round the smaller to zero."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    return [(torch.randn(size, generator=generator) * 64.0 ** (-1) ** i).to(dtype) for i, size in enumerate(SIZES)]


def _check(model, by_rank, error, group=None):
    found = [each.grad for each in model.module.dense]
    for gradient, *parts in zip(found, *by_rank, strict=True):
        parts = torch.stack(parts).double()
        assert (gradient - parts.mean(0)).abs().max() <= error * parts.abs().max()
    assert all(each == torch.cat(found).tolist() for each in distributed.gather(torch.cat(found).tolist(), group))


def _means(name, dtype, options, ranks=None):
    group = dist.new_group(ranks) if ranks else dist.group.WORLD
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        return
    model, plain = (_shard(each, dtype, group, **options) for each in (name, "fp32"))
    with mock.patch.object(dense_gradients, "plan_chunks", wraps=dense_gradients.plan_chunks) as planned:
        for step in range(4):
            planned.reset_mock()
            by_rank = [_gradients(rank, step, dtype) for rank in range(group.size())]
            for each in (model, plain):
                each.zero_grad()
                each(by_rank[group.rank()]).backward()
            _check(model, by_rank, ERROR[name] + torch.finfo(dtype).eps, group)
    assert not planned.called
    assert not torch.equal(model.module.dense[4].grad, plain.module.dense[4].grad)
    assert model.module.frozen.grad is model.module.unused.grad is None
    ours, theirs = (recplug.full_state_dict(each) for each in (model, plain))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs or ())


SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}
DYNAMIC = {"static_graph": False, "find_unused_parameters": True}


@pytest.mark.parametrize(
    ("world_size", "name", "dtype", "options", "ranks"),
    [
        (1, "mx8", torch.float32, {}, None),
        (3, "mx8", torch.float32, {}, None),
        (3, "mx8", torch.float32, SMALL_BUCKETS, None),
        (3, "bf16", torch.float32, SMALL_BUCKETS | DYNAMIC, None),
        (3, "mx8", torch.bfloat16, DYNAMIC, None),
        (3, "bf16", torch.float16, {}, None),  # two dtypes, so a static graph's first step has two buckets
        (3, "mx8", torch.float32, SMALL_BUCKETS, [1, 2]),
    ],
)
def test_all_ranks_get_the_same_mean(world_size, name, dtype, options, ranks):
    on_ranks(world_size, _means, name, dtype, options, ranks)


def _summed_in_fp32():
    model = _shard("bf16")
    model([torch.full((size,), [768.0, 3.0, -768.0][dist.get_rank()]) for size in SIZES]).backward()
    assert all((each.grad == 1).all() for each in model.module.dense)  # in bf16, 256 + 1 is 256


def test_the_sum_is_in_fp32():
    on_ranks(3, _summed_in_fp32)


def _accumulated():
    model, rank = _shard("mx8"), dist.get_rank()
    model(_gradients(rank, 0)).backward()
    model.zero_grad()
    with model.no_sync():
        model(_gradients(rank, 1)).backward()
    assert all(map(torch.equal, (each.grad for each in model.module.dense), _gradients(rank, 1)))
    model(_gradients(rank, 2)).backward()
    _check(model, [list(map(torch.add, _gradients(r, 1), _gradients(r, 2))) for r in range(3)], ERROR["mx8"])


def test_no_sync_encodes_only_the_sum():
    on_ranks(3, _accumulated)


def _overflows(name):
    model, scaler = _shard(name), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.SGD(model.module.dense, lr=1.0)
    for bad, scale in ((torch.inf, 4), (torch.nan, 2), (1.0, 2)):
        gradients = _gradients(dist.get_rank(), 0)
        if dist.get_rank() == 1:
            gradients[1][-1] = bad
        model.zero_grad()
        scaler.scale(model(gradients)).backward()
        finite = [bool(each.grad.isfinite().all()) for each in model.module.dense]
        assert finite == [index != 1 or bad == 1 for index in range(len(SIZES))]
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale


@pytest.mark.parametrize("name", ["bf16", "mx8"])
def test_an_overflow_on_one_rank_reaches_every_scaler_and_does_not_stay(name):
    on_ranks(3, _overflows, name)


@contextlib.contextmanager
def _collectives():
    """Lists the name, the thread and the bytes for other ranks of each collective that starts inside."""
    calls = []

    def spy(name, peers_share):
        original = getattr(dist, name)

        def call(output, sent, *splits, group, **options):
            calls.append((name, threading.get_ident(), sent.nbytes * peers_share(group.size())))
            return original(output, sent, *splits, group=group, **options)

        return mock.patch.object(dist, name, call)

    with spy("all_to_all_single", lambda size: 1 - 1 / size), spy("all_gather_into_tensor", lambda size: size - 1):
        yield calls


def _order():
    with mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank())):  # as on three hosts
        model = _shard("mx8", **SMALL_BUCKETS)
    for step in range(3):
        loss = model(_gradients(dist.get_rank(), step))
        with _collectives() as calls:
            loss.backward()
    assert {thread for _, thread, _ in calls} == {threading.get_ident()}
    return [name for name, _, _ in calls]


def test_collectives_start_on_autograds_thread_in_one_order():
    owner, *others = on_ranks(3, _order)
    assert others == [owner, owner]
    assert owner.count("all_to_all_single") - 1 == owner.count("all_gather_into_tensor") > 2


class Tower(nn.Module):
    """Its backward has dense buckets before, during and after that of the tables."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.tables = EmbeddingBagCollection([EmbeddingBagConfig(30, 8, name) for name in "abc"])
        self.before, self.beside, self.over = nn.Linear(4, 40), nn.Linear(40, 24), nn.Linear(24, 33)

    def forward(self, dense, ids):
        hidden = self.before(dense)
        pooled = self.tables(ids)
        mixed = self.beside(hidden) * pooled.values()
        return checkpoint(self.over, mixed, use_reentrant=self.reentrant).square().mean()


def _beside_embeddings(transport, smallest_pairwise, reentrant):
    tables = {"a": {"sharding": "table_wise", "rank": 1}, "b": {"sharding": "row_wise"}}
    config = {"tables": tables | {"c": {"sharding": "data_parallel"}}, "optimizer": {"lr": 0.1}}
    config["transport"], models = transport, []
    for name in ("mx8", "fp32"):
        torch.manual_seed(0)
        wrapper = DefaultDataParallelWrapper(**SMALL_BUCKETS)
        models.append(recplug.shard(Tower(reentrant), config | {"dense_comm": name}, data_parallel_wrapper=wrapper))
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(4):
        ids = KeyedJaggedTensor(list("abc"), torch.randint(30, (15,)), lengths=torch.ones(15, dtype=torch.int64))
        dense = torch.randn(5, 4)
        for model in models:
            model.zero_grad()
            with mock.patch.object(all_to_all, "SMALLEST_MESSAGE", smallest_pairwise):
                model(dense, ids).backward()
        for layer in ("before", "beside", "over"):
            ours, theirs = (model.module.get_submodule(layer).weight.grad for model in models)
            assert 0 < (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize(
    ("transport", "smallest_pairwise", "reentrant"),
    [("process_group", 0, False), ("process_group", 2**30, True), ("auto", 0, True)],
)
def test_between_the_collectives_of_every_kind_of_table(transport, smallest_pairwise, reentrant):
    on_ranks(3, _beside_embeddings, transport, smallest_pairwise, reentrant)


def _saving(name, simulated=None):
    group = dist.group.WORLD
    if simulated:
        group, kind = dist.ProcessGroup(dist.HashStore(), 0, simulated), dist.ProcessGroup.BackendType.CUSTOM
        group._register_backend(torch.device("cpu"), kind, FakeProcessGroup._create_internal(0, simulated))
        group._set_default_backend(kind)
    layers = nn.Sequential(nn.Linear(13, 512), nn.Linear(512, 256), nn.Linear(256, 1))
    ddp = nn.parallel.DistributedDataParallel(layers)
    ddp.register_comm_hook(None, dense_gradients.DenseGradients(name, group).hook)
    with _collectives() as calls:
        ddp(torch.ones(2, 13)).sum().backward()
    assert all(each.grad.isfinite().all() for each in layers.parameters())
    ring_all_reduce = 2 * (1 - 1 / group.size()) * sum(each.nbytes for each in layers.parameters())
    return ring_all_reduce / sum(size for _, _, size in calls)


@pytest.mark.parametrize(("name", "least", "most"), [("mx8", 3.8, 128 / 33), ("bf16", 1.95, 2)])
def test_bytes(name, least, most):
    assert least < on_ranks(2, _saving, name)[0] <= most
    assert least < on_ranks(1, _saving, name, 128)[0] <= most


class _NoWrapper(DataParallelWrapper):
    def wrap(self, dmp, env, device):
        pass


def _refusals():
    config = {"dense_comm": "mx8"}
    with pytest.raises(recplug.ConfigError, match="ranks disagree on dense_comm"):
        _shard(["fp32", "mx8"][dist.get_rank()])
    with pytest.raises(recplug.ConfigError, match=r"only be called once.*allreduce_comm_precision"):
        _shard("mx8", allreduce_comm_precision="fp16")
    with pytest.raises(recplug.ConfigError, match="skip_all_reduce_unused_params"):
        _shard("mx8", ddp_kwargs={"skip_all_reduce_unused_params": True})
    with pytest.raises(recplug.ConfigError, match=r"dense\.0 is torch\.float64"):
        _shard("mx8", torch.float64)
    with pytest.raises(recplug.ConfigError, match="left the dense layers in a Model"):
        recplug.shard(Model(), config, data_parallel_wrapper=_NoWrapper())
    with pytest.raises(recplug.ConfigError, match=r"sparse gradient of 1\.weight"):
        recplug.shard(nn.Sequential(Model(), nn.Embedding(4, 4, sparse=True)), config)
    with logged_warnings() as said:
        recplug.shard(Model().tables, config)
    assert any("nothing to send" in each for each in said)


def test_what_cannot_take_the_hook_is_refused_on_all_ranks():
    on_ranks(2, _refusals)


@pytest.mark.parametrize("name", ["sharders", "register", "RecplugSharder", "RecplugSequenceSharder", "codec_registry"])
def test_what_cannot_reach_the_dense_layers_points_to_shard(name):
    with pytest.raises(recplug.ConfigError, match=rf"{name} cannot reach the dense layers.*recplug\.shard\("):
        getattr(recplug, name)({"dense_comm": "bf16"})


def _job(*overrides):
    job = load_job(overrides=["data.samples=2000", "sharding.comm={}", "sharding.dedup=false", *overrides])
    return job, load_dataset(job.data)


def _gap(out):
    return train_pairs(*_job("sharding.dense_comm=mx8"), 1, out, lambda _: None)[0].ne_gap_percent


def test_the_twin_of_compare_has_fp32_dense_gradients(tmp_path):
    assert 0 < abs(on_ranks(1, _gap, tmp_path)[0]) < 5


def test_only_a_lossy_dense_comm_makes_another_run():
    plain, lossy = (run_folder.identity(*_job(f"sharding.dense_comm={name}"), "train") for name in ("fp32", "mx8"))
    assert "sharding.dense_comm" not in plain
    assert lossy == plain | {"sharding.dense_comm": "mx8"}
