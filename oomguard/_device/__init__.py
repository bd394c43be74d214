"""Ask about the memory that some tensors live in, whichever kind of device answers for it."""

import gc
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _fallback as fallback
from .. import _torch_private as private
from .accelerator import Accelerator, accelerators, accelerators_in_use
from .rehearsal import Rehearsal


def holding(devices: Iterable[torch.device]) -> Sequence[Accelerator | Rehearsal]:
    """Return what holds the tensors on ``devices``. Nothing counts the memory of a plain CPU."""
    return Rehearsal.active[-1:] or accelerators(devices)


def is_rehearsing() -> bool:
    return bool(Rehearsal.active)


def is_unlimited(devices: Iterable[torch.device]) -> bool:
    """Say whether they are a plain CPU, which hardly ever refuses an allocation."""
    return not holding(devices) and not fallback.covers(torch.device("cpu"))


def on_host() -> int:
    """Return the bytes of the tensors that have overflowed from any device."""
    return int(fallback.state.overflowed) + sum(each.spilled() for each in Rehearsal.active[-1:])


def note_weights(weights: list[Tensor]) -> None:
    for rehearsal in Rehearsal.active:
        rehearsal.adopt(weights)


def allocated(devices: Iterable[torch.device]) -> int | None:
    return max((each.allocated() for each in holding(devices)), default=None)


def held(devices: Iterable[torch.device]) -> int | None:
    """Return the bytes in this process's tensors, those that overflow included."""
    return None if (found := allocated(devices)) is None else found + on_host()


def peak(devices: Iterable[torch.device]) -> int:
    return max((each.peak() for each in holding(devices)), default=0)


def bytes_on(devices: Iterable[torch.device], tensors: Iterable[Tensor]) -> int:
    """Return how much ``tensors`` take from the room of ``devices``. A storage counts once."""
    with private.unobserved():
        found = {key: each for each in tensors if (key := private.storage_id(each))}.values()
        counted = [[*filter(each.counts, found)] for each in holding(devices)] or [[*found]]
        return sum(len(each.untyped_storage()) for group in counted for each in group)


def room(devices: Iterable[torch.device]) -> int | None:
    """Return the bytes that this process could hold on the smallest of ``devices``, if known."""
    return min((found.room for each in holding(devices) if (found := each.memory())), default=None)


def free(devices: Iterable[torch.device]) -> int | None:
    """Return the bytes that new tensors could take. Cards that are nearly full count alike."""
    found = filter(None, (each.memory() for each in holding(devices)))
    usable = 1 if is_rehearsing() else 0.9  # a real card's are in fragments
    return min((int(usable * max(e.room - e.allocated, e.room / 20)) for e in found), default=None)


def free_cache(*, collect: bool = False) -> None:
    """Hand unused memory back. ``collect`` also hunts reference cycles, which takes 100 ms."""
    if collect:
        gc.collect()
    torch.clear_autocast_cache()
    for card in accelerators_in_use():
        card.empty_cache()
