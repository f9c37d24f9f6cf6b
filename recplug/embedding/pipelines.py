"""Lets TorchRec's pipelines go on after a bad batch, with the good ones that they had read ahead.

Those are handed out again before their iterator's next, to the same pipeline or to a new one on the same model.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

from torch import nn
from torchrec.distributed.train_pipeline import EvalPipelineSparseDist, TrainPipelineBase, TrainPipelineSparseDist
from torchrec.distributed.train_pipeline.runtime_forwards import EmbeddingPipelinedForward

from recplug.embedding.conventions import BareAwaitable
from recplug.errors import InputError
from recplug.utils import compat

_put_back: weakref.WeakKeyDictionary[nn.Module, tuple[Iterator[Any], list[Any]]] = weakref.WeakKeyDictionary()


def compute_and_output_dist(module: Any, ctx: Any, dist_input: Any) -> Any:
    """Raises a batch's InputError in that batch's own forward, even under a pipeline that looks it up a step early."""
    try:
        return module.output_dist(ctx, module.compute(ctx, dist_input))
    except InputError as error:
        refusal = _Refusal(error)
        return refusal if isinstance(module.forward, EmbeddingPipelinedForward) else refusal.wait()


class _Refusal(BareAwaitable):
    def __init__(self, error: InputError) -> None:
        super().__init__()
        self._error = error

    def _wait_impl(self) -> NoReturn:
        _drop_the_current_batch()
        raise self._error


def _drop_the_current_batch() -> None:
    pipeline, iterator, next_batch = compat.calling_pipeline((TrainPipelineBase, TrainPipelineSparseDist))
    if isinstance(pipeline, EvalPipelineSparseDist):  # a thread of its own reads the iterator
        if len(pipeline.contexts) > 1:
            pipeline.wait_sparse_data_dist(pipeline.contexts[1])
        pipeline.dequeue_batch()
    elif pipeline is not None:
        if isinstance(pipeline, TrainPipelineBase):
            ahead = [] if next_batch is None else [next_batch]
            compat.disconnect(pipeline)
        else:
            ahead = list(pipeline.batches)[1:]
            pipeline.batches.clear()
            pipeline.contexts.clear()
        _put_back[compat.model_of(pipeline)] = iterator, ahead + _waiting(pipeline, iterator)
        _hand_out_again()


def _waiting(pipeline: Any, iterator: Iterator[Any]) -> list[Any]:
    source, batches = _put_back.get(compat.model_of(pipeline), (None, []))
    return batches if source is iterator else []


@cache
def _hand_out_again() -> None:
    """An iterator takes nothing back, so from a program's first bad batch on, pipelines ask here first."""

    def next_batch(read: Callable[..., Any], pipeline: Any, iterator: Iterator[Any]) -> Any:
        waiting = _waiting(pipeline, iterator)
        return waiting.pop(0) if waiting else read(pipeline, iterator)

    for kind in (TrainPipelineBase, TrainPipelineSparseDist):
        compat.wrap_next_batch(kind, next_batch)
