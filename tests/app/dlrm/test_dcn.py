import pytest
import torch
from torchrec.models.dlrm import DLRM_DCN

from recplug import ConfigError
from recplug.app.data.sources import load_dataset, open_source
from recplug.app.dlrm import run_folder
from recplug.app.dlrm.batches import as_batch
from recplug.app.dlrm.config import load_job
from recplug.app.dlrm.model import ClickModel
from tests.app.dlrm.runs import train

DCN = ["model.interaction=dcn", "model.cross_rank=8", "data.samples=3000", "data.bag_sizes=[1,3]", "data.hash_rows=50"]


def test_mlperf_is_torchrecs_dlrm_dcn_in_mlperfs_shapes():
    job = load_job("mlperf", ["data.hash_rows=10", "data.samples=20"])
    data = open_source(job.data)
    model, batch = ClickModel(job.model, data, "cpu"), as_batch(data.samples, 1.0)
    assert isinstance(model.dlrm, DLRM_DCN)
    torch.testing.assert_close(model(batch)[1][1], model.dlrm(batch.dense, batch.sparse))
    width = 27 * 128
    layers = [(13, 512), (512, 256), (256, 128), (width, 1024), (1024, 1024), (1024, 512), (512, 256), (256, 1)]
    expected = sum((fan_in + 1) * out for fan_in, out in layers) + 3 * (2 * 512 + 1) * width
    assert sum(each.numel() for name, each in model.named_parameters() if "embedding_bags" not in name) == expected
    assert batch.sparse.lengths().view(26, 20).sum(dim=0).tolist() == [214] * 20
    assert job.sharding_for(8).table("C21").pooling_factor == 100


def test_dcn_trains_alike_on_one_rank_and_two(tmp_path):
    lossless = [*DCN, "sharding.comm={forward: fp32, backward: fp32}", "train.checkpoint_every=0"]
    one, two = (train(tmp_path / str(ranks), ranks, *lossless) for ranks in (1, 2))
    assert two.ne == pytest.approx(one.ne, abs=1e-3)


def test_another_interaction_is_another_run(tmp_path):
    dot, dcn = (load_job(overrides=["data.samples=400", f"model.interaction={name}"]) for name in ("dot", "dcn"))
    data = load_dataset(dot.data)
    run_folder.claim(tmp_path, run_folder.identity(dot, data, "train"))
    with pytest.raises(ConfigError, match=r"model\.interaction is the default, not dcn"):
        run_folder.claim(tmp_path, run_folder.identity(dcn, data, "train"))


def test_cross_keys_need_dcn():
    with pytest.raises(ConfigError, match="`cross_rank` needs `interaction: dcn`"):
        load_job(overrides=["model.cross_rank=8"])
