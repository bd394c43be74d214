"""A real device. CUDA, XPU and MPS differ only here.

Nothing here creates a context, and only `Accelerator.synchronize` waits.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import _torch_private as private

_KINDS = ("cuda", "xpu", "mps")


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    room: int  # what this process holds, plus what it could still get
    allocated: int
    reserved: int
    outside: int = 0  # held by other processes and by libraries


class Accelerator:
    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, getattr(torch, device.type)
        self._fraction = 1.0  # as last set, for a PyTorch that cannot be asked

    def memory(self) -> Memory | None:
        if self.device.type == "mps":
            total, held = torch.mps.recommended_max_memory(), torch.mps.driver_allocated_memory()
            return Memory(total, total, self.allocated(), held)
        try:
            free, total = self.backend.mem_get_info(self.device.index)
        except (AttributeError, RuntimeError):  # not every XPU can tell, nor a card with no context
            return None
        reserved, share = self.counted("reserved"), self.fraction()
        room = min(free + reserved, int(share * self.size()) if share < 1 else total)
        return Memory(total, room, self.allocated(), reserved, total - free - reserved)

    def allocated(self) -> int:
        is_mps = self.device.type == "mps"
        return int(torch.mps.current_allocated_memory()) if is_mps else self.counted("allocated")

    def counts(self, tensor: torch.Tensor) -> bool:
        """Say whether ``tensor`` takes from its room, or would if it did not overflow."""
        return tensor.device == self.device

    @contextmanager
    def limited(self, size: int) -> Iterator[None]:
        if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
            raise RuntimeError(
                "A memory limit needs one of PyTorch's own CUDA allocators, and this process has "
                "plugged in another. Set the limit in that allocator instead."
            )
        before = self.fraction()
        try:
            self.set_fraction(min(size / self.size(), 1.0))
            self.empty_cache()  # the limit is checked only when the cache has to grow
            yield
        finally:
            self.set_fraction(before)

    def peak(self) -> int:
        return self.counted("allocated", "peak")

    def reset_peak(self) -> None:
        with suppress(AttributeError, RuntimeError):
            self.backend.reset_peak_memory_stats(self.device.index)

    def counted(self, what: str, when: str = "current") -> int:
        """Read one of the allocator's counters. A plugged-in one, and an older XPU, keep none."""
        try:
            counters = self.backend.memory_stats_as_nested_dict(self.device.index)
            return int(counters[f"{what}_bytes"]["all"][when])
        except (AttributeError, KeyError, RuntimeError):
            return 0

    def fraction(self) -> float:
        """Return the share of `size` that this process is held to, or 1 if that is unknown."""
        try:
            share = self.backend.get_per_process_memory_fraction(self.device.index)
        except (AttributeError, RuntimeError):  # an older PyTorch, or a plugged-in allocator
            share = self._fraction
        return min(float(share), 1.0)  # cudaMallocAsync begins with a limit beyond any card

    def set_fraction(self, share: float) -> None:
        self.backend.set_per_process_memory_fraction(share, self.device.index)
        self._fraction = share

    def size(self) -> int:
        return int(self.backend.get_device_properties(self.device.index).total_memory)

    def mark(self) -> Any:
        """Return an event that has the time at which a CUDA card gets to this point."""
        if is_capturing(self.device):
            return None
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(True))

    def empty_cache(self) -> None:
        """With another device current, this could start a context there."""
        with self.backend.device(self.device) if self.device.type != "mps" else nullcontext():
            self.backend.empty_cache()

    def synchronize(self) -> None:
        """Wait for all of its streams."""
        self.backend.synchronize(*([] if self.device.type == "mps" else [self.device]))


accelerator = cache(Accelerator)


def accelerators(devices: Iterable[torch.device]) -> list[Accelerator]:
    return [accelerator(device) for device in devices if device.type in _KINDS]


def first_card(devices: Iterable[torch.device]) -> Accelerator | None:
    return min(accelerators(devices), key=lambda card: card.device.index or 0, default=None)


def accelerators_in_use() -> list[Accelerator]:
    """Return those on which this process holds memory."""
    backends = {name: getattr(torch, name) for name in _KINDS[:2]}
    counts = {name: each.device_count() for name, each in backends.items() if each.is_initialized()}
    found = accelerators(torch.device(n, index) for n in counts for index in range(counts[n]))
    found = [each for each in found if each.counted("reserved")]
    if _is_available("mps") and torch.mps.current_allocated_memory():
        found.append(accelerator(torch.device("mps", 0)))
    return found


def best_device() -> torch.device:
    return torch.device(next(filter(_is_available, _KINDS), "cpu"))


def _is_available(name: str) -> bool:
    return bool((torch.backends.mps if name == "mps" else getattr(torch, name)).is_available())


def is_capturing(device: torch.device | None = None) -> bool:
    """Say whether a CUDA graph is being recorded, on ``device`` or else on the current one."""
    if not torch.cuda.is_initialized() or (device is not None and device.type != "cuda"):
        return False
    with nullcontext() if device is None else torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def uses_tf32(devices: Iterable[torch.device]) -> bool:
    """Say whether a product in float32 may now round to ten bits."""
    cards = [each for each in devices if each.type == "cuda" and private.allows_tf32()]
    return any(torch.cuda.get_device_capability(each)[0] >= 8 for each in cards)
