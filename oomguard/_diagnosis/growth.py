"""Notice memory that keeps growing between steps. Pure logic."""

import math

_RISES = 16  # new highs, before slow growth counts
_MUCH = 0.2  # of the device, that it must have taken by then
_SURGE = 3  # new highs in a row
_SOON = 12  # steps in which a surge must be due to fill the device. A short loop may well fit.


class Growth:
    """Only new highs count, so what has once been given back may grow again in peace."""

    def __init__(self) -> None:
        self.size = self.per_step = 0  # bytes that have piled up
        self._low, self._high, self._largest = math.inf, 0, 0
        self._began = self._rises = self._jump = self._steps = 0

    def add(self, step: int, held: int, elements: int) -> None:
        if held <= self._low or elements > 1.05 * self._largest:
            self._low, self._began, self._rises, self._jump = held, step, 0, 0
        elif held > self._high:
            self._rises, self._jump = self._rises + 1, max(self._jump, held - self._high)
        self._high, self._largest = max(self._high, held), max(self._largest, elements)
        self.size, self._steps = int(held - self._low), step - self._began
        # The largest rise may have come once, as a step's outputs and an averaged model do.
        steady = max(self.size - self._jump, 0)
        self.per_step = steady // (self._steps - 1) if self._rises > 1 else 0

    def is_leak(self, room: int, free: int, early: int = 0) -> bool:
        """With ``early``, say whether it may be one after so many more new highs."""
        rises, is_steady = self._rises + early, self._rises == self._steps
        is_surge = rises >= _SURGE and is_steady and _SOON * self.per_step > max(free, room / 30)
        return is_surge or (rises >= _RISES and self.per_step * self._steps > _MUCH * room)
