"""Time steps, and the guard's part in them, on the card's own clock where there is one."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_LAPS = 8  # of each kind that are kept. Some also find a plan or load data, so the quickest counts.
_LIKE = 1.25  # inputs that differ by less are compared, element for element


class Span:
    """The time from now to `end`, for work of some ``size``."""

    def __init__(self, card: Any, size: float = 1) -> None:
        self._now: Any = card.mark if card and card.device.type == "cuda" else time.perf_counter
        self._began: Any = self._now()
        self._ended: Any = None
        self.size = size

    def end(self) -> "Span":
        self._ended = self._now()
        return self

    def seconds(self, wait: bool = False) -> float | None:
        """Return None while the card has not got so far, and 0 if it cannot be told."""
        if isinstance(self._ended, float):
            return float(self._ended - self._began)
        with suppress(RuntimeError):  # the context may be lost
            if self._began and self._ended:
                if wait:
                    self._ended.synchronize()
                return self._began.elapsed_time(self._ended) / 1000 if self._ended.query() else None
        return 0.0


class Pace:
    """The latest steps of one kind of work, without help and with it."""

    def __init__(self) -> None:
        self.laps: list[deque[Span]] = [deque(maxlen=_LAPS), deque(maxlen=_LAPS)]

    def times(self, wait: bool) -> tuple[float | None, float | None]:
        """Return the seconds of a step, and how much longer that is than a like one with room."""
        roomy, helped = ([(s, e.size) for e in [*k] if (s := e.seconds(wait))] for k in self.laps)
        if not helped:
            return min((seconds for seconds, _ in roomy), default=None), None
        seconds, elements = min(helped, key=lambda lap: lap[0] / lap[1])
        alike = (s * elements / n for s, n in roomy if 1 / _LIKE <= n / elements <= _LIKE)
        with_room = min(alike, default=None)
        return seconds, seconds / with_room if with_room else None


class Clock:
    """A lap runs from one step's beginning to the next's, so it has all that the user waits for."""

    def __init__(self) -> None:
        self.laps: deque[Span] | None = None  # which the one that is running will join
        self._lap: Span | None = None
        self._run: Span | None = None  # from the first step on
        self._help: deque[Span] = deque()
        self._spent = 0.0  # seconds of help, before those spans

    def begin_step(self, card: Any, elements: int, is_wanted: bool) -> None:
        if self._lap and self.laps is not None:
            self.laps.append(self._lap.end())
        self._lap, self.laps = Span(card, elements) if is_wanted else None, None
        self._run = (self._run or Span(card)).end() if is_wanted else self._run

    @contextmanager
    def helping(self, card: Any) -> Iterator[None]:
        span = Span(card)
        yield
        self.add_help(span.end())

    def add_help(self, span: Span) -> None:
        self._help.append(span)
        if len(self._help) > 256:
            self.help_share(wait=False)

    def help_share(self, wait: bool) -> float | None:
        """Return the share of the time, up to the latest step or help, that the guard has taken."""
        run = self._run.end() if self._run and self._help else self._run
        while self._help and (seconds := self._help[0].seconds(wait)) is not None:
            self._spent += seconds
            self._help.popleft()
        total = run and run.seconds(wait)
        return min(self._spent / total, 1.0) if total else None
