"""Records a release: what its docs name, and a sample of each format that it stores. From the repository's root:

    python -m tests.release.record

It must be run at the release's own commit, with this folder copied in, so that the release's code writes every file.
It adds to surface.json, and makes `tests/release/VERSION/`, which the tests find by themselves, and which is never
edited afterwards.

| version | commit  | script                                                   |
|---------|---------|----------------------------------------------------------|
| 0.1.0   | 2745797 | as it is in 56400ca, which stopped no job by a signal    |
| 0.2.0   | 56400ca | this one                                                 |

All values are made up. Files are written by relative paths, since a checkpoint's metadata keeps the path it was given.
The one edit is to the absolute path of the data in each job.json.
"""

import shutil
import socket
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import torch
import torch.distributed as dist

import recplug
from tests.ranks import close_ranks, on_ranks
from tests.release import models, surface
from tests.release.launcher import launcher
from tests.release.records import FOLDER, curves, read_json, write_json

# Each job takes 24 steps, in two epochs. One that is stopped saves at its first report, after step 10.
SHARED = """\
model: {embedding_dim: 4, dense_layers: [], over_layers: [8]}
train:
  {epochs: 2, batch_size: 8, seed: 1, keep_checkpoints: 1, lr_schedule: linear, optimizer: {name: adam, lr: 0.02}}
metrics:
  window: 400
  twa: {loss_on_likes: {tensor: loss, weight: label}}
sharding:
  optimizer: {name: rowwise_adagrad, lr: 0.2}
  tables: {"*": {sharding: table_wise}}
"""
FILES = """\
data:
  source: files
  path: clicks.csv
  label: clicked
  weight: importance
  dense: {price: {transform: log1p}}
  ids: {user: {column: user_id, rows: 32, managed: %s}}
  multi_hot: {tags: {separator: "|", rows: 5}}
  twa: [seconds]
  shuffle_rows: 32
"""
ROWS = 120


def clicks(rows, users):
    """The ids have letters that cp1252 has and Latin-1 lacks, and one that both have."""
    lines = ["clicked,importance,price,user_id,tags,seconds"]
    for row in range(rows):
        user, tags = row * 7 % users, "|".join(f"€{(row + 2 * place) % 6}" for place in range(row % 4))
        clicked = int((user % 3 == 0) != (row % 13 == 0))
        lines.append(f"{clicked},{1 + row % 2},{row * 5 % 17},Šé{user},{tags},{row % 9 or ''}")
    return "\n".join(lines) + "\n"


def write_files_job(folder, managed, encoding):
    """new.csv, here and for ratings, also has ids that the run never sees."""
    (folder / "clicks.csv").write_text(clicks(ROWS, users=11), encoding=encoding)
    (folder / "new.csv").write_text(clicks(13, users=13), encoding=encoding)
    (folder / "job.yaml").write_text(FILES % managed + SHARED)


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
    new = [f"{row % 8},{row % 6},{row * 3 % 7 + 4}\n" for row in range(12)]
    (folder / "new.csv").write_text("userId,movieId,rating\n" + "".join(new))
    (folder / "job.yaml").write_text("data: {source: ratings, path: movies}\n" + SHARED)


JOBS = {
    "ratings": write_ratings_job,
    "managed": lambda folder: write_files_job(folder, "true", "utf-8"),
    "cp1252": lambda folder: write_files_job(folder, "false", "cp1252"),
}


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


def save_training(release):
    torch.manual_seed(0)
    training = models.Training()
    for step in (1, 2):
        training.step(step)
    with chdir(release):
        training.save("training")
    record = {"saved": training.snapshot()}
    for step in (3, 4, 5):
        training.step(step)
    return record | {"after step 5": training.snapshot()}


def record_job(run, folder):
    """The job's unbroken run, what the commands make of that, and the same job stopped by SIGTERM."""
    run(folder, "train", "job.yaml", "--out=run")
    write_json(curves(folder / "run"), folder / "curves.json")
    run(folder, "eval", "run", "--data=new.csv", "--out=eval.json")
    run(folder, "predict", "run", "--data=new.csv", "--out=predictions.csv")
    if folder.name != "cp1252":
        run(folder, "export", "run", "--out=export")
    run(folder, "train", "job.yaml", "--out=stopped", stop_at=5, status=1)
    for out in (folder / "run", folder / "stopped"):
        shutil.rmtree(out / "tensorboard")  # its file's name has the host's
        (out / "job.json").write_text((out / "job.json").read_text().replace(str(folder), "/recorded"))


def check_names_no_machine(release):
    private = [surface.ROOT, release, sys.prefix, sys.base_prefix, tempfile.gettempdir(), Path.home()]
    marks = [f"{path}/" for path in private] + [socket.gethostname()]
    for path in filter(Path.is_file, release.rglob("*")):
        contents = [str(path.relative_to(release)).encode(), path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        if found := [mark for mark in marks if any(mark.encode() in each for each in contents)]:
            sys.exit(f"{path} names this machine: {found}")


def record_surface():
    known = read_json(path) if (path := FOLDER / "surface.json").exists() else {}
    for subject, facts in surface.documented().items():
        known[subject] = sorted({*known.get(subject, ()), *facts})
    write_json(dict(sorted(known.items())), path)


def main():
    release = FOLDER / surface.PROJECT["version"]
    if release.exists():
        sys.exit(f"{release.name} is on record already, and a record is never rewritten")
    release.mkdir()
    try:
        write_json(on_ranks(3, save_tables, release)[0], release / "tables.json")
        write_json(on_ranks(2, save_wrapped, release)[0], release / "wrapped.json")
        write_json(on_ranks(2, save_training, release)[0], release / "training.json")
        on_ranks(2, save_twa, release)
    finally:
        close_ranks()
    with launcher() as run:
        for name, write_job in JOBS.items():
            (folder := release / name).mkdir()
            write_job(folder)
            record_job(run, folder)
    check_names_no_machine(release)
    record_surface()


if __name__ == "__main__":
    main()
