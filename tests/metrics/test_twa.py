"""The cases in which stock TensorWeightedAvgMetric goes wrong, and TWA's state."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torchrec.metrics.cpu_comms_metric_module import CPUCommsRecMetricModule
from torchrec.metrics.metric_module import REC_METRICS_MAPPING, RecMetricModule, generate_metric_module
from torchrec.metrics.metric_state_snapshot import MetricStateSnapshot
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum
from torchrec.metrics.rec_metric import RecMetricList, RecTaskInfo

import recplug
from tests.metrics.modes import MODES
from tests.ranks import on_ranks

FUSED, PER_TASK = MODES
X, Y = RecTaskInfo(name="x", tensor_name="x"), RecTaskInfo(name="y", tensor_name="y")
PLAIN_X = RecTaskInfo(name="plain", tensor_name="x", weighted=False)

both_modes = pytest.mark.parametrize("mode", MODES, ids=["fused", "per_task"])


def twa(tasks, mode, window=100, **options):
    return recplug.TWAMetric(1, 0, 1, tasks, mode, window, **options)


def update(metric, weights=None, labels=None, **tensors):
    tensors = {name: torch.as_tensor(values) for name, values in tensors.items()}
    weights = None if weights is None else dict.fromkeys(("x", "y", "plain"), torch.as_tensor(weights))
    metric.update(predictions=labels, labels=labels, weights=weights, required_inputs=tensors)


def means(metric, task="x"):
    values = metric.compute()
    return values[f"twa-{task}|lifetime_twa"].item(), values[f"twa-{task}|window_twa"].item()


@both_modes
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1.0, 3.0]}, "task 'y': tensor 'y' is not in required_inputs"),
        ({"x": [1.0, 3.0], "y": [1.0], "weights": [1, 1]}, "task 'y': tensor 'y' has 1 values"),
        ({"x": [1.0], "y": [1.0], "labels": {"y": torch.ones(2)}}, "task 'y': tensor 'y' has 1 values, for labels"),
        ({"x": [1.0, 3.0], "y": torch.ones(2, 2)}, r"task 'y': tensor 'y' is of shape \[2, 2\]"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(mode, arguments, message):
    metric = twa([X, Y], mode)
    update(metric, x=[7.0], y=[8.0])
    with pytest.raises(recplug.InputError, match=message):
        update(metric, **arguments)
    assert (means(metric), means(metric, "y")) == ((7, 7), (8, 8))


@both_modes
def test_one_tensor_serves_two_kinds_of_task_and_inputs_stay(mode):
    metric = twa([PLAIN_X, X, Y], mode)
    tensors = {
        "x": torch.tensor([[1.0], [5.0]], dtype=torch.float64),
        "y": torch.tensor([2.0, 6.0], requires_grad=True),
    }
    weights = torch.tensor([3.0, 1.0], dtype=torch.float64).expand(3, 2)  # stacked, as stock's fused mode allows
    metric.update(predictions=weights, labels=weights, weights=weights, required_inputs=tensors)
    assert [means(metric, task)[0] for task in ("plain", "x", "y")] == [3, 2, 3]
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {"x": [[1], [5]], "y": [2, 6]}
    assert not any(value.requires_grad for value in metric.compute().values())


@both_modes
def test_the_window_counts_samples(mode):
    metric = twa([X, Y], mode, window=4, fused_update_limit=2)
    for value in range(1, 11):
        update(metric, x=[value, value], y=[0, 0])
    assert means(metric) == (5.5, 9.5)


@both_modes
@pytest.mark.parametrize(
    ("values", "mean"), [(torch.tensor([1e8, 1, -1e8, 1]), 0.5), (torch.tensor([6e4, 6e4], dtype=torch.float16), 6e4)]
)
def test_sums_are_float64(mode, values, mean):
    holder = torch.nn.ModuleList([twa([X], mode)]).half()
    update(holder[0], weights=torch.ones_like(values), x=values)
    assert means(holder[0]) == (mean, mean)


@both_modes
def test_nan_counts_only_with_weight_and_leaves_the_window(mode):
    metric = twa([X, PLAIN_X], mode, window=3)
    update(metric, weights=[0.0, 0.0, 2.0], x=[math.nan, math.inf, 4.0])
    assert means(metric) == (4, 4)
    assert all(map(math.isnan, means(metric, "plain")))
    update(metric, weights=[1.0], x=[6.0])
    assert math.isnan(means(metric, "plain")[0]) and means(metric, "plain")[1] == 6


@both_modes
def test_no_weight_is_nan(mode):
    metric = twa([X], mode, should_validate_update=True)
    assert all(map(math.isnan, means(metric)))
    update(metric, weights=[1.0, -1.0], x=[1.0, 5.0])
    assert all(map(math.isnan, means(metric)))
    metric.reset()
    update(metric, x=[3.0])
    assert means(metric) == (3, 3)


@both_modes
def test_state_follows_the_device_and_an_update_reads_no_value(mode):
    """A meta tensor has no values, so whatever would make a GPU wait raises."""
    metric = twa([X, PLAIN_X], mode, window=4).to("meta")
    for _ in range(8):
        update(metric, weights=torch.ones(2, device="meta"), x=torch.ones(2, device="meta"))
    assert {value.device.type for value in metric.compute().values()} == {"meta"}


@both_modes
def test_state_loads_under_the_other_mode_and_order(mode):
    saved = twa([X, PLAIN_X, Y], mode, window=2)
    update(saved, weights=[3.0, 1.0], x=[1.0, 5.0], y=[0.0, 4.0])
    update(saved, weights=[4.0], x=[8.0], y=[3.0])
    loaded = twa([Y, PLAIN_X, X], FUSED if mode is PER_TASK else PER_TASK, window=2)
    update(loaded, x=[99.0], y=[99.0])
    loaded.load_state_dict(saved.state_dict())
    assert loaded.compute() == saved.compute()
    update(loaded, weights=[2.0], x=[20.0], y=[0.0])
    assert means(loaded) == (8, 12)


@both_modes
def test_version_1_state(mode):
    state = {
        "version": torch.tensor(1),
        "task:x": torch.tensor([12, 4, 10, 2, 2, 0], dtype=torch.float64),
    }
    metric = twa([X], mode)
    metric.load_state_dict(state)
    assert means(metric) == (3, 5)
    assert {key: each.tolist() for key, each in metric.state_dict().items()} == {
        "version": 2,
        "task:x": [12, 4, 10, 2, 2, -1],
    }
    with pytest.raises(RuntimeError, match="format version 3"):
        metric.load_state_dict(state | {"version": torch.tensor(3)})
    with pytest.raises(RuntimeError, match=r"(?s)Missing key.*task:y.*Unexpected key.*task:x"):
        twa([Y], mode).load_state_dict(state)


def _resume_from_synced_state():
    rank = dist.get_rank()
    first, second = (recplug.TWAMetric(2, rank, 1, [X], FUSED, compute_on_all_ranks=True) for _ in range(2))
    update(first, x=[2.0 * rank])
    first.sync()
    state, synced = first.state_dict(), means(first)
    with pytest.raises(Exception, match="call unsync"):
        update(first, x=[100.0])
    first.unsync()
    second.load_state_dict(state)
    update(second, x=[5.0])
    return synced, means(first), means(second)


def test_a_synced_state_counts_once():
    assert on_ranks(2, _resume_from_synced_state) == [((1, 1), (1, 1), (3, 3))] * 2


@both_modes
def test_beside_stock_metrics_in_the_metric_module(mode):
    definitions = {kind: RecMetricDef(rec_tasks=[X]) for kind in (RecMetricEnum.WEIGHTED_AVG, recplug.TWA)}
    config = MetricsConfig(rec_tasks=[X], rec_metrics=definitions, rec_compute_mode=mode)
    recplug.register()
    try:
        module, loaded = (
            generate_metric_module(RecMetricModule, config, 2, 1, 0, {}, torch.device("cpu")) for _ in "12"
        )
    finally:
        recplug.unregister()
    assert recplug.TWA not in REC_METRICS_MAPPING
    ones = torch.ones(2)
    module.update({"label": ones, "prediction": ones / 4, "weight": ones, "x": torch.tensor([[2.0], [4.0]])})
    loaded.load_state_dict(module.state_dict())
    values = loaded.compute()
    assert (values["weighted_avg-x|lifetime_weighted_avg"], values["twa-x|lifetime_twa"]) == (0.25, 3)


@pytest.mark.parametrize(
    ("tasks", "message"), [([], "at least one"), ([RecTaskInfo()], "no tensor_name"), ([X, X], "'x'")]
)
def test_bad_tasks_are_refused(tasks, message):
    with pytest.raises(recplug.ConfigError, match=message):
        twa(tasks, FUSED)


def test_one_ranks_state_is_refused_on_another():
    first, second = (recplug.TWAMetric(2, rank, 1, [X]) for rank in range(2))
    update(second, x=[3.0])
    with pytest.raises(recplug.InputError, match=r"sums of rank 0 alone.*call sync\(\)"):
        second.load_state_dict(first.state_dict())
    assert second.local_compute()["twa-x|local_lifetime_twa"] == 3


def _version_1_on_two_ranks(covered):
    """A full window of four 1s a rank, and then two 5s on each. Version 1 counted the samples of one rank's."""
    metric, samples = (
        recplug.TWAMetric(2, dist.get_rank(), 1, [X], FUSED, 8, compute_on_all_ranks=True),
        4 - 4 * covered,
    )
    state = {"version": torch.tensor(1), "task:x": torch.tensor([*[samples] * 4, 4, covered], dtype=torch.float64)}
    metric.load_state_dict(state)
    update(metric, x=[5.0, 5.0])
    return means(metric)


@pytest.mark.parametrize(("covered", "lifetime"), [(-1, 28 / 12), (0, 24 / 8)])
def test_version_1_counts_once_on_two_ranks(covered, lifetime):
    assert on_ranks(2, _version_1_on_two_ranks, covered) == [(lifetime, 5)] * 2


def _on_two_ranks(mode, window=100):
    return recplug.TWAMetric(2, dist.get_rank(), 1, [X, PLAIN_X], mode, window, compute_on_all_ranks=True)


def _unsynced_in_a_checkpoint(folder, mode, asynchronous):
    def holding(metric):
        return DistributedDataParallel(torch.nn.ModuleDict({"dense": torch.nn.Linear(1, 1), "twa": metric}))

    saved, in_extra, in_model = (_on_two_ranks(mode) for _ in range(3))
    update(saved, x=[[1.0, 10.0][dist.get_rank()]])
    extra = {"metrics": [torch.nn.ModuleDict({"bids": saved}).state_dict()]}
    with pytest.raises(recplug.ConfigError, match="would be saved with the sums of rank 0 alone"):
        recplug.save_checkpoint(folder, holding(in_model), extra=None if dist.get_rank() else extra)
    recplug.save_checkpoint(folder, holding(saved), extra=extra, asynchronous=asynchronous)
    assert extra["metrics"][0]["bids.task:x"][1] == 1  # which stays this rank's
    torch.nn.ModuleDict({"bids": in_extra}).load_state_dict(
        recplug.load_checkpoint(folder, holding(in_model))["metrics"][0]
    )
    return [means(each) for each in (saved, in_extra, in_model)]


@pytest.mark.parametrize(("mode", "asynchronous"), [(FUSED, False), (PER_TASK, True)])
def test_a_checkpoint_adds_up_the_ranks_states(tmp_path, mode, asynchronous):
    assert on_ranks(2, _unsynced_in_a_checkpoint, tmp_path, mode, asynchronous) == [[(5.5, 5.5)] * 3] * 2


def _resumed(mode, way):
    """The window has room for eight samples a rank."""
    saved, between, loaded = (_on_two_ranks(mode, window=16) for _ in range(3))
    update(saved, x=[1.0] * 4)
    for source, target in (saved, between), (between, loaded):
        if way == "sync":
            source.sync()
            assert source.state_dict()["task:x"][4] == 8
            target.load_state_dict(source.state_dict())
        else:
            old, new = (RecMetricModule(4, 2, [X], RecMetricList([each])) for each in (source, target))
            new.load_pre_compute_states(old.get_pre_compute_states())
    found = []
    for _ in range(2):
        update(loaded, x=[5.0] * 4)
        found.append(means(loaded))
    return found


@both_modes
@pytest.mark.parametrize("way", ["sync", "pre-compute states"])
def test_a_state_over_all_ranks_goes_on_like_an_unbroken_metric(mode, way):
    assert on_ranks(2, _resumed, mode, way) == [[(3, 3), (11 / 3, 5)]] * 2


def _offloaded_copy():
    """The steps by which TorchRec's CPU-offloaded module computes."""
    metric = _on_two_ranks(FUSED)
    update(metric, x=[[1.0, 10.0][dist.get_rank()]])
    comms = CPUCommsRecMetricModule(batch_size=1, world_size=2, rec_tasks=[X], rec_metrics=RecMetricList([metric]))
    comms.load_local_metric_state_snapshot(MetricStateSnapshot.from_metrics(RecMetricList([metric])))
    comms.load_pre_compute_states(comms.get_pre_compute_states())
    return means(comms.rec_metrics.rec_metrics[0])


def test_the_copy_for_cpu_offloading_has_the_sums_of_all_ranks():
    assert on_ranks(2, _offloaded_copy) == [(5.5, 5.5)] * 2


def test_distributed_checkpoint_resolves_the_keys():
    metric = twa([RecTaskInfo(name="a.b", tensor_name="x")], FUSED)
    assert list(get_model_state_dict(torch.nn.ModuleList([metric]))) == ["0.version", "0.task:a%2Eb"]


def test_made_on_meta_or_under_inference_mode():
    with torch.inference_mode():
        inferred = twa([X, Y], FUSED)
    for metric in (inferred, twa([X, Y], FUSED).to("meta").to_empty(device="cpu")):
        update(metric, x=torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn), y=[0.0, 0.0])
        assert means(metric) == (1.5, 1.5)


def _already_aggregated():
    """As TorchRec's CPU-offloaded module leaves it. An all-reduce on one rank alone would hang."""
    metric = recplug.TWAMetric(2, dist.get_rank(), 1, [X], FUSED, compute_on_all_ranks=True)
    update(metric, x=[3.0])
    metric._metrics_computations[0]._to_sync = False
    return means(metric) if dist.get_rank() == 1 else None


def test_aggregated_state_takes_no_collective():
    assert on_ranks(2, _already_aggregated) == [None, (3, 3)]
