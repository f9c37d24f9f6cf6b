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
    scores, averages = Scores(), Averages(job, stepper.device)
    spec = EpochSpec(rows, job.train.batch_size, dist.get_rank(), dist.get_world_size())
    steps = stepper.steps(batches(dataset, spec, job.train.micro_batches), dataset.no_samples)
    for step, (_, logits, batch) in enumerate(itertools.chain.from_iterable(steps), 1):
        if step % STEPS_PER_CHECK == 0:
            check()
        scores.update(logits, batch.labels, batch.weights)
        averages.update(logits, batch)
    values = scores.compute()
    if not math.isfinite(values["loss"]):
        raise JobError(f"the evaluation loss is {values['loss']}{if_diverged}")
    means = averages.compute("lifetime")
    # JSON has no NaN, which is the mean of a task whose weights are all 0.
    twa = {name: None if math.isnan(mean := means[f"twa/{name}"]) else mean for name in job.twa_tasks}
    count = int(values.pop("eval_samples"))
    return Evaluation(**values, twa=twa, eval_samples=count)
