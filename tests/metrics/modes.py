"""TWA's two compute modes."""

from torchrec.metrics.rec_metric import RecComputeMode

MODES = [RecComputeMode.FUSED_TASKS_COMPUTATION, RecComputeMode.UNFUSED_TASKS_COMPUTATION]
