"""Predict the plan that fits. Pure logic: no tensor and no clock.

Every plan has a *share*: the part of what the whole batch saves for backward that it holds on the
card at a time. That times the bytes of the whole batch is its *load*. What is learned is the load
that fits in the free memory, which carries over to other sizes of input and to a fuller card.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

_RUNG = 2 ** (-1 / 8)  # from one share to the next: 8% apart
_NOTHING = 2**-5  # the share that stands for keeping nothing
_USABLE = 0.9  # of the free memory. The rest is for temporaries.
_TOLERATED = 0.06  # of what is saved: under a small plan, so small a spill costs less than the next
_FIRST_PATIENCE, _LAST_PATIENCE = 25, 400  # steps before a roomier plan is tried
_NEAR = 1.2  # sizes closer together than this would give a slope that is mostly noise


@dataclass(frozen=True)
class Plan:
    pieces: int = 1
    recompute: bool = False
    offload: bool = False
    keep: float | None = None  # its share, unless that is one piece's
    overflow: bool = False  # the forward may spill too
    exact: bool = True
    hidden: float = 0.0  # the share that is offloaded although it could be recomputed

    @property
    def share(self) -> float:
        return self.keep or 1 / self.pieces

    @property
    def kept(self) -> float:
        """The share of what one piece saves that stays on the card."""
        share = self.share * self.pieces
        return share if share > _NOTHING and not self.overflow else 0.0

    @property
    def name(self) -> str:
        used = self.pieces > 1, self.recompute, self.offload, self.overflow
        names = zip(("split", "recompute", "offload", "overflow"), used, strict=True)
        return "+".join(name for name, is_used in names if is_used) or "whole"

    @property
    def outline(self) -> tuple[str, int]:
        """What the user is told of. A change of share alone is not worth a line."""
        return self.name, self.pieces

    def largest_piece(self, samples: int) -> int:
        return -(-samples // self.pieces)

    def windows(self, samples: int) -> list[range]:
        """Return its pieces, of at most two sizes: cuDNN tunes itself again for each."""
        edges = [index * samples // self.pieces for index in range(self.pieces + 1)]
        return list(map(range, edges, edges[1:]))


WHOLE = Plan()


class Choices(NamedTuple):
    """What suits one call."""

    samples: int = 1
    fewest: int = 1  # pieces, as micro_batch asks
    most: int = 1
    exact: bool = True  # splitting is
    split_below: float = 1.0  # the share down to which recomputing is quicker than splitting
    droppable: float = 0.0  # the share that recomputing can spare
    hidden: float = 0.0  # the share that the bus can carry while the card computes
    offload: bool = False
    overflow: bool = False

    @classmethod
    def of(cls, samples: int, largest: int | None, wanted: int, needed: int = 1) -> "Choices":
        """``largest`` outranks the smallest piece that is ``wanted``, but not one ``needed``."""
        fewest = min(-(-samples // (largest or samples)), max(samples // needed, 1))
        return cls(samples, fewest, max(samples // max(wanted, needed), fewest))


@lru_cache(maxsize=64)
def ladder(can: Choices) -> Sequence[Plan]:
    """Return the plans in order of preference, which is that of falling shares."""
    last, first = can.most if can.exact else can.fewest, -(-can.samples // can.fewest)
    sizes = (math.ceil(first * _RUNG**rung - 1e-6) for rung in range(8 * first.bit_length()))
    counts = {min(max(-(-can.samples // size), can.fewest), last) for size in sizes}
    plans, least = [Plan(can.fewest)], max(can.split_below, 1 - can.droppable)
    if can.fewest == 1 < last:
        plans += [each for each in _shedding(can, 1) if each.share >= least]
    plans += [Plan(pieces) for pieces in sorted(counts) if 1 / pieces < plans[-1].share]
    if plans[-1].pieces < last:
        plans.append(Plan(last, keep=_below(plans)))
    if last == 1 or not can.overflow:  # two more forwards of many pieces cost more than overflow
        plans += [each for each in _shedding(can, last) if each.share < plans[-1].share]
    if can.overflow:  # the batch is cut only if most of its results would spill
        for pieces in _doubling(can.fewest, last):
            plans.append(Plan(pieces, False, can.offload, _below(plans), overflow=True))
    for pieces in _doubling(last, can.most)[1:]:
        plans.append(Plan(pieces, can.droppable > 0, False, _below(plans)))
    if last < can.most and (can.offload or can.overflow):
        plans.append(Plan(can.most, False, can.offload, _below(plans), can.overflow))
    return [replace(plan, exact=can.exact or plan.pieces == 1) for plan in plans]


def has_passed_overflow(failed: Plan, plans: Sequence[Plan]) -> bool:
    """Say whether a failure on an earlier, longer ladder would rule out spilling on this one."""
    shares = [each.share for each in plans if each.overflow and each.exact == failed.exact]
    return failed not in plans and min(shares, default=0) >= failed.share


def _shedding(can: Choices, pieces: int) -> list[Plan]:
    """Offload what the bus hides, then recompute, and then offload what that leaves."""
    least, found = max(1 - can.droppable, _NOTHING), []
    rungs = {round(_RUNG**rung, 5) for rung in (range(41) if pieces == 1 else (0, 8, 16, 40))}
    for keep in sorted({*rungs, least} - {1}, reverse=True):
        hidden = min(can.hidden, keep) * (pieces == 1)  # copies under way need room
        recompute, offload = bool(can.droppable) and keep < 1 - hidden, bool(hidden) or keep < least
        if can.offload or not offload:
            found.append(Plan(pieces, recompute, offload, keep / pieces, hidden=hidden))
    # A replay needs room too.
    return [*found, Plan(pieces, False, True, _below(found))] if can.offload else found


def _doubling(first: int, last: int) -> list[int]:
    return [first, *_doubling(min(2 * first, last), last)] if first < last else [first]


def _below(plans: list[Plan]) -> float:
    return plans[-1].share / 2


@dataclass
class Sizes:
    """The bytes that a whole forward saves, by the elements of its input."""

    points: list[tuple[int, int]] = field(default_factory=list)  # rising in both

    def knows(self, elements: int) -> bool:
        return any(known / _NEAR < elements < known * _NEAR for known, _ in self.points)

    def add(self, elements: int, size: int) -> None:
        if size > 0:
            below = [(n, s) for n, s in self.points if n * _NEAR <= elements and s < size]
            above = [(n, s) for n, s in self.points if n >= elements * _NEAR and s > size]
            self.points = [*below, (elements, size), *above]

    def estimate(self, elements: int) -> float:
        """Follow a power between two points. Until there are any, ``elements`` stands in."""
        if len(self.points) < 2:
            known, size = self.points[0] if self.points else (1, 1)
            return size * elements / known
        index = min(max(bisect.bisect(self.points, (elements, 0)), 1), len(self.points) - 1)
        (low, at_low), (high, at_high) = self.points[index - 1 : index + 1]
        power = math.log(at_high / at_low) / math.log(high / low)
        if not low <= elements <= high:
            power = min(max(power, 1), 2)  # attention grows with the square of the length
        known, size = (high, at_high) if elements > high else (low, at_low)
        return float(size * (elements / known) ** power)


class Run(NamedTuple):
    plan: Plan
    elements: int
    free: int | None = None  # bytes on the device as it began, where they can be read


class History:
    """What is known of one model on one kind of input."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.limits: dict[int, Run] = {}  # the roomiest that should fit, for each octave of inputs
        self.fitted = 0  # the elements of the largest input that has run whole
        self.is_trying = False  # a roomier plan than the limit's, in this step
        self.is_proven = False  # a whole step has fitted since the limits last changed
        self._running: Run | None = None  # in this step
        self._last: Run | None = None  # that fitted
        self._spill: tuple[Run, float, dict[int, Run]] | None = None  # with the limits before it
        self._spilled = self._left = 0.0  # bytes in this step: the most at once, and now
        self._unavoidable = 0.0  # bytes that spill under any plan, for each byte saved
        self._patience, self._waited = _FIRST_PATIENCE, 0

    def _load(self, run: Run) -> float:
        return run.plan.share * self.sizes.estimate(run.elements)

    def _limit(self, elements: int) -> Run | None:
        """What has failed says nothing of an input that is far smaller."""
        bits = elements.bit_length()
        near = (bits, bits + 1, *range(bits - 1, 0, -1))
        return next(filter(None, map(self.limits.get, near)), None)

    def _set(self, run: Run, share: float) -> None:
        limit = run._replace(plan=replace(run.plan, keep=share))
        self.limits = self.limits | {run.elements.bit_length(): limit}

    def share(self, elements: int, free: int | None) -> float:
        """Return the share that should fit."""
        if elements <= self.fitted or (limit := self._limit(elements)) is None:
            return math.inf
        load = self._load(limit) * (free / limit.free if free and limit.free else 1)
        if free and not limit.free and self.sizes.points:
            load = min(load, _USABLE * free)
        return load / self.sizes.estimate(elements) * (1 + 1e-9)

    def expects_whole(self, elements: int) -> bool:
        return elements <= self.fitted * (1 if self.limits else _NEAR)

    def choose(
        self, plans: Sequence[Plan], elements: int, tried: Sequence[Plan], free: int | None = None
    ) -> Plan | None:
        """Return the plan to run, or None when all are spent.

        Never returns one at or above a plan that was ``tried``, so recovery always ends.
        """
        for failed in tried[-1:]:
            plans = [each for each in plans if each.share < failed.share]
            if not self.sizes.points:  # with nothing measured, it has shed all that it can
                plans = [each for each in plans[:-1] if each.outline != failed.outline] + plans[-1:]
        if not plans:
            return None
        # No guess leads past the plans of one cost, to overflow or to an approximation.
        alike = [*takewhile(lambda each: _cost(each) == _cost(plans[0]), plans)]
        if tried and not self._note_failure(elements):
            is_known = free and self.sizes.points
            share = tried[-1].share * (_RUNG ** (2 * len(tried) - 1) if is_known else 0.5)
            if free and is_known:
                share = min(share, _USABLE * free / self.sizes.estimate(elements))
            plan = next((each for each in alike if each.share <= share), alike[-1])
            self._set(Run(plan, elements, free), max(share, plan.share))
            skipped = alike[: alike.index(plan)] * (not is_known)
            if any(each.keep or self.sizes.points for each in skipped):
                # Halving was a guess, so it climbs at once. That will end in one more failure.
                self._waited = self._patience = max(self._patience, _FIRST_PATIENCE) // 2 + 1
            return plan
        if (limit := self._limit(elements)) is None:
            return plans[0]
        plans = [each for each in plans if each.exact >= limit.plan.exact] or plans
        share = max(self.share(elements, free), min(alike[-1].share, limit.plan.share))
        roomier = sum(each.share > share for each in plans[:-1])
        if roomier and self.is_proven and (last := self._last) and last.plan == plans[roomier - 1]:
            # A little less free memory is no reason for a far smaller plan.
            is_near = share**2 > last.plan.share * plans[roomier].share
            roomier -= is_near and elements <= last.elements
        self.is_trying = bool(roomier) and not tried and self._waited >= self._patience
        return plans[roomier - self.is_trying]

    def _note_failure(self, elements: int) -> bool:
        """Say whether it was only that of a roomier plan, so that the limits still hold."""
        self.is_proven &= self.is_trying and self._waited >= _FIRST_PATIENCE
        was_trying, self.is_trying, self._waited = self.is_trying, False, 0
        self._patience = min(self._patience << was_trying, _LAST_PATIENCE)
        self.fitted *= elements > self.fitted
        return was_trying

    def ran(self, plan: Plan, elements: int, free: int | None = None) -> None:
        """Note this step's plan. It has fitted, unless the step fails or spills."""
        self._running = Run(plan, elements, free)

    def note_spill(self, size: int | None, left: int = 0) -> None:
        """Take the bytes that part of this step has spilled, and those of them that are ``left``.

        None: it was in the way, by who knows what.
        """
        self._spilled = max(self._spilled, math.inf if size is None else self._left + size)
        self._left += left

    def begin_step(self) -> tuple[Plan | None, int]:
        """Count a step, and learn from the last.

        Return the plan that it grew back to, if that is news, and what no plan could have spared.
        """
        ran, last, spilled = self._running, self._last, self._spilled
        self._running, self._spilled, self._left, self._waited = None, 0, 0, self._waited + 1
        if ran is None or (spilled and self._shrink(ran, spilled)):
            return None, 0
        if self.limits and ran.plan.share > self.share(ran.elements, ran.free):
            self._set(ran, ran.plan.share / _RUNG**0.25)
        if ran.plan == WHOLE:
            self.fitted = max(self.fitted, ran.elements)
        self._last, self.is_trying, self.is_proven = ran, False, True
        is_roomier = last and ran.plan.share > last.plan.share and ran.elements >= last.elements
        is_news = last and is_roomier and ran.plan.outline != last.plan.outline
        return ran.plan if is_news else None, int(spilled) if spilled < math.inf else 0

    def _shrink(self, run: Run, size: float) -> bool:
        """Say whether another plan is due for a spill of ``size``, and if so see to it."""
        whole, load = self.sizes.estimate(run.elements), self._load(run)
        is_small = run.plan.name.startswith("recompute") and run.plan.share < 1 / 4
        if run.plan.overflow or size <= max(self._unavoidable, _TOLERATED * is_small) * whole:
            return False
        if self._note_failure(run.elements):
            return True
        earlier, before, limits = self._spill or (run, math.inf, {})
        shed, is_known = self._load(earlier) - load, bool(self.sizes.points) and size < math.inf
        if shed <= 0 or earlier.elements != run.elements or math.inf in (before, size):
            self._spill = run, size, self.limits
        elif shed > 0.9 * min(before, load) * is_known:  # enough to judge by
            self._spill = run, size, self.limits
            if before - size < (min(shed, before) if is_known else before) / 4:
                # The smaller plan has not lowered the peak, so it is dropped.
                self.limits, self._unavoidable = limits, _NEAR * max(before, size) / whole
                return True
        was_too_low = shed > 0 and earlier.plan.share > run.plan.share  # the last estimate
        kept = max(1 - size * (2 if was_too_low else 1.1) / load, 0.25) if is_known else 0.5
        self._set(run, run.plan.share * min(kept, _RUNG))
        return True

    def forget(self) -> None:
        """What was in the way has gone."""
        self.limits, self._running, self._spill, self._unavoidable = {}, None, None, 0.0


def _cost(plan: Plan) -> tuple[bool, ...]:
    return plan.exact, plan.overflow, plan.pieces > 1 and (plan.recompute or plan.offload)
