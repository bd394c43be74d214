"""What the guard asks of a device's memory. An accelerator answers it, or a rehearsal."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Memory:
    """A device's memory, in bytes."""

    total: int
    room: int  # what this process holds, plus what it could still get
    allocated: int
    reserved: int
    peak: int
    outside: int = 0  # held by other processes and by libraries


class Device(Protocol):
    def memory(self) -> Memory | None:
        """Measure it, or return None where that is not possible."""

    def allocated(self) -> int:
        """Return the bytes in live tensors. Cheap enough to ask in every step."""

    def counts(self, tensor: Tensor) -> bool:
        """Say whether ``tensor`` takes from its room, or would if it did not overflow."""

    def limited(self, size: int) -> AbstractContextManager[object]:
        """Return a block in which only ``size`` bytes fit."""

    def measured(self, peaks: list[int]) -> AbstractContextManager[None]:
        """Return a block that appends to ``peaks`` the least limit under which it would fit."""
