"""What the guard needs to know of ``torch.distributed``. It never talks to another rank."""

import math

import torch

from . import _torch_private as private


def rank() -> int | None:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else None


def patience() -> float:
    """Return the seconds that this rank may stall, leaving the others half of their timeout."""
    return math.inf if rank() is None else min(private.group_timeouts(), default=math.inf) / 2
