"""The base of recplug's inner awaitables."""

from typing import Any

from torchrec.distributed.types import Awaitable


class Stage(Awaitable):
    """Nothing gives it a callback, so it skips TorchRec's wrapper, whose profiler record is slow even when unused."""

    def wait(self) -> Any:
        return self._wait_impl()
