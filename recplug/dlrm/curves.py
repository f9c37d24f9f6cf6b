"""A run's TensorBoard logs."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorboard.compat.proto import summary_pb2  # type: ignore[import-untyped]
from torch.utils.tensorboard import SummaryWriter

from recplug.checkpoint.store import Location, Url, write_whole
from recplug.dlrm.outputs import Report

logger = logging.getLogger("recplug")

_SECONDS_BETWEEN_UPLOADS = 30


@contextmanager
def curves(folder: Location, first_step: int) -> Iterator[Callable[[Report], None]]:
    """Gives a function that logs a report. What an earlier attempt logged from `first_step` on is hidden."""
    if isinstance(folder, Path):
        with SummaryWriter(str(folder.absolute()), purge_step=first_step) as writer:
            yield lambda report: _log(writer, report)
        return
    # An object cannot be appended to, so the log is written locally, and uploaded whole from time to time.
    with tempfile.TemporaryDirectory(prefix="recplug-") as local, SummaryWriter(local, purge_step=first_step) as writer:
        uploaded_at = time.monotonic()

        def log(report: Report) -> None:
            nonlocal uploaded_at
            _log(writer, report)
            if time.monotonic() - uploaded_at > _SECONDS_BETWEEN_UPLOADS:
                _upload(writer, folder)
                uploaded_at = time.monotonic()

        try:
            yield log
        finally:
            _upload(writer, folder)


def _log(writer: SummaryWriter, report: Report) -> None:
    """As one event, since `add_scalar` for each value would slow a small model's steps."""
    summary = summary_pb2.Summary()
    for name, value in (report.values | report.watched).items():
        summary.value.add(tag=f"{report.phase}/{name}", simple_value=value)
    assert writer.file_writer is not None
    writer.file_writer.add_summary(summary, report.step)


def _upload(writer: SummaryWriter, folder: Url) -> None:
    """A failure does not end the job, whose next upload has all that this one had."""
    writer.flush()
    try:
        folder.mkdir()
        for file in Path(writer.get_logdir()).iterdir():
            write_whole(folder / file.name, file.read_bytes())
    except OSError as error:
        logger.warning("The TensorBoard log in %s is out of date: %s", folder, error)
