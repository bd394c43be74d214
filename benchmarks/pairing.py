"""Time steps against each other in one run, so that the machine's drift cancels."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from . import card

Timed = Callable[[], float]  # makes one step and returns its seconds
Row = tuple[object, ...]
is_quick = False


@dataclass(frozen=True)
class Ratio:
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.3f} to {self.high:.3f})"


def seconds(work: Callable[[], object]) -> float:
    began = card.now()
    work()
    return card.now() - began


def paired(base: Timed, *others: Timed, rounds: int) -> list[Ratio]:
    """Return each of ``others`` over ``base``. Every other round runs them in reverse order."""
    steps = [base, *others]
    times: list[list[float]] = [[] for _ in steps]
    for index in range(min(rounds, 8) if is_quick else rounds):
        for step, found in list(zip(steps, times, strict=True))[:: -1 if index % 2 else 1]:
            found.append(step())
    return [median([a / b for a, b in zip(each, times[0], strict=True)]) for each in times[1:]]


def median(ratios: list[float]) -> Ratio:
    """Return the median with its 95% interval, from the order statistics."""
    ratios = sorted(ratios)
    outer = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return Ratio(statistics.median(ratios), ratios[outer], ratios[-1 - outer])
