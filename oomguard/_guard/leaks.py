"""Find the line that makes the tensors that pile up.

For a few steps at a time, each new tensor is put down to the user's line that made it. A variable
of the loop holds as much in one step as in the next. A leak holds more.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import UntypedStorage

from .. import _device
from .. import _torch_private as private
from .._diagnosis.advice import against_a_leak, made_at, trainer_in_use
from .._diagnosis.growth import Growth
from .._errors import user_frame
from .._sizes import format_size
from .._tree import tensors_in
from .._weak import WeakMap

_FIRST_STEPS = 3  # in which outputs are always traced: a leak may fill the device by the fourth
_TRACED = 4  # steps, once there is a suspicion
_NOTABLE = 0.002  # of the device, in one step


class Leak:
    """What one model's steps leave behind."""

    def __init__(self) -> None:
        self.growth = Growth()
        self.line: str | None = None
        self.first = self.held = 0  # bytes at the beginning of the second step, and of this one
        self._lines: WeakMap[UntypedStorage, str] = WeakMap()
        self._alive: Counter[str] = Counter()  # bytes by line, after the last traced step
        self._to_trace, self._steps, self._elements, self._gain = _FIRST_STEPS, 0, 0, 0
        self._is_told = self.is_suspect = False

    @property
    def is_tracing(self) -> bool:
        return self._to_trace > 0

    def take_stock(self, held: int | None, elements: int, record: Any) -> str | None:
        """Look at what the steps before have left. Word the news of a leak, once."""
        if not (rate := self._rate(held, elements, partial(_device.room, record.devices))):
            return None
        left = max((_device.room(record.devices) or 0) - self.held, 0) // rate + 1
        outlook = f"will fill the device within {left} step{'s' * (left > 1)}"
        cure = against_a_leak(trainer_in_use(record.owner()), record.has_graph)
        return (
            f"memory held between steps keeps growing, by {format_size(rate)} a step, and "
            f"{'is filling the host' if _device.on_host() else outlook}. {made_at(self.line)}{cure}"
        )

    def _rate(self, held: int | None, elements: int, room: Callable[[], int | None]) -> int:
        """``room`` is slow, and so a function."""
        self._steps += 1
        if self.is_tracing and self._steps > 1:
            self._look(is_larger=elements > 1.05 * self._elements)
        self._elements = max(self._elements, elements)
        if held is None:
            return 0
        self.held, self.first = held, held if self._steps <= 2 else min(self.first, held)
        is_rising = self.growth.add(held, elements)
        if self._is_told or not (is_rising or self.growth.lately(1)) or not (size := room()):
            return 0
        rate = self.growth.per_step or (is_rising and self.growth.rate(size))
        if not self.is_suspect and (rate or self.growth.lately(1) > _NOTABLE * size):
            self.is_suspect, self._to_trace = True, _TRACED
        self._is_told = bool(rate) and (self.line is not None or not self.is_tracing)
        return rate if self._is_told else 0

    def per_step(self) -> int:
        """Return the bytes that pile up in each step, on less evidence: memory has run out."""
        return self.growth.per_step or self.growth.lately(2) or self._gain

    def note(self, made: Any, given: Any = ()) -> None:
        """Put the tensors in ``made`` down to the line that is running, unless they were given."""
        with private.without_function_modes():
            known = {private.storage_id(each) for each in tensors_in(given)} | {None}
            fresh = (each for each in tensors_in(made) if private.storage_id(each) not in known)
            new = [each for t in fresh if (each := t.untyped_storage()) not in self._lines]
        for storage in new:
            self._lines[storage] = user_frame()[1]

    def _look(self, *, is_larger: bool) -> None:
        alive: Counter[str] = Counter()
        for storage, line in self._lines.items():
            alive[line] += len(storage)
        before, self._alive = self._alive, Counter() if is_larger else alive
        gains = (self._alive - before).most_common()
        kept = [(line, gain) for line, gain in gains if line in before]
        self.line, self._gain = kept[0] if kept else (self.line, 0)
        self._to_trace -= 1
        if not self.is_tracing:
            self._lines.clear()
            self._alive, self._gain, self.is_suspect = Counter(), 0, False
