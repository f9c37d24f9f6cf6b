from unittest import mock

import pytest

import recplug
from recplug.embedding import tables
from recplug.embedding.lookup.subwarp import choose_kernel
from tests.embedding.twins import T, collection
from tests.ranks import on_ranks

GAINS = {"setting": "auto", "device_type": "cuda", "fused": True, "weighted": False, "width": 64, "pooling_factor": 9}


@pytest.mark.parametrize(
    ("change", "v2", "reason"),
    [
        ({}, True, "64 columns, and bags of 9"),
        ({"width": 192}, True, "64 columns"),
        ({"width": 68}, False, "68 columns"),
        ({"width": 256}, False, "128 columns"),
        ({"pooling_factor": 8}, False, "too short"),
        ({"pooling_factor": None}, False, "no pooling_factor"),
        ({"device_type": "cpu"}, False, "CUDA"),
        ({"weighted": True}, False, "unweighted"),
        ({"setting": "never"}, False, "never"),
        ({"setting": "always", "width": 128, "pooling_factor": None}, True, "always"),
        ({"setting": "always", "weighted": True}, False, "unweighted"),
        ({"setting": "always", "fused": False}, False, "sharded, pooled"),
    ],
)
def test_choice(change, v2, reason):
    kernel = choose_kernel(**GAINS | change)
    assert kernel.v2 == v2 and reason in kernel.reason


def _flags(setting, weighted):
    model = recplug.shard(collection([T("t")], weighted), {"subwarp": setting})
    (tbe,) = model.module.tbes
    return tbe.module.is_experimental, repr(model)


@pytest.mark.parametrize(
    ("setting", "weighted", "flag", "printed"),
    [
        ("always", False, True, "v2 kernel (subwarp is always)"),
        ("always", True, False, "v1 kernel (subwarps serve only unweighted bags)"),
        ("auto", False, False, "v1 kernel (subwarps need CUDA)"),
    ],
)
def test_the_flag_reaches_fbgemm(setting, weighted, flag, printed):
    ((found, text),) = on_ranks(1, _flags, setting, weighted)
    assert found == flag and printed in text


def _tbes_as_on_cuda():
    def as_on_cuda(setting, **facts):
        return choose_kernel(setting, **facts | {"device_type": "cuda"})

    with mock.patch.object(tables, "choose_kernel", as_on_cuda):
        model = recplug.shard(collection([T("a"), T("long"), T("b")]), {"tables": {"long": {"pooling_factor": 20}}})
    return {tbe.module.is_experimental: [table.name for table in tbe.tables] for tbe in model.module.tbes}


def test_a_table_that_gains_gets_its_own_tbe():
    assert on_ranks(1, _tbes_as_on_cuda) == [{False: ["a", "b"], True: ["long"]}]
