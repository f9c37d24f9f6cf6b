"""A plan that the ranks' memory cannot hold. It still shards onto the meta device, so its refusal travels with it."""

from collections.abc import Mapping

import torch
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from recplug.errors import ConfigError

_REASON = "recplug_too_large"


def mark(plan: ShardingPlan, reason: str) -> None:
    for module_plan in plan.plan.values():
        for placement in module_plan.values():
            setattr(placement, _REASON, reason)


def refuse_if_marked(placements: Mapping[str, ParameterSharding], device: torch.device) -> None:
    for placement in placements.values():
        if device.type != "meta" and (reason := getattr(placement, _REASON, None)):
            raise ConfigError(reason)
