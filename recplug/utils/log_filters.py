"""Hides upstream warnings: the false alarms in any program, and the routine ones too in recplug's jobs."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_FALSE_ALARMS = (
    # Logged for every data-parallel table.
    "Sharding spec not found for",
    "caching params will be ignored",
    # Logged for the benchmark's stock MX4, which runs no reduce-scatter.
    "No override of MX4 bwd row dim",
    "is not supported for reduce scatter",
    "is not supported on GLOO",
)
_LOGGERS = (None, "torchrec.distributed.utils")


def _is_news(record: logging.LogRecord) -> bool:
    return not any(alarm in str(record.msg) for alarm in _FALSE_ALARMS)


@contextmanager
def quiet_torchrec() -> Iterator[None]:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            # TorchRec's own use of torch's deprecated classes and arguments.
            warnings.filterwarnings("ignore", "Please use DTensor instead|.*broadcast_buffers", FutureWarning)
            yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_is_news)


def _is_verbose() -> bool:
    return os.environ.get("LOGLEVEL", "").upper() in ("INFO", "DEBUG")


def hide_import_warnings() -> None:
    """Importing TorchRec scripts a function, of which torch 2.14 warns. This comes first, and imports no torch."""
    if not _is_verbose():
        warnings.filterwarnings("ignore", r"`torch\.jit\.script` is", FutureWarning)


def hide_routine_warnings() -> None:
    """TorchRec and FBGEMM log routine events as warnings. LOGLEVEL, which torchrun also reads, brings them back."""
    from recplug.utils.compat import FX_LOGGER

    hide_import_warnings()
    if not _is_verbose():
        for name in ("torchrec", "fbgemm_gpu", FX_LOGGER):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"torchrec\.")


def allow_all_gather_into_tensor() -> None:
    """torch 2.13 warns of that name, which is the only one that earlier releases have."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.all_gather_into_tensor` is deprecated", FutureWarning)
