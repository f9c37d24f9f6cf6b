"""The commands whose files are on record, and how to read those files."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

JOBS = ["files", "ratings"]
TRAIN = ["train", "job.yaml", "--out=run"]
# In the folder of the ratings job.
COMPARE = ["compare", "job.yaml", "--out=compared", "--seeds=2", "--budget=5", "--set=train.epochs=1"]
_LEFT_OUT = ["stock fp16", "stock mx4", "recplug fp32 dedup", "recplug mx4", "recplug mx4 dedup", "recplug balanced"]
BENCH = [
    *["bench", "--only=embedding", "--tables=2", "--rows=8", "--dim=4", "--batch-size=8", "--rounds=1"],
    *[f"--without={name}" for name in _LEFT_OUT],
    "--out=bench.json",
]


def curves(run):
    """A run's TensorBoard scalars, by tag and step."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {tag: {str(each.step): each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
