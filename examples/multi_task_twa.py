"""Tracks several weighted means beside NE, in TorchRec's own metric module."""

import torch
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecComputeMode, RecMetricDef, RecMetricEnum, RecTaskInfo

import recplug

SAMPLES = 256


def main() -> None:
    recplug.register()
    click = RecTaskInfo(name="click")
    means = [
        RecTaskInfo(name="watch_time", tensor_name="seconds", weighted=False),
        RecTaskInfo(name="watch_time_of_clicks", tensor_name="seconds", weight_name="label"),
        RecTaskInfo(name="bid", tensor_name="bid"),
    ]
    config = MetricsConfig(
        rec_tasks=[click, *means],
        rec_metrics={
            RecMetricEnum.NE: RecMetricDef(rec_tasks=[click]),
            recplug.TWA: RecMetricDef(rec_tasks=means, window_size=10 * SAMPLES),
        },
        rec_compute_mode=RecComputeMode.FUSED_TASKS_COMPUTATION,
    )
    metrics = generate_metric_module(RecMetricModule, config, SAMPLES, 1, 0, {}, torch.device("cpu"))

    for step in range(50):
        prediction = torch.rand(SAMPLES)
        label = torch.bernoulli(prediction)
        outputs = {"prediction": prediction, "label": label, "weight": torch.ones(SAMPLES)}
        metrics.update(outputs | {"seconds": 5 + 60 * label, "bid": step + torch.rand(SAMPLES, 1)})

    for key, value in metrics.compute().items():
        print(f"{key:42} {float(value):.3f}")


if __name__ == "__main__":
    main()
