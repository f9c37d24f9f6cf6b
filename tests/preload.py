"""What the fork server imports once for all ranks, since TorchRec takes seconds."""

import gc

import numba  # noqa: F401
import scipy.stats  # noqa: F401
import torch.utils.tensorboard  # noqa: F401
import torchrec.metrics.rec_metric  # noqa: F401

gc.freeze()  # or every rank's collector would walk, and so copy, all of it
