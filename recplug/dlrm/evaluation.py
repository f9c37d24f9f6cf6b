"""A model's scores on labelled rows."""

import itertools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from recplug.data.dataset import Dataset, EpochSpec
from recplug.dlrm.averages import Averages
from recplug.dlrm.batches import batches
from recplug.dlrm.config import Job
from recplug.dlrm.outputs import Evaluation
from recplug.dlrm.scores import Scores
from recplug.dlrm.step import STEPS_PER_CHECK, Stepper
from recplug.runner.errors import JobError


@torch.no_grad()
def evaluate_rows(
    stepper: Stepper,
    job: Job,
    dataset: Dataset,
    rows: range,
    check: Callable[[], object] = lambda: None,
    if_diverged: str = "",
) -> Evaluation:
    """A collective, which calls `check` every few steps. `if_diverged` ends the error for a loss that is not finite."""
    stepper.model.eval()
    scores, averages = Scores(job.train.batch_size, stepper.device), Averages(job, stepper.device)
    sums, count = torch.zeros(4, dtype=torch.float64, device=stepper.device), 0
    spec = EpochSpec(rows, job.train.batch_size, dist.get_rank(), dist.get_world_size())
    steps = stepper.steps(batches(dataset, spec, job.train.micro_batches), dataset.no_samples)
    for step, (loss_sum, logits, batch) in enumerate(itertools.chain.from_iterable(steps), 1):
        if step % STEPS_PER_CHECK == 0:
            check()
        scores.update(logits, batch.labels, batch.weights)
        averages.update(logits, batch)
        weights, predictions = batch.weights.double(), logits.double().sigmoid()
        sums += torch.stack([loss_sum, weights.sum(), weights @ predictions, weights @ batch.labels.double()])
        count += len(logits)
    loss, weight, predicted, positive, samples = stepper.sum_over_ranks([*sums.tolist(), count])
    if not math.isfinite(loss):
        raise JobError(f"the evaluation loss is {loss}{if_diverged}")
    means = averages.compute("lifetime")
    return Evaluation(
        loss=loss / weight,
        **scores.compute(),
        calibration=predicted / positive,
        # JSON has no NaN, which is the mean of a task whose weights are all 0.
        twa={name: None if math.isnan(mean := means[f"twa/{name}"]) else mean for name in job.twa_tasks},
        eval_samples=int(samples),
    )
