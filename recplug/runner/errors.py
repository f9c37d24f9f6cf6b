"""How a job fails."""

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
