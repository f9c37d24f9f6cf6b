"""The plan that a job would train under."""

import numpy as np
from torch import nn

from recplug.data.sources import table_rows
from recplug.dlrm.config import Job
from recplug.dlrm.tables import hashed_and_managed
from recplug.planning.report import PlanReport, report_plan


def plan_job(job: Job, world_size: int, device_type: str, rows: dict[str, int] | None = None) -> PlanReport:
    """`rows` spares reading the data again for its tables' sizes."""
    dim = job.model.embedding_dim
    shapes = {name: (table.rows, table.dim or dim) for name, table in job.model.tables.items()}
    shapes = shapes or {name: (count, dim) for name, count in (rows or table_rows(job.data)).items()}
    samples = job.train.batch_size // world_size + (np.arange(world_size) < job.train.batch_size % world_size)
    tables = nn.ModuleList(each for each in hashed_and_managed(shapes, job.managed) if each is not None)
    return report_plan(tables, job.sharding_for(world_size), samples, device_type)
