"""The only caller of the accelerator: its cache, its headroom and its generators.

CUDA, XPU and MPS differ only here. Nothing here creates a context, and only `synchronize` waits.
"""

import gc
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from . import _nvml, _rehearsal
from . import _torch_private as private
from ._diagnosis import OWN_OVERHEAD
from ._sizes import format_size

_ACCELERATORS = ("cuda", "xpu", "mps")
_LEAST_OVERHEAD = 2**29  # held outside PyTorch's allocator: less is put down to our own context


@dataclass(frozen=True)
class Memory:
    """A device's memory, in bytes."""

    total: int
    room: int  # what this process holds, plus what it could still get
    allocated: int
    reserved: int
    peak: int
    outside: int = 0  # held by other processes and by libraries


def accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type in _ACCELERATORS]


def best() -> torch.device:
    return torch.device(next((n for n in _ACCELERATORS if _is_available(n)), "cpu"))


def _is_available(name: str) -> bool:
    return bool((torch.backends.mps if name == "mps" else getattr(torch, name)).is_available())


def in_use() -> list[torch.device]:
    """Return the accelerators on which this process holds memory."""
    found = []
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name)
        if backend.is_initialized():
            devices = (torch.device(name, index) for index in range(backend.device_count()))
            found += [device for device in devices if _counted(device, "reserved")]
    if _is_available("mps") and torch.mps.current_allocated_memory():
        found.append(torch.device("mps", 0))
    return found


def memory(device: torch.device) -> Memory | None:
    """Measure ``device``, or return None where that is not possible."""
    if _rehearsal.active:
        card = _rehearsal.active[-1]
        return Memory(card.limit, card.limit, card.live, card.live, card.peak)
    if device.type == "mps":
        total, held = torch.mps.recommended_max_memory(), torch.mps.driver_allocated_memory()
        return Memory(total, total, torch.mps.current_allocated_memory(), held, peak=held)
    if device.type not in _ACCELERATORS:
        return None
    backend = getattr(torch, device.type)
    try:
        free, total = backend.mem_get_info(device.index)
    except (AttributeError, RuntimeError):  # not every XPU can tell, nor a card with no context
        return None
    allocated, reserved = _counted(device, "allocated"), _counted(device, "reserved")
    share = fraction(device)
    room = min(free + reserved, int(share * size_of(device)) if share < 1 else total)
    outside = total - free - reserved
    return Memory(total, room, allocated, reserved, _counted(device, "allocated", "peak"), outside)


def allocated(devices: Iterable[torch.device]) -> int | None:
    """Return the bytes in live tensors, if known. Cheap enough to ask in every step."""
    if _rehearsal.active:
        return _rehearsal.active[-1].live
    return max(map(_allocated, accelerators(devices)), default=None)


def _allocated(device: torch.device) -> int:
    if device.type == "mps":
        return int(torch.mps.current_allocated_memory())
    return _counted(device, "allocated")


def _counted(device: torch.device, what: str, when: str = "current") -> int:
    """Read one of the allocator's counters. A plugged-in allocator, and an older XPU, keep none."""
    try:
        stats = getattr(torch, device.type).memory_stats_as_nested_dict(device.index)
        return int(stats[f"{what}_bytes"]["all"][when])
    except (AttributeError, KeyError, RuntimeError):
        return 0


def room(devices: Iterable[torch.device]) -> int | None:
    """Return the bytes that this process could hold on the smallest of ``devices``, if known."""
    return min((each.room for each in _memories(devices) if each), default=None)


def _memories(devices: Iterable[torch.device]) -> list[Memory | None]:
    return [memory(device) for device in accelerators(devices) or [torch.device("cpu")]]


def is_measured(devices: Iterable[torch.device]) -> bool:
    """Say whether there is anything to ask about the memory of ``devices``: a CPU has nothing."""
    return bool(_rehearsal.active or accelerators(devices))


def is_tight(devices: Iterable[torch.device]) -> bool:
    """Say whether a step that has fitted so far could plausibly stop fitting. Unknown means yes."""
    return any(not each or not 0 < 1.5 * each.peak <= each.room for each in _memories(devices))


def is_fragmented() -> bool:
    """Say whether much memory is reserved but unused. Ask while a failed attempt is still alive."""
    found = [each for device in in_use() if (each := memory(device))]
    return any(each.reserved - each.allocated > 0.1 * each.reserved for each in found)


def neighbours(device: torch.device, wanted: int = 0) -> str | None:
    """Name whoever else holds a real share of ``device``, or return None if nobody does.

    They do not count if ``wanted`` more bytes would not fit even without them.
    """
    found = memory(device)
    if found is None or found.outside < _LEAST_OVERHEAD or found.room < found.total - found.outside:
        return None  # they hold little, or our own limit binds first
    others = other_processes(device)
    unexplained = found.outside - sum(
        p.used_bytes or 0 for p in _processes(device) or () if p.draws
    )
    held = sum(p.used_bytes or unexplained for p in others) if others else unexplained
    if found.room + min(held, found.outside) < found.allocated + wanted:
        return None
    if others:
        sizes = (f", {format_size(p.used_bytes)}" if p.used_bytes else "" for p in others)
        named = (f"pid {p.pid}{size}" for p, size in zip(others, sizes, strict=True))
        return f"another process ({'; '.join(named)})"
    return "another process" if others is None and unexplained > OWN_OVERHEAD else None


def other_processes(device: torch.device) -> list[_nvml.Process] | None:
    """Return the other jobs on a card, or None if they cannot be told from this one.

    The desktop and its programs are not jobs: they will not finish and leave.
    """
    processes = _processes(device)
    if processes is None:
        return None
    others = [each for each in processes if each.pid != os.getpid()]
    jobs = [each for each in others if not each.draws]
    if len(others) < len(processes):
        return jobs
    # A container sees the host's ids, or none.
    return [] if processes and len(jobs) <= 1 else None


def _processes(device: torch.device) -> tuple[_nvml.Process, ...] | None:
    return next((card.processes for card in _nvml.survey().cards if _is_card(card, device)), None)


def freer_card(device: torch.device) -> str | None:
    """Name the card with the most free memory, if that is more than we can have on ``device``."""
    cards = (card for card in _nvml.survey().cards if not _is_card(card, device))
    card = max(cards, key=lambda card: card.free_bytes or 0, default=None)
    if card is None or card.free_bytes is None or card.free_bytes <= (room([device]) or 0):
        return None
    free = format_size(card.free_bytes)
    return f"card {card.index}, which has {free} free: set CUDA_VISIBLE_DEVICES={card.uuid}"


def _is_card(card: _nvml.Card, device: torch.device) -> bool:
    uuid = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else None
    return card.uuid == f"GPU-{uuid}"


def free_cache(*, collect: bool = False) -> None:
    """Hand unused memory back. ``collect`` also hunts reference cycles, which takes 100 ms."""
    if collect:
        gc.collect()
    torch.clear_autocast_cache()
    for name in {device.type for device in in_use()}:
        getattr(torch, name).empty_cache()


def is_capturing() -> bool:
    """Say whether a CUDA graph is being recorded, during which generators may not be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_state(device: torch.device) -> torch.Tensor:
    state: torch.Tensor = getattr(torch, device.type).get_rng_state(device)
    return state


def set_generator_state(device: torch.device, state: torch.Tensor) -> None:
    getattr(torch, device.type).set_rng_state(state, device)


def synchronize(device: torch.device) -> None:
    """Wait for all of the device's streams."""
    backend = getattr(torch, device.type)
    backend.synchronize() if device.type == "mps" else backend.synchronize(device)


def uses_tf32(device: torch.device, operation: str) -> bool:
    """Say whether a "matmul", "conv" or "rnn" in float32 may now round to ten bits."""
    return (
        device.type == "cuda"
        and private.allows_tf32(operation)
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


def fraction(device: torch.device) -> float:
    """Return the share of ``device`` that this process is held to, or 1 if that is unknown."""
    try:
        share = getattr(torch, device.type).get_per_process_memory_fraction(device.index)
    except (AttributeError, RuntimeError):  # an older PyTorch, or a plugged-in allocator
        share = _fractions.get(device, 1.0)
    return min(float(share), 1.0)  # cudaMallocAsync begins with a limit beyond any card


def set_fraction(device: torch.device, share: float) -> None:
    torch.cuda.set_per_process_memory_fraction(share, device.index)
    _fractions[device] = share


def size_of(device: torch.device) -> int:
    """Return the bytes that a fraction is taken of."""
    return int(getattr(torch, device.type).get_device_properties(device.index).total_memory)


_fractions: dict[torch.device, float] = {}
