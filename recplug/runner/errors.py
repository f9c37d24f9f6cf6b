"""How a job fails."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from recplug.errors import ConfigError, InputError


class JobError(RuntimeError):
    """A job that started well and cannot go on."""


class Stopped(JobError):
    """A job that was asked to stop."""


class RankDied(JobError):
    """Another rank has closed its connections."""


class RankFroze(JobError):
    """Another rank has not answered in time."""


class RankCrash(JobError):
    """A rank that failed in an unforeseen way. After an exception, the message holds its traceback."""


# Errors whose message says all that a user needs, so that a traceback would only hide it.
EXPLAINED_ERRORS = (ConfigError, InputError, JobError)


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """Turns a lack of memory or disk space into a JobError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise JobError(f"{error}; make room on the disks of the output and of TMPDIR") from None
    except (MemoryError, RuntimeError) as error:
        found = re.search("(can't allocate memory|CUDA out of memory).*", str(error))
        if isinstance(error, JobError) or not (found or isinstance(error, MemoryError)):
            raise
        cause = found[0] if found else str(error) or "an allocation failed"
        raise JobError(f"out of memory ({cause}); lower train.batch_size, or use a smaller model") from None
