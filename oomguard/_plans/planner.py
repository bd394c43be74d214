"""Choose a plan from what has failed and what has fitted. Pure logic: no tensor and no clock.

Every plan has a *share*: the part of what the whole batch saves for backward that it holds on the
card at a time. That times the bytes of the whole batch is its *load*, which carries what was
learned on one size of input over to the others.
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
_GROWTH = 1.2
_TOLERATED = 0.06  # of what is saved: so small a spill costs less than offloading does
_FIRST_PATIENCE, _LAST_PATIENCE = 25, 400  # steps before a roomier plan is tried
_MOST_FAILURES = 64
_NEAR = 1.2  # sizes closer together than this would give a slope that is mostly noise


@dataclass(frozen=True)
class Plan:
    pieces: int = 1
    recompute: bool = False
    offload: bool = False
    keep: float | None = None  # its share. None: equal pieces, and all recomputed or offloaded.
    overflow: bool = False  # the forward may spill too
    exact: bool = True

    @property
    def share(self) -> float:
        return self.keep or (_NOTHING if self.recompute or self.offload else 1) / self.pieces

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
        equal = -(-samples // self.pieces)
        return max(round(samples * self.share), equal) if self.name == "split" else equal

    def windows(self, samples: int) -> list[range]:
        """Return its pieces, of at most three sizes: cuDNN tunes itself again for each."""
        rest = samples - self.largest_piece(samples)
        size, larger = divmod(rest, max(self.pieces - 1, 1))
        edges = [index * size + min(index, larger) for index in range(self.pieces)] + [samples]
        return [range(*edges[index : index + 2]) for index in range(self.pieces)]


WHOLE = Plan()


class Choices(NamedTuple):
    """What suits one call."""

    samples: int = 1
    fewest: int = 1  # pieces, as micro_batch asks
    most: int = 1
    exact: bool = True  # splitting is
    runs_twice: bool = False  # all pieces but the last, so it pays to make that as large as fits
    is_light: bool = False  # a fifth of it would leave the card waiting for Python
    droppable: float = 0.0  # the share that recomputing can spare
    offload: bool = False
    overflow: bool = False

    @classmethod
    def of(cls, samples: int, largest: int | None, wanted: int, needed: int = 1) -> "Choices":
        """``largest`` outranks the smallest piece that is ``wanted``, but not one ``needed``."""
        fewest = min(-(-samples // (largest or samples)), max(samples // needed, 1))
        return cls(samples, fewest, max(samples // max(wanted, needed), fewest))


@lru_cache(maxsize=16)
def ladder(can: Choices) -> Sequence[Plan]:
    """Return the plans in order of preference, which is that of falling shares."""
    last = can.most if can.exact else can.fewest
    plans = [plan for plan in _splits(can) if plan.pieces <= last]
    if can.runs_twice and can.is_light and can.droppable and can.fewest == 1 and last > 4:
        # Both repeat one forward, but recomputing does so in far fewer operations.
        rungs = [e for e in _shedding(can, 1) if 1 / 8 <= e.share < 1 / 4 and not e.offload]
        others = [e for e in plans if not rungs or not rungs[-1].share <= e.share < 1 / 4]
        plans = sorted(others + rungs, key=lambda plan: -plan.share)
    if last == 1 or not can.overflow:  # two more forwards of many pieces cost more than overflow
        plans += _shedding(can, last)
    if can.overflow:  # the batch is cut only if most of its results would spill
        for pieces in _doubling(can.fewest, last):
            plans.append(Plan(pieces, False, can.offload, _below(plans), overflow=True))
    for pieces in _doubling(last, can.most)[1:]:
        plans.append(Plan(pieces, can.droppable > 0, False, _below(plans)))
    if last < can.most and (can.offload or can.overflow):
        plans.append(Plan(can.most, False, can.offload, _below(plans), can.overflow))
    return [replace(plan, exact=can.exact or plan.pieces == 1) for plan in plans]


def _splits(can: Choices) -> list[Plan]:
    first, found = -(-can.samples // can.fewest), {Plan(can.fewest)}
    for size in {math.ceil(first * _RUNG**rung - 1e-6) for rung in range(8 * first.bit_length())}:
        pieces = min(max(-(-can.samples // size), can.fewest), can.most)
        uneven = Plan(pieces, keep=size / can.samples)
        found.add(Plan(pieces))
        if can.runs_twice and can.fewest < pieces <= 4 and size > -(-can.samples // pieces):
            found |= (
                {uneven}
                if len(uneven.windows(can.samples)[-2]) >= can.samples // can.most
                else set()
            )
    return sorted(found | {Plan(can.most)}, key=lambda plan: -plan.share)


def _shedding(can: Choices, pieces: int) -> list[Plan]:
    """Recompute first, and offload only what that leaves: a bus may be slow."""
    found: list[Plan] = []
    for rung in range(1, 41) if pieces == 1 else (8, 16, 40):
        keep = round(_RUNG**rung, 5)
        needs_more = keep < 1 - can.droppable
        if can.droppable and needs_more and all(each.kept > 1 - can.droppable for each in found):
            found.append(Plan(pieces, True, False, max(1 - can.droppable, _NOTHING) / pieces))
        if needs_more and not can.offload:
            break
        found.append(Plan(pieces, can.droppable > 0, needs_more, keep / pieces))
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
        if size > 0 and not self.knows(elements):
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
    late: bool = False  # it failed after the forward; or, of a fit, it is a guess from a spill
    least: int = 0  # of a failure: the smallest input that it says anything about


class History:
    """What is known of one model on one kind of input."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.failures: list[Run] = []
        self.fits: list[Run] = []  # each has a larger input or a larger load than any other
        self._running: Run | None = None  # in this step
        self._trial: Run | None = None  # the plan that a roomier one is being tried in place of
        self._spill: tuple[Run, float, list[Run]] | None = None  # with the failures before it
        self.least_kept = 0.0  # the share that recomputing leaves, whatever the plan says
        self._spilled = 0.0  # bytes, in this step
        self._unavoidable = 0.0  # bytes that spill under any plan, for each byte saved
        self._patience, self._waited = _FIRST_PATIENCE, 0

    @property
    def is_trying(self) -> bool:
        return self._trial is not None

    @property
    def has_just_failed(self) -> bool:
        return self._waited <= 1 and bool(self.failures)

    def _load(self, run: Run) -> float:
        return run.plan.share * self.sizes.estimate(run.elements)

    def _has_dropped_all(self, run: Run) -> bool:
        return run.plan.name == "recompute" and run.plan.share <= self.least_kept

    def _bounds(self, elements: int) -> tuple[float, float]:
        """Return the share up to which this input should fit, and that from which it will not."""
        size = self.sizes.estimate(elements) * (1 + 1e-9)
        failed = (self._load(each) for each in self.failures if elements >= each.least)
        fitted = (self._load(each) for each in self.fits)
        high = min(failed, default=math.inf)
        return max((each for each in fitted if each < high), default=0) / size * 1.001, high / size

    def expects_whole(self, elements: int) -> bool:
        """Say whether the whole batch has fitted at about this size, and nothing has come since."""
        low, high = self._bounds(elements)
        return low * (1 if self.failures else _NEAR) >= 1 and high > 1

    def has_fitted(self, plan: Plan, elements: int) -> bool:
        return plan.share <= self._bounds(elements)[0]

    def may_fit_whole(self, elements: int) -> bool:
        low, high = self._bounds(elements)
        return low >= 1 or high > _NEAR

    def begin_step(self) -> tuple[Plan | None, int]:
        """Count a step, and learn from the last.

        Return the plan that it grew back to, if that is news, and what no plan could have spared.
        """
        ran, trial, spilled = self._running, self._trial, self._spilled
        self._waited, self._spilled = self._waited + 1, 0
        if ran is None or (spilled and self._shrink(ran, spilled)):
            self._running = self._trial = None
            return None, 0
        self._running = self._trial = None
        load = self._load(ran)
        if trial is not None:  # so the failures below it were those of a fuller card
            kept = (f for f in self.failures if self._load(f) > load or f.elements > ran.elements)
            self.failures = [
                f if self._load(f) > load else f._replace(least=max(f.least, ran.elements + 1))
                for f in kept
            ]
            self._patience = self._patience if self.failures else _FIRST_PATIENCE
        if not any(f.elements >= ran.elements and self._load(f) >= load for f in self.fits):
            others = [f for f in self.fits if f.elements > ran.elements or self._load(f) > load]
            self.fits = [*others, ran][-_MOST_FAILURES:]
        is_news = trial and trial.plan.outline != ran.plan.outline
        return ran.plan if is_news else None, int(spilled) if spilled < math.inf else 0

    def choose(self, plans: Sequence[Plan], elements: int, tried: Sequence[Plan]) -> Plan | None:
        """Return the plan to run, or None when all are spent.

        Never returns one at or above a plan in ``tried``, so recovery always ends.
        """
        low, high = self._bounds(elements)
        if low and any(map(self._has_dropped_all, self.fits)):
            low = max(low, min(self.least_kept * 1.001, high))
        least_tried = min((plan.share for plan in tried), default=math.inf)
        plans = [plan for plan in plans if plan.share < least_tried]
        if not tried and all(each.plan.exact for each in (*self.fits, *self.failures)):
            plans = [plan for plan in plans if plan.exact] or plans  # a spill is no reason for that
        left = [plan for plan in plans if plan.share < high] or plans[-1:]
        if not left:
            return None
        # Halve until something fits. Then bisect, where a roomier plan would repeat less.
        cheap = [plan for plan in left if plan.exact and not plan.overflow] or left[:1]
        low *= high < math.inf
        cheap = [*takewhile(lambda plan: plan.name == "split" and not low, cheap)] or cheap
        plan = next((each for each in cheap if each.share <= (low or 0.5005 * high)), cheap[-1])
        if between := [e for e in cheap if e.keep and e.share > plan.share and low and not tried]:
            return between[len(between) // 2]
        if self.failures and not tried and (self._trial or self._waited >= self._patience):
            roomier = [
                each for each in plans if each.share > plan.share and each.exact >= plan.exact
            ]
            if roomier:
                self._trial = Run(plan, elements)
                far = (each for each in reversed(roomier) if each.share >= _GROWTH * plan.share)
                return next(far, roomier[0])
        return plan

    def ran(self, plan: Plan, elements: int) -> None:
        """Note that a forward fitted. So does its step, unless it fails or spills."""
        self._running = Run(plan, elements)

    def failed(self, plan: Plan, elements: int, *, late: bool = False) -> None:
        failure = Run(plan, elements, late, least=-(-elements // 2))
        if self._trial is not None:
            self._patience = min(2 * self._patience, _LAST_PATIENCE)
        self._trial, self._running, self._waited = None, None, 0
        self.fits = [fit for fit in self.fits if self._load(fit) < self._load(failure)]
        self.failures = [*(each for each in self.failures if each != failure), failure]
        del self.failures[:-_MOST_FAILURES]

    def note_spill(self, size: int | None) -> None:
        """Take the bytes that this step has spilled. None: it was in the way, by who knows what."""
        self._spilled += math.inf if size is None else size

    def _shrink(self, run: Run, size: float) -> bool:
        """Say whether a smaller plan may spare a spill of ``size``, and if so see to it."""
        whole, load = self.sizes.estimate(run.elements), self._load(run)
        tolerated = max(self._unavoidable, _TOLERATED * self._has_dropped_all(run))
        if run.plan.overflow or size <= tolerated * whole:
            return False
        if not self._spill or self._spill[0].elements != run.elements or size == math.inf:
            self._spill = run, size, self.failures
        earlier, before, failures = self._spill
        shed = self._load(earlier) - load if before < math.inf else -1
        if shed > 0.9 * min(before, load) * bool(self.sizes.points):  # enough to judge by
            if before - size < (min(shed, before) if self.sizes.points else before) / 4:
                # The smaller plan has not lowered the peak, so it is dropped.
                self.failures, self._unavoidable = failures, _GROWTH * max(before, size) / whole
                above = replace(run.plan, keep=earlier.plan.share / _RUNG)
                self.failed(above, run.elements, late=True)
                self.fits, self._spill = [*self.fits, earlier], None
                return False
            self._spill = run, size, self.failures
        elif shed < 0:
            self._spill = run, size, self.failures
        wanted = size * (2 if shed > 0 else 1)  # the last estimate was too low
        keep = run.plan.share * (max(1 - wanted / load, 0.5) if self.sizes.points else 0.5)
        if any(keep * whole <= self._load(each) < load and not each.late for each in self.fits):
            self.failed(run.plan, run.elements, late=True)  # it has only grown too far
        else:
            self.failed(replace(run.plan, keep=keep), run.elements, late=True)
            self.fits.append(Run(replace(run.plan, keep=keep * _RUNG**0.5), run.elements, True))
        return True

    def forget(self) -> None:
        """What was in the way has gone."""
        self.failures, self.fits, self._spill, self._unavoidable = [], [], None, 0.0
