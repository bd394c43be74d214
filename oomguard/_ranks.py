"""What the guard needs to know of ``torch.distributed``. It never talks to another rank."""

import math
import os

import torch

from . import _device
from . import _torch_private as private


def rank() -> int | None:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else None


def patience() -> float:
    """Return the seconds that this rank may stall, leaving the others half of their timeout."""
    return math.inf if rank() is None else min(private.group_timeouts(), default=math.inf) / 2


def strays_onto_card_0(devices: list[torch.device]) -> bool:
    """Say whether ranks that each have a card are using the first one too."""
    first = torch.device("cuda", 0)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if first not in devices or not 1 < ranks <= torch.cuda.device_count():
        return False
    is_ours = os.environ.get("LOCAL_RANK", "0") == "0"
    return not is_ours or len(_device.other_processes(first) or ()) == ranks - 1
