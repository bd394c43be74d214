"""Who else uses a card: other jobs, and the other ranks of this one. No rank is ever asked."""

import math
import os
from types import SimpleNamespace

import torch

from .. import _torch_private as private
from .._diagnosis.causes import OWN_OVERHEAD
from .._machine import nvml
from .._sizes import format_size
from .accelerator import Accelerator, accelerator, accelerators_in_use

_LEAST_OVERHEAD = 2**29  # held outside PyTorch's allocator: less is put down to our own context
loaded = SimpleNamespace(on_card_0=0, line="")  # bytes from torch.load, and where it last ran


def other_holders(card: Accelerator, wanted: int = 0) -> str | None:
    """Name whoever else holds a real share of ``card``, or return None if nobody does.

    They do not count if ``wanted`` more bytes would not fit even without them.
    """
    found = card.memory()
    if found is None or found.outside < _LEAST_OVERHEAD or found.room < found.total - found.outside:
        return None  # they hold little, or our own limit binds first
    processes = _processes(card)
    others = _other_jobs(processes)
    unexplained = found.outside - sum(p.used_bytes or 0 for p in processes or () if p.draws)
    held = sum(p.used_bytes or unexplained for p in others) if others else unexplained
    if found.room + min(held, found.outside) < found.allocated + wanted:
        return None
    if others:
        sizes = (f", {format_size(p.used_bytes)}" if p.used_bytes else "" for p in others)
        named = (f"pid {p.pid}{size}" for p, size in zip(others, sizes, strict=True))
        return f"another process ({'; '.join(named)})"
    return "another process" if others is None and unexplained > OWN_OVERHEAD else None


def own_overhead() -> int:
    """Return what this process holds outside PyTorch's allocator, such as its CUDA context."""
    found = (each.memory() for each in accelerators_in_use())
    outside = max((each.outside for each in found if each), default=0)
    return max(outside, 0) if outside < OWN_OVERHEAD else _LEAST_OVERHEAD  # most is others'


def _other_jobs(processes: tuple[nvml.Process, ...] | None) -> list[nvml.Process] | None:
    """Return the other jobs on a card, or None if they cannot be told from this one.

    The desktop and its programs are not jobs: they will not finish and leave.
    """
    others = [each for each in processes or () if each.pid != os.getpid()]
    jobs = [each for each in others if not each.draws]
    if len(others) < len(processes or ()):
        return jobs
    return [] if processes and len(jobs) <= 1 else None  # a container sees the host's ids, or none


def _processes(card: Accelerator) -> tuple[nvml.Process, ...] | None:
    return next((each.processes for each in nvml.survey().cards if _is_same(each, card)), None)


def _is_same(listed: nvml.Card, card: Accelerator) -> bool:
    is_cuda = card.device.type == "cuda"
    return is_cuda and listed.uuid == f"GPU-{torch.cuda.get_device_properties(card.device).uuid}"


def freer_card(ours: Accelerator) -> str | None:
    """Name the card with the most free memory, if that is more than we can have on ``ours``."""
    cards = (card for card in nvml.survey().cards if not _is_same(card, ours))
    card, memory = max(cards, key=lambda card: card.free_bytes or 0, default=None), ours.memory()
    if card is None or card.free_bytes is None or card.free_bytes <= (memory.room if memory else 0):
        return None
    free = format_size(card.free_bytes)
    return f"card {card.index}, which has {free} free: set CUDA_VISIBLE_DEVICES={card.uuid}"


def rank() -> int | None:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else None


def longest_stall() -> float:
    """Return the seconds that this rank may stall, leaving the others half of their timeout."""
    return math.inf if rank() is None else min(private.group_timeouts(), default=math.inf) / 2


def ranks_share_card_0() -> bool:
    """Say whether ranks that each have a card are using the first one too."""
    first = accelerator(torch.device("cuda", 0))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if first not in accelerators_in_use() or not 1 < ranks <= torch.cuda.device_count():
        return False
    is_ours = os.environ.get("LOCAL_RANK", "0") == "0"
    return not is_ours or len(_other_jobs(_processes(first)) or ()) >= ranks - 1
