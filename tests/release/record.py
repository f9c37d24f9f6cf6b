"""Records a release: its surface, and a sample of each format that it stores. From the repository's root:

    python -m tests.release.record

It must be run at the release's own commit, with this folder copied in, so that the release's code writes every file.
It makes `tests/release/VERSION/`, which the tests find by themselves, and which is never edited afterwards.

| version | commit  |
|---------|---------|
| 0.1.0   | 2745797 |

All values are made up. Files are written by relative paths, since a checkpoint's metadata keeps the path it was given.
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path

import torch
import torch.distributed as dist

import recplug
from tests.ranks import close_ranks, on_ranks
from tests.release import models, outputs, surface
from tests.release.launcher import launcher
from tests.release.records import write_json

# Each job takes 24 steps, in two epochs, and keeps the checkpoints of steps 10 and 24.
FILES_JOB = """\
data:
  source: files
  path: clicks.csv
  label: clicked
  weight: importance
  dense: {price: {transform: log1p}}
  ids: {user: {column: user_id, rows: 7}}
  multi_hot: {tags: {separator: "|", rows: 5}}
  twa: [seconds]
  shuffle_rows: 32
model: {embedding_dim: 4, dense_layers: [], over_layers: [4]}
train: {epochs: 2, batch_size: 8, seed: 1, checkpoint_every: 10, optimizer: {name: adam, lr: 0.02}}
metrics: {window: 400}
sharding:
  optimizer: {name: rowwise_adagrad, lr: 0.2}
  tables: {"*": {sharding: table_wise}}
"""
RATINGS_JOB = """\
data: {source: ratings, path: movies}
model: {embedding_dim: 4, dense_layers: [], over_layers: [4]}
train: {epochs: 2, batch_size: 8, seed: 1, checkpoint_every: 10, lr_schedule: linear}
metrics:
  window: 400
  twa: {loss_on_likes: {tensor: loss, weight: label}}
sharding:
  comm: {forward: fp16}
  optimizer: {name: rowwise_adagrad, lr: 0.2}
  tables: {"*": {sharding: table_wise}}
"""
ROWS = 120


def write_files_job(folder):
    lines = ["clicked,importance,price,user_id,tags,seconds"]
    for row in range(ROWS):
        user, tags = row * 7 % 11, "|".join(f"t{(row + 2 * place) % 6}" for place in range(row % 4))
        clicked = int((user % 3 == 0) != (row % 13 == 0))
        lines.append(f"{clicked},{1 + row % 2},{row * 5 % 17},u{user},{tags},{row % 9 or ''}")
    (folder / "clicks.csv").write_text("\n".join(lines) + "\n")
    (folder / "job.yaml").write_text(FILES_JOB)


def write_ratings_job(folder):
    genres = ["Drama", "Comedy|Drama", "Action", "", "Comedy"]
    movies = [f"{movie}::Film {movie} ({1990 + 6 * movie})::{names}" for movie, names in enumerate(genres)]
    ratings = [
        f"{row * 3 % 7}::{row * 2 % 5}::{4 + row * 3 % 7 // 2 + row * 2 % 5 // 2 + row % 2}::{row * 37 % ROWS}"
        for row in range(ROWS)
    ]
    (folder / "movies").mkdir()
    (folder / "movies/movies.dat").write_text("\n".join(movies) + "\n")
    (folder / "movies/ratings.dat").write_text("\n".join(ratings) + "\n")
    (folder / "job.yaml").write_text(RATINGS_JOB)


def save_tables(release):
    torch.manual_seed(0)
    model, optimizer = models.sharded_tables(lr=0.125)
    for step in (1, 2):
        models.train_step(model, optimizer, step)
    extra = {"step": 2, "note": "made up", "sizes": [1, 2.5], "seen": torch.tensor([3, 4])}
    with chdir(release):
        recplug.save_checkpoint("tables", model, optimizer, extra=extra)
    saved = models.snapshot(model, optimizer)
    models.train_step(model, optimizer, 3)
    return {"saved": saved, "after step 3": models.snapshot(model, optimizer)}


def save_wrapped(release):
    torch.manual_seed(0)
    model = models.sharded_wrapped()
    optimizer = models.dense_optimizer(model, 0.05)
    for step in (1, 2, 3):
        models.train_step(model, optimizer, step)
    with chdir(release):
        recplug.save_checkpoint("wrapped", model)
    return {"predictions": models.predictions(model), "keys": models.output_keys(model)}


def save_twa(release):
    """test_twa_state.py works the expected values out from these updates."""
    rank = dist.get_rank()
    metric = models.twa(rank=rank, world_size=2)
    models.update(metric, *[([1.0, 5.0], [3.0, 1.0]), ([2.0, 4.0], [1.0, 1.0])][rank])
    models.update(metric, *[([6.0, 8.0], [1.0, 3.0]), ([10.0, 0.0], [2.0, 4.0])][rank])
    own = metric.state_dict()
    metric.sync()
    if rank == 0:
        torch.save({"rank 0": own, "all ranks": metric.state_dict()}, release / "twa.pt")


def record_commands(release):
    with launcher() as run:
        for name, write_job in zip(outputs.JOBS, (write_files_job, write_ratings_job), strict=True):
            (folder := release / name).mkdir()
            write_job(folder)
            run(folder, *outputs.TRAIN)
            write_json(outputs.curves(folder / "run"), folder / "curves.json")
            shutil.rmtree(folder / "run/tensorboard")  # its file's name has the host's
            shutil.rmtree(folder / "run/checkpoints/step-000000022")  # to save room
        run(release / "ratings", *outputs.COMPARE)
        (release / "ratings/compared/summary.json").rename(release / "compare.json")
        shutil.rmtree(release / "ratings/compared")
        run(release, *outputs.BENCH)


def main():
    release = Path(__file__).with_name(surface.PROJECT["version"])
    if release.exists():
        sys.exit(f"{release.name} is on record already, and a record is never rewritten")
    release.mkdir()
    write_json(surface.describe(), release / "surface.json")
    try:
        write_json(on_ranks(3, save_tables, release)[0], release / "tables.json")
        write_json(on_ranks(2, save_wrapped, release)[0], release / "wrapped.json")
        on_ranks(2, save_twa, release)
    finally:
        close_ranks()
    record_commands(release)


if __name__ == "__main__":
    main()
