"""`publish` and `apply_updates` on plain tables."""

import copy
import shutil
import uuid
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel

import recplug
from recplug.checkpoint.lock import WriterLock
from recplug.serving.changes import fingerprints
from tests.embedding.twins import T, local_parts
from tests.ranks import logged_warnings, on_ranks
from tests.serving.models import POOLED, Ranker, assert_state, batch, copy_of, data_files, manifest, step, written

C = "pooled.embedding_bags.c.weight"


def _catch_up(folder, model, served, after):
    """Rank 0 of the model's group has the served copy, which has to equal the trainer."""
    if state := recplug.full_state_dict(model):
        after = recplug.apply_updates(folder, served, after)
        assert_state(served, state)
    return after


def _follow(folder, sharding, options):
    tables = {"a": {"sharding": sharding.replace("column_wise", "table_wise")}, "*": {"sharding": sharding}}
    order = ["d", "b", "a", "c"]
    model = recplug.shard(Ranker(**options), {"tables": tables, "output_order": order, "optimizer": {"name": "adam"}})
    served, after = Ranker(seed=1, **options).eval(), None
    for number in (1, 2, 3):
        step(model, number)
        assert recplug.publish(folder, model) == number
        after = _catch_up(folder, model, served, after)
    predicted = model.eval()(batch(99))
    if dist.get_rank() == 0:
        torch.testing.assert_close(served(batch(99)), predicted, **{"atol": 0.01, "rtol": 0} if options else {})


@pytest.mark.parametrize(
    ("ranks", "sharding", "options"),
    [
        (1, "table_wise", {}),
        (2, "table_wise", {"data_type": DataType.FP16}),
        (2, "column_wise", {}),
        (2, "data_parallel", {}),
        (3, "row_wise", {}),
    ],
)
def test_a_served_copy_follows_the_trainer_by_the_rows_that_were_read(tmp_path, ranks, sharding, options):
    on_ranks(ranks, _follow, tmp_path, sharding, options)
    copies = 2 if sharding == "column_wise" else 1
    read = {row for rank in range(ranks) for key in "cd" for row in batch(30 + rank)[key].values().tolist()}
    assert written(tmp_path, 1, C) == sorted(copies * list(range(200)))
    assert written(tmp_path, 3, C) == sorted(copies * list(read))
    assert len(written(tmp_path, 3, "dense.1.bias", "values")) == 1


def _change_behind_the_optimizer(folder):
    config = {"a": {"sharding": "row_wise"}, "b": {"sharding": "data_parallel", "optimizer": {"name": "external"}}}
    model, served = recplug.shard(Ranker(), {"tables": config}), Ranker(seed=1)
    tables = model.module.pooled.embedding_bags
    alias = tables["a"].weight.data  # of a padded table, and older than any update
    recplug.save_checkpoint(folder / "checkpoint", model)
    decaying = torch.optim.SGD([tables["b"].weight], lr=0.1, weight_decay=0.5)
    changes = [
        lambda: step(model, 0),
        lambda: alias.neg_(),
        lambda: [part.add_(1) for part, _ in local_parts(model.state_dict()["pooled.embedding_bags.a.weight"])],
        decaying.step,
        model.module.pooled.reset_parameters,
        lambda: recplug.load_checkpoint(folder / "checkpoint", model),
    ]
    after = None
    for change in changes:
        before = copy_of(served)
        change()
        recplug.publish(folder / "updates", model)
        if after := _catch_up(folder / "updates", model, served, after):
            assert any(not torch.equal(before[key], each) for key, each in served.state_dict().items())


def test_no_change_is_missed_whoever_makes_it(tmp_path):
    on_ranks(2, _change_behind_the_optimizer, tmp_path)
    assert manifest(tmp_path / "updates", 6)["last_full"] == 1


def _fail_on_one_rank(folder):
    model, served = recplug.shard(Ranker(), {"tables": {"*": {"sharding": "row_wise"}}}), Ranker(seed=1)
    recplug.publish(folder, model)
    step(model, 1)
    failing = patch("recplug.serving.publish.sync", side_effect=OSError("disk full") if dist.get_rank() else None)
    with failing, pytest.raises(OSError, match=r"cannot publish to .*disk full"):
        recplug.publish(folder, model)
    ((shard, _),) = local_parts(model.state_dict()[C])
    shard[0, 0] = float("nan") if dist.get_rank() else 0
    with pytest.raises(recplug.InputError, match=r"c\.weight.*NaN"):
        recplug.publish(folder, model)
    shard[0, 0] = 1e5 * dist.get_rank()
    with pytest.raises(recplug.InputError, match=r"c\.weight.*fp16 ends at"):
        recplug.publish(folder, model, "fp16")
    with pytest.raises(recplug.ConfigError, match="differs between the ranks"):
        recplug.publish(folder, model, ["fp32", "int8"][dist.get_rank()])
    assert recplug.apply_updates(folder, served) == 1
    assert recplug.publish(folder, model) == 2
    _catch_up(folder, model, served, 1)


def test_a_failed_publish_raises_on_every_rank_and_loses_no_change(tmp_path):
    on_ranks(2, _fail_on_one_rank, tmp_path)
    assert manifest(tmp_path, 2)["last_full"] == 1
    assert len(list((tmp_path / "00000002").iterdir())) == 2


def _on_a_subgroup(folder):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        model = recplug.shard(Ranker(), {"tables": {"*": {"sharding": "row_wise"}}}, process_group=group)
        for number in (1, 2):
            step(model, number)
            recplug.publish(folder, model)
        _catch_up(folder, model, Ranker(seed=1), None)


def test_a_subgroup_publishes_alone(tmp_path):
    on_ranks(3, _on_a_subgroup, tmp_path)


def _stock(folder):
    model = DistributedModelParallel(
        Ranker(pooled=[T("a", dim=8), T("b", dim=16, rows=40)]), device=torch.device("cpu")
    )
    recplug.publish(folder, model)
    _catch_up(folder, model, Ranker(seed=1, pooled=[T("a", dim=8), T("b", dim=16, rows=40)]), None)
    with pytest.raises(recplug.ConfigError, match="takes an unsharded model"):
        recplug.apply_updates(folder, model)


def test_a_model_that_torchrec_has_sharded_publishes_too(tmp_path):
    on_ranks(2, _stock, tmp_path)


def _small(folder, dtype):
    tables = {"a": {"sharding": "row_wise"}, "b": {"sharding": "column_wise"}}
    model, served = recplug.shard(Ranker(), {"tables": tables}), Ranker(seed=1)
    for number in (1, 2):
        step(model, number)
        recplug.publish(folder, model, dtype)
    recplug.apply_updates(folder, served)
    for key, exact in recplug.full_state_dict(model).items():
        found = served.state_dict()[key]
        if "embedding" not in key:
            assert torch.equal(found, exact)
        elif dtype == "fp16":
            assert torch.equal(found, exact.half().float())
        else:
            assert 0 < ((found - exact).abs() / exact.abs().amax(1, keepdim=True)).max() <= 0.501 / 127


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_smaller_rows_are_within_their_rounding(tmp_path, dtype):
    on_ranks(2, _small, tmp_path, dtype)


def test_int8_holds_rows_of_any_finite_size(tmp_path):
    def table():
        return EmbeddingBagCollection([EmbeddingBagConfig(4, 2, "t")])

    rows = torch.tensor([[0, 0], [torch.finfo().max, -1e38], [1e-44, 0], [-127, 3]])
    model, served = table(), table()
    model.embedding_bags["t"].weight.data.copy_(rows)
    recplug.publish(tmp_path, model, "int8")
    recplug.apply_updates(tmp_path, served)
    torch.testing.assert_close(served.embedding_bags["t"].weight.data, rows, rtol=0.02, atol=1e-38)


def _trained(folder, updates=3, seed=0):
    model = Ranker(seed)
    for number in range(updates):
        step(model, number)
        recplug.publish(folder, model)
    return model


def test_two_folders_and_a_url_each_get_their_own_changes(tmp_path):
    model, url, served = Ranker(), f"memory://{uuid.uuid4().hex}/updates", [Ranker(seed=1), Ranker(seed=2)]
    for number in range(4):
        step(model, number)
        for folder, own in list(zip((url, tmp_path), served, strict=True))[: 1 + number % 2]:
            newest = recplug.publish(folder, model)
            assert recplug.apply_updates(folder, own, newest - 1) == newest
            assert_state(own, model.state_dict())
    assert manifest(tmp_path, 2)["last_full"] == 1


def test_everything_is_written_again_when_the_last_update_is_no_basis(tmp_path):
    model = _trained(tmp_path, 2)
    recplug.publish(tmp_path, Ranker(seed=1))
    recplug.publish(tmp_path, model)
    recplug.publish(tmp_path, model)
    recplug.publish(tmp_path, model, "fp16")
    recplug.publish(tmp_path, model, "fp16")
    assert [manifest(tmp_path, number)["last_full"] for number in range(1, 8)] == [1, 1, 3, 4, 4, 6, 6]
    assert written(tmp_path, 5, C) == []
    shutil.rmtree(tmp_path / "00000006")
    assert manifest(tmp_path, recplug.publish(tmp_path, model, "fp16"))["last_full"] == 8
    (tmp_path / "00000008" / "update.json").write_text("{")
    assert manifest(tmp_path, recplug.publish(tmp_path, model, "fp16"))["last_full"] == 9


@pytest.mark.parametrize("after", [None, 0, 3, 4])
def test_a_model_that_starts_late_begins_at_the_last_full_update(tmp_path, after):
    _trained(tmp_path, 2)
    model, served = _trained(tmp_path, 2, seed=1), Ranker(seed=2)
    shutil.rmtree(tmp_path / "00000001")
    assert recplug.apply_updates(tmp_path, served, after) == 4
    assert_state(served, model.state_dict())


def test_a_copy_of_the_served_model_reads_only_what_is_new(tmp_path):
    model, served = _trained(tmp_path, 1), Ranker(seed=1)
    recplug.apply_updates(tmp_path, served)
    step(model, 5)
    recplug.publish(tmp_path, model)
    shutil.rmtree(tmp_path / "00000001")
    spare = copy.deepcopy(served)
    assert recplug.apply_updates(tmp_path, spare, 1) == 2
    assert recplug.apply_updates(tmp_path, spare, 2) == 2
    assert_state(spare, model.state_dict())


def test_a_full_update_on_request_makes_the_earlier_ones_needless(tmp_path):
    model, served = _trained(tmp_path, 2), Ranker(seed=1)
    recplug.publish(tmp_path, model, full=True)
    for name in ("00000001", "00000002"):
        shutil.rmtree(tmp_path / name)
    step(model, 5)
    assert manifest(tmp_path, recplug.publish(tmp_path, model))["last_full"] == 3
    recplug.apply_updates(tmp_path, served)
    assert_state(served, model.state_dict())


def test_a_trainer_warns_once_another_has_written_to_its_folder(tmp_path):
    with logged_warnings() as said:
        first, _ = _trained(tmp_path, 2), _trained(tmp_path, 2, seed=1)
        assert not said  # so far, this may be a resume
        recplug.publish(tmp_path, first)
    assert len(said) == 1 and "two trainers" in said[0]


def test_a_served_model_that_was_loaded_since_begins_at_the_last_full_update(tmp_path):
    model, served = _trained(tmp_path, 1), Ranker(seed=1)
    recplug.apply_updates(tmp_path, served)
    step(model, 5)
    recplug.publish(tmp_path, model)
    for each in (copy.deepcopy(served), served):
        each.load_state_dict(Ranker(seed=2).state_dict())
        recplug.apply_updates(tmp_path, each, 1)
        assert_state(each, model.state_dict())


def test_a_model_that_was_built_in_inference_mode_takes_updates(tmp_path):
    model = _trained(tmp_path, 2)
    with torch.inference_mode():
        served = Ranker(seed=1)
    recplug.apply_updates(tmp_path, served)
    assert_state(served, model.state_dict())


class Calibrated(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def get_extra_state(self):
        return torch.tensor(self.shift)

    def set_extra_state(self, state):
        self.shift = state.item()


def test_extra_state_reaches_the_served_model(tmp_path):
    model, served = (torch.nn.Sequential(Calibrated(shift)) for shift in (0.5, 0.0))
    recplug.publish(tmp_path, model)
    recplug.apply_updates(tmp_path, served)
    assert served[0].shift == 0.5


@pytest.mark.parametrize("function", [recplug.publish, recplug.apply_updates])
def test_swapped_arguments_are_refused(tmp_path, function):
    with pytest.raises(recplug.ConfigError, match="the folder comes first"):
        function(Ranker(), tmp_path)


def _flip(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def _edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def _replace(folder, updates):
    shutil.rmtree(folder)
    _trained(folder, updates, seed=5)


@pytest.mark.parametrize(
    ("damage", "after", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "00000002"), 1, "gap: update 2 is missing"),
        (lambda folder: None, 2, "leaves a gap"),
        (lambda folder: None, 9, "the last update .* is 3"),
        (lambda folder: _flip(data_files(folder, 3)[0]), 1, "update 3 is damaged: the checksum"),
        (lambda folder: data_files(folder, 3)[0].unlink(), 1, "update 3 is damaged: .* is missing"),
        (lambda folder: _edit(folder / "00000003/update.json", '"column": 0', '"column": 1'), 1, "damaged"),
        (lambda folder: _edit(folder / "00000003/update.json", 'version": 1', 'version": 2'), 1, "upgrade recplug"),
        (lambda folder: _replace(folder, 3), 1, "another model's"),
        (lambda folder: _replace(folder, 1), 1, "another model's"),
        (lambda folder: recplug.publish(folder, Ranker(pooled=POOLED[:2])), 1, "another model's: only the model has"),
        (lambda folder: recplug.publish(folder, Ranker(pooled=[T("a"), *POOLED[1:]])), 1, r"has shape \[23, 8\]"),
        (lambda folder: shutil.rmtree(folder), None, "holds no update"),
    ],
)
def test_a_bad_update_is_refused_before_anything_changes(tmp_path, damage, after, message):
    model, served = _trained(tmp_path, 1), Ranker(seed=1)
    recplug.apply_updates(tmp_path, served)
    before = copy_of(served)
    for number in (1, 2):
        step(model, number)
        recplug.publish(tmp_path, model)
    damage(tmp_path)
    with pytest.raises(recplug.InputError, match=message):
        recplug.apply_updates(tmp_path, served, after)
    assert_state(served, before)


def test_a_value_that_an_fp16_model_cannot_hold_is_refused(tmp_path):
    trainer, served = (
        EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t", data_type=kind)])
        for kind in (DataType.FP32, DataType.FP16)
    )
    recplug.publish(tmp_path, trainer)
    after, before = recplug.apply_updates(tmp_path, served), copy_of(served)
    trainer.embedding_bags["t"].weight.data[:2, 0] = torch.tensor([1, 7e4])
    recplug.publish(tmp_path, trainer)
    with pytest.raises(recplug.InputError, match="beyond 65,504"):
        recplug.apply_updates(tmp_path, served, after)
    assert_state(served, before)


def test_a_second_publisher_is_refused(tmp_path):
    (lock := WriterLock(Path(tmp_path))).acquire()
    with pytest.raises(OSError, match=r"another .* is writing"):
        recplug.publish(tmp_path, Ranker())
    lock.release()
    assert recplug.publish(tmp_path, Ranker()) == 1


def test_a_large_shard_goes_into_several_files(tmp_path):
    with patch("recplug.serving.publish.CHUNK_BYTES", 1000):
        model, served = _trained(tmp_path, 2), Ranker(seed=1)
    assert len(data_files(tmp_path, 1)) > 8
    recplug.apply_updates(tmp_path, served)
    assert_state(served, model.state_dict())


def test_the_fingerprints_of_a_gpu_are_those_of_the_cpu():
    shard = torch.randn(50, 12)[:, :10]
    with patch.object(torch.Tensor, "is_cpu", False), patch("recplug.serving.changes._BLOCK_VALUES", 70):
        in_blocks = fingerprints(shard)
    assert torch.equal(in_blocks, fingerprints(shard))
    assert len(torch.cat([in_blocks, fingerprints(-shard), fingerprints(shard.flip(1))]).unique()) == 150
