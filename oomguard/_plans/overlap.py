"""Find how much of what a forward saves can cross the bus while the card computes.

That part is offloaded instead of recomputed. Both give the same bits, so a clock may choose.
"""

import math
from collections.abc import Callable

from .._report.pace import Span

_BUSY = 0.7  # of a forward's time, for which the bus may be busy
_MOST, _PATIENCE = 1 / 3, 4  # a share, and forwards. The first ones also pin memory.


class Overlap:
    def __init__(self) -> None:
        self._latest: tuple[Span, float] | None = None
        self._quickest = math.inf  # seconds of a forward, for each byte that it saves
        self._losses = 0  # forwards that offloading has held up by more than it spared, less others

    def note(self, forward: Span, offloaded: float) -> None:
        """Take a forward, whose size is the bytes that it saves."""
        self._latest = forward, offloaded

    def share(self, bus_rate: Callable[[], float], most: float) -> float:
        if self._latest and (seconds := self._latest[0].seconds()):
            (forward, offloaded), self._latest = self._latest, None
            self._quickest = min(self._quickest, pace := seconds / forward.size)
            if offloaded:  # cheap layers outrun the bus, or leave the card waiting for our hooks
                is_loss = pace > (1 + offloaded) * self._quickest
                self._losses = max(self._losses + (1 if is_loss else -1), 0)
        if self._quickest == math.inf or self._losses >= _PATIENCE:
            return 0.0
        return math.floor(16 * min(_BUSY * self._quickest * bus_rate(), most, _MOST)) / 16
