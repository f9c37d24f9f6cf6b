"""The plan that a job would train under."""

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from recplug.jobs.config import Job
from recplug.jobs.data import table_rows
from recplug.planning.report import PlanReport, report_plan


def plan_job(job: Job, world_size: int, device_type: str, rows: dict[str, int] | None = None) -> PlanReport:
    """`rows` spares reading the data again for its tables' sizes."""
    dim = job.model.embedding_dim
    shapes = {name: (table.rows, table.dim or dim) for name, table in job.model.tables.items()}
    shapes = shapes or {name: (count, dim) for name, count in (rows or table_rows(job.data)).items()}
    tables = [EmbeddingBagConfig(*shape, name, feature_names=[name]) for name, shape in shapes.items()]
    samples = job.train.batch_size // world_size + (np.arange(world_size) < job.train.batch_size % world_size)
    model = EmbeddingBagCollection(tables, device=torch.device("meta"))
    return report_plan(model, job.sharding_for(world_size), samples, device_type)
