"""Which GPU a rank takes."""

import os

import torch

from recplug.errors import ConfigError


def own_gpu() -> torch.device:
    """The GPU that the program has made current, or the only one that it sees, or else that of its local rank."""
    current, visible = torch.cuda.current_device(), torch.cuda.device_count()
    if current != 0 or visible == 1:
        return torch.device("cuda", current)
    if (local_rank := int(os.environ.get("LOCAL_RANK", 0))) >= visible:
        raise ConfigError(
            f"LOCAL_RANK is {local_rank}, and this process sees {visible} GPUs; "
            "let each rank see only its own GPU, or all of its node's"
        )
    return torch.device("cuda", local_rank)
