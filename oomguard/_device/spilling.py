"""Hold PyTorch's allocator under the card's size for a while, with its own limit for the process.

On Windows and WSL a full card does not raise: the driver hands out system memory, and the run
crawls. There the cap brings the error back, during a call that can be taken back.

Elsewhere it is on while tensors overflow. The card is then full in every step, and the cap leaves
some slack for what does not pass through the fallback: library handles, NCCL, and kernels that load
lazily. It also spares the warning that PyTorch prints whenever it is the driver that refuses.
"""

import os
import platform
import sys
import threading
from collections.abc import Iterable
from functools import cache

import torch

from .. import _fallback as fallback
from .._sizes import format_size
from .accelerator import Accelerator, accelerators, accelerators_in_use, is_capturing

_FULL = 2**22  # free bytes under which the driver may already be spilling
_HELD = (
    "this driver spills into system memory instead of raising, which is very slow, so the guard "
    "holds each forward to the card's own {}."
)
_CANNOT = (
    "the card is full, and this driver spills into system memory instead of raising, which is "
    "very slow. The guard can prevent that from PyTorch 2.11 on, with the default allocator. "
    "Until then, set a memory limit a little under the card's size."
)


@cache
def driver_spills() -> bool:
    is_wsl = "microsoft" in platform.release().lower() or "WSL_DISTRO_NAME" in os.environ
    return sys.platform == "win32" or is_wsl


def slack_of(room: int) -> int:
    return min(room // 32, 2**28)


def _can_be_lifted() -> bool:
    """An older allocator, and cudaMallocAsync, keep a process to the card's size once capped."""
    is_native = torch.cuda.get_allocator_backend() == "native"
    return is_native and (torch.__version__ >= "2.11" or not driver_spills())


class Cap:
    """The cap of the whole process, as PyTorch's own limit is."""

    def __init__(self) -> None:
        self._sizes: dict[Accelerator, int] = {}
        self._applied: dict[Accelerator, float] = {}
        self._holders: set[int] = set()  # the threads whose calls can be taken back
        self._excess = 0  # that the driver has been seen to spill
        self._has_spoken = False
        self._lock = threading.RLock()

    def measure(self, devices: Iterable[torch.device] | None, *, overflows: bool) -> str | None:
        """Find the own memory of a model call's cards, or else of all that are in use.

        Return a warning if the cap is of no use.
        """
        warning = None
        if not driver_spills() and not overflows:
            self._sizes.clear()
        elif not self._holders and not is_capturing():
            self.lift()
            cards = accelerators_in_use() if devices is None else accelerators(devices)
            for card in (each for each in cards if each.device.type == "cuda"):
                warning = self._measure(card) or warning
        self.apply()
        return warning

    def _measure(self, card: Accelerator) -> str | None:
        before = self._sizes.pop(card, None)
        if before is not None and driver_spills() and card.counted("reserved") > before:
            card.empty_cache()  # or a large block that has spilled whole would pass for room
        memory = card.memory()
        if memory is None or card.fraction() < 1:  # the user's own limit stands
            return None
        is_full = memory.room - memory.reserved < _FULL
        if not _can_be_lifted():
            return self._once(_CANNOT) if is_full and driver_spills() else None
        if not driver_spills():
            self._sizes[card] = memory.room - slack_of(memory.room)
        elif is_full and before is not None:  # what has spilled would pass for room
            self._sizes[card] = min(before, memory.room)
        else:
            self._sizes[card] = min(memory.room, memory.total)
        return None

    def hold(self, on: bool) -> bool:
        """Say whether this thread needs the error from a driver that spills. Return if it did."""
        before = threading.get_ident() in self._holders
        if driver_spills() and on != before:
            (self._holders.add if on else self._holders.discard)(threading.get_ident())
            self.apply()
        return before

    def forget(self) -> None:
        """In a forked child, which cannot use its parent's card."""
        vars(self).update(vars(Cap()))

    def stands_in_on(self, card: Accelerator | None) -> bool:
        """Say whether the driver's spilling can serve as the fallback."""
        if card is None or card.device.type != "cuda" or not driver_spills():
            return False
        return card in self._sizes or card.fraction() == 1

    def take_spills(self) -> fallback.Spills | None:
        """Read the driver's spills from the counters, and take them out of PyTorch's cache."""
        if not driver_spills() or (peak := self._read_excess()) <= self._excess or is_capturing():
            return None
        before = self._excess
        for card in list(self._sizes):
            card.empty_cache()
        self._excess = self._read_excess()
        return fallback.Spills(peak - before, max(self._excess - before, 0))

    def _read_excess(self) -> int:
        found = sum(max(card.counted("reserved") - size, 0) for card, size in self._sizes.items())
        self._excess = min(self._excess, found)
        return found

    def news(self) -> str | None:
        """Return the words for the cap, the first time that they are asked for while it is on."""
        if not self._sizes or not driver_spills():
            return None
        return self._once(_HELD.format(format_size(min(self._sizes.values()))))

    def _once(self, text: str) -> str | None:
        has_spoken, self._has_spoken = self._has_spoken, True
        return None if has_spoken else text

    def apply(self) -> None:
        """Bring PyTorch's limit up to date."""
        if not fallback.is_on or not self._sizes or (driver_spills() and not self._holders):
            return self.lift()
        with self._lock:
            for card, size in list(self._sizes.items()):
                if self.is_the_users(card):
                    del self._sizes[card]
                else:
                    self._applied[card] = min(size / card.size(), 1 - 1e-9)
                    card.set_fraction(self._applied[card])

    def lift(self) -> None:
        with self._lock:
            for card in list(self._applied):
                if not self.is_the_users(card):
                    card.set_fraction(1.0)
                del self._applied[card]

    def is_the_users(self, card: Accelerator) -> bool:
        now = card.fraction()
        return now < 1 and abs(now - self._applied.get(card, 1.0)) > 1e-6


cap = Cap()
