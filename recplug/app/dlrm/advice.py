"""What a job says at its end, if its last model is not its best, or its best is worse than the base rate."""

from collections.abc import Sequence
from statistics import fmean

from recplug.app.data.dataset import Dataset
from recplug.app.data.log import StreamedLog
from recplug.app.dlrm.config import Job
from recplug.app.dlrm.outputs import Best, Evaluation, LabelScores, Report

_LONG_BAG = 20  # ids, whose sum is several times as large as one id's vector
_SAMPLES_LOOKED_AT = 100_000
_BARELY_BETTER = 0.98  # an NE from which a long sum is worth a note
_MISCALIBRATED = 1.5  # or its inverse


def notes_on(job: Job, dataset: Dataset, best: Best, last: Report, recent: Sequence[tuple[float, float]]) -> list[str]:
    """`last` is the last evaluation, and `recent` has the loss and calibration of the last reports of training."""
    train, notes = job.train, []
    if last.step < last.total_steps:
        notes.append(f"train.patience stopped the job at step {last.step:,} of {last.total_steps:,}.")
    if best.step != last.step:
        notes.append(
            f"The last evaluation, at step {last.step:,}, has NE {last.values['ne']:.4f}. The best has "
            f"{best.scores.ne:.4f}, at step {best.step:,}, and the run offers that one's scores"
            + (" and model." if train.checkpoint_every else ".")
            + ("" if train.patience else " To stop sooner, set train.patience.")
        )
    is_poor = any(scores.ne > _BARELY_BETTER for scores in best.scores.tasks.values())
    long_sum = _long_sum(dataset) if is_poor else None  # which reads the log
    for name, scores in best.scores.tasks.items():
        what = f"For {name!r} the" if len(best.scores.tasks) > 1 else "The"
        if (group_by := job.metrics.group_by) and scores.gauc is None:
            notes.append(f"{what} grouped AUC is missing, since no {group_by!r} has both a held-out 0 and a 1.")
        cause = long_sum if scores.ne > _BARELY_BETTER else None
        if cause or scores.ne > 1:
            notes.append(
                f"{what} model is {'worse' if scores.ne > 1 else 'barely better'} than predicting the base rate: its "
                f"NE is {scores.ne:.4f}. {cause or _cause_in_training(scores, best.scores, recent)}."
            )
    return notes


def _long_sum(dataset: Dataset) -> str | None:
    if not isinstance(dataset, StreamedLog):  # the presets' bags take no `pooling`
        return None
    samples = dataset.head(_SAMPLES_LOOKED_AT).samples
    summed = {name: bags.lengths for name, bags in samples.sparse.items() if name not in dataset.means}
    length, name = max(((each.mean(), name) for name, each in summed.items() if each is not None), default=(0, ""))
    if length < _LONG_BAG:
        return None
    return (
        f"The likely cause is that {name!r} sums {length:,.0f} ids a sample, which drowns the other features; give it "
        "`pooling: mean`, and perhaps `last`"
    )


def _cause_in_training(scores: LabelScores, of_all: Evaluation, recent: Sequence[tuple[float, float]]) -> str:
    def is_calibrated(calibration: float) -> bool:
        return 1 / _MISCALIBRATED < calibration < _MISCALIBRATED

    if not recent:  # a run of an earlier release
        return "If TensorBoard shows a falling train/loss, the likely cause is overfitting"
    losses, calibrations = zip(*recent, strict=True)
    if is_calibrated(calibrations[-1]) and not is_calibrated(scores.calibration):
        return (
            f"It predicts {scores.calibration:.2g} times the held-out rate, so the likely cause is that those rows "
            "differ from the others, as in a log that is sorted by its label"
        )
    if fmean(losses) < fmean(each.loss / each.ne for each in of_all.tasks.values()):
        return (
            "It does better on the training rows, so the likely cause is overfitting; set train.eval_every to keep an "
            "earlier step, lower the learning rates, or give rare ids no row by `managed` and `min_count`"
        )
    return (
        "It is no better on the training rows, so the likely cause is a learning rate that is too high or too low, "
        "too few steps, or features that do not tell the label"
    )
