"""What a Python block of the docs may use without defining it."""

import ast
import contextlib
from functools import cached_property

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

import recplug
from tests.embedding.models import Batch, Model, dense_optimizer
from tests.embedding.twins import T, make_batch

TABLES = [T("user", dim=32), T("movie", dim=32)]
CONFIG = {"comm": {"forward": "mx8", "backward": "mx4"}, "tables": {"*": {"sharding": "table_wise"}}}


class Prelude:
    """Each public attribute is such a name. A block imports anything else."""

    recplug, torch = recplug, torch
    DistributedModelParallel, TrainPipelineSparseDist = DistributedModelParallel, TrainPipelineSparseDist
    config, device, step = CONFIG, torch.device("cpu"), 7

    def __init__(self, sharded):
        self._sharded = sharded

    @cached_property
    def model(self):
        """It is sharded, unless the block does that itself. It takes a batch, and returns a loss and an output."""
        return recplug.shard(Model(TABLES), CONFIG) if self._sharded else Model(TABLES)

    @cached_property
    def optimizer(self):
        return dense_optimizer(self.model)

    @cached_property
    def batch(self):
        return Batch(make_batch(TABLES, 4, seed=dist.get_rank()))

    @cached_property
    def loader(self):
        """Ranks differ in its length."""
        return [self.batch] * (1 + dist.get_rank())

    @cached_property
    def pipeline(self):
        """It has taken a step."""
        pipeline = TrainPipelineSparseDist(self.model, self.optimizer, self.device)
        pipeline.progress(iter([self.batch] * 4))
        return pipeline

    def make_batch_of_no_samples(self):
        return Batch(make_batch(TABLES, 0, seed=0))

    def train_step(self, batch):
        self.optimizer.zero_grad()
        self.model(batch)[0].backward()
        self.optimizer.step()


def run_block(text, path, line, folder):
    """Runs on each rank. A traceback shows the page's own lines."""
    tree = ast.increment_lineno(ast.parse(text, path), line)
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    prelude = Prelude(sharded=not called & {"recplug.shard", "recplug.plan", "DistributedModelParallel"})
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    names = {name: getattr(prelude, name) for name in dir(Prelude) if name in used and not name.startswith("_")}
    try:
        with contextlib.chdir(folder):
            exec(compile(tree, path, "exec"), {"__name__": "__main__", **names})
    finally:
        recplug.unregister()  # the ranks serve other tests afterwards
