"""Choose the next plan from what failed and what fitted. Pure logic: no tensor comes here."""

from dataclasses import dataclass, field, replace

_FIRST_PATIENCE = 25  # steps before a roomier plan is tried again; doubles with each failed try
_LAST_PATIENCE = 400
_MOST_FAILURES = 64


@dataclass(frozen=True)
class Plan:
    pieces: int = 1
    recompute: bool = False
    offload: bool = False
    exact: bool = field(default=True, compare=False)

    @property
    def method(self) -> tuple[bool, bool, bool]:
        return self.pieces > 1, self.recompute, self.offload

    @property
    def name(self) -> str:
        used = zip(("split", "recompute", "offload"), self.method, strict=True)
        return "+".join(name for name, on in used if on) or "whole"


WHOLE = Plan()


def piece_counts(samples: int, smallest: int, ceiling: int | None) -> list[int]:
    """Return the numbers of pieces worth trying, by halving. ``ceiling`` outranks ``smallest``."""
    counts = [1 if ceiling is None else -(-samples // ceiling)]
    while counts[-1] < samples // smallest:
        counts.append(min(2 * counts[-1], samples // smallest))
    return counts


def ladder(counts: list[int], *, exact: bool, recompute: bool, offload: bool) -> list[Plan]:
    """Return the plans in order of preference. ``exact`` says whether splitting is."""
    first, last = counts[0], counts[-1]
    if exact:
        plans = [Plan(count) for count in counts] + [Plan(last, recompute)]
        fallback = last
    else:
        plans = [Plan(first)] + [Plan(count, recompute) for count in counts]
        fallback = first
    plans += [Plan(fallback, recompute and offload, offload), Plan(fallback, False, offload)]
    # Offloading the whole batch needs no second copy of the gradients; offloading pieces needs
    # the least room for any one operation.
    plans += [Plan(first, False, offload), Plan(last, False, offload)] if offload else []
    plans = [replace(plan, exact=exact or plan.pieces == 1) for plan in plans]
    return list(dict.fromkeys(plans))


@dataclass(frozen=True)
class Failed:
    plan: Plan
    load: int
    late: bool  # the forward fitted, and memory ran out afterwards

    def rules_out(self, plan: Plan, load: int) -> bool:
        # A far smaller input says little about this one: attention, for one, grows quadratically.
        return (
            plan.method == self.plan.method
            and load * self.plan.pieces >= self.load * plan.pieces
            and 2 * load >= self.load
        )


@dataclass
class History:
    """What is known of one model on one kind of input. ``load`` is the input's element count."""

    failures: list[Failed] = field(default_factory=list)
    calm: int = 0  # steps in a row that ran whole on an input no larger than an earlier one
    _largest: int = 0
    _patience: int = _FIRST_PATIENCE
    _waited: int = 0
    _trying: tuple[Plan, int] | None = None

    @property
    def is_trying(self) -> bool:
        """Whether a roomier plan is on trial in this step."""
        return self._trying is not None

    def begin_step(self) -> Plan | None:
        """Count a step. Return the roomier plan that the last one proved to fit, if any."""
        self.calm += 1
        self._waited += 1
        if self._trying is None:
            return None
        (plan, load), self._trying = self._trying, None
        self.failures = [each for each in self.failures if not each.rules_out(plan, load)]
        if not self.failures:
            self._patience = _FIRST_PATIENCE
        return plan

    def fits_whole(self, load: int) -> bool:
        """Say whether nothing speaks against running ``load`` whole."""
        if load > self._largest:
            self._largest, self.calm = load, 0
        return not self._against(WHOLE, load)

    def choose(self, plans: list[Plan], load: int, tried: list[Plan]) -> Plan | None:
        """Return the most preferred plan that may fit, or None when all are spent.

        Never returns a plan in ``tried``, so recovery always ends.
        """
        self.calm = 0
        index = self._first_open(plans, load)
        if not tried and index > 0 and self._waited >= self._patience:
            # Growing back never trades an exact plan for an approximate one.
            roomier = [plan for plan in plans[:index] if plan.exact or not plans[index].exact]
            if roomier and self._trying in (None, (roomier[-1], load)):
                self._trying = roomier[-1], load
                return roomier[-1]
        return next((plan for plan in plans[index:] if plan not in tried), None)

    def failed(self, plan: Plan, load: int, *, late: bool) -> None:
        if self._trying is not None:
            self._patience = min(2 * self._patience, _LAST_PATIENCE)
        self._trying, self._waited, self.calm = None, 0, 0
        kept = [each for each in self.failures if (each.plan, each.load) != (plan, load)]
        self.failures = [*kept, Failed(plan, load, late)][-_MOST_FAILURES:]

    def _against(self, plan: Plan, load: int) -> list[Failed]:
        return [each for each in self.failures if each.rules_out(plan, load)]

    def _first_open(self, plans: list[Plan], load: int) -> int:
        # Approximation is for forwards that cannot fit. One that did fit can offload instead.
        stay_exact = False
        for index, plan in enumerate(plans):
            against = self._against(plan, load)
            if not against and (plan.exact or not stay_exact):
                return index
            if plan.exact:
                stay_exact = all(each.late for each in against)
        return len(plans) - 1
