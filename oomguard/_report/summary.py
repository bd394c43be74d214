"""What the guard's help has cost this process, and what card would need none."""

import atexit
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from .._sizes import format_size
from . import event_log
from .events import Totals, log_line, totals
from .pace import Clock, Pace

_SLACK = 1.12  # for the allocator's rounding and fragments
_PARTS = ("weights", "gradients", "optimizer_state", "activations", "other")


@dataclass(frozen=True)
class Summary:
    """A run so far. The sizes are those of its largest step, had that been run with no help."""

    steps: int = 0
    affected_steps: int = 0
    recoveries: int = 0
    approximate_steps: int = 0
    failures: int = 0
    exact: bool = True
    plan: str = "whole"
    batch: int | None = None
    micro_batch: int | None = None
    seconds: float | None = None
    slowdown: float | None = None
    weights_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_state_bytes: int = 0
    activations_bytes: int = 0
    other_bytes: int = 0
    peak_bytes: int = 0
    needed_bytes: int | None = None
    room_bytes: int | None = None
    help_share: float | None = None

    def __str__(self) -> str:
        takes = takes_so_long(self.seconds, self.slowdown, is_helped=self.plan != "whole")
        lines = f"oomguard: {self._steps()}", self._plan(), takes, self._help(), *self._memory()
        recoveries = _count(self.recoveries, "recovery", "recoveries")
        approximate = _count(self.approximate_steps, "approximate step", "approximate steps")
        return "\n  ".join(filter(None, lines)) + f"\noomguard: {recoveries}, {approximate}."

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _steps(self) -> str:
        steps = _count(self.steps, "step", "steps")
        if self.failures:
            return f"memory ran out for good {_count(self.failures, 'time', 'times')} in {steps}."
        if not self.affected_steps:
            return f"no help was needed in {steps}."
        return f"{self.affected_steps} of {steps} needed help."

    def _plan(self) -> str | None:
        plan = "back to the whole batch" if self.plan == "whole" else self.plan
        if "split" in plan and self.batch and self.micro_batch:
            plan += f", {self.batch} samples in pieces of up to {self.micro_batch}"
        result = "Every step was exact." if self.exact else "The result is APPROXIMATE."
        return f"The plan in use: {plan}. {result}" if self.affected_steps else None

    def _help(self) -> str | None:
        if self.help_share is None:
            return None
        more = ", beside the slower use of host memory" * ("overflow" in self.plan)
        return f"Finding plans, second runs and moves took {self.help_share:.0%} of the time{more}."

    def _memory(self) -> Iterator[str]:
        sizes = ((name.replace("_", " "), getattr(self, f"{name}_bytes")) for name in _PARTS)
        shown = ((name, n) for name, n in sizes if n > (name == "other") * self.peak_bytes / 100)
        if parts := ", ".join(f"{name} {format_size(size)}" for name, size in shown):
            yield f"With no help the peak is about {format_size(self.peak_bytes)}: {parts}."
        had = f" This run had {format_size(self.room_bytes)}." if self.room_bytes else ""
        if self.needed_bytes:
            yield f"A card of about {format_size(self.needed_bytes)} would need no help.{had}"


def takes_so_long(seconds: float | None, slowdown: float | None, *, is_helped: bool) -> str | None:
    if seconds is None:
        return None
    takes = f"A step takes {seconds:.3g} s"
    if slowdown is not None:
        return f"{takes}, {slowdown:.1f} times as long as with room."
    return f"{takes}{'; none has run with room to compare it with' * is_helped}."


def _count(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def from_log(run: list[dict[str, Any]]) -> Summary:
    """Take a run's last summary, and catch up with any steps that came before a kill."""
    last: dict[str, Any] = next((each for each in reversed(run) if each["kind"] == "summary"), {})
    kinds = {each.name: each.type for each in fields(Summary)}
    found = Summary(**{k: v for k, v in last.items() if k in kinds and isinstance(v, kinds[k])})  # type: ignore[arg-type]
    later = [each for each in run if each["step"] > last.get("step", 0)]
    steps, recoveries, failures = (
        [each for each in later if each["kind"] == kind] for kind in ("step", "recovered", "failed")
    )
    helped = [each for each in steps if each["plan"] != "whole"]
    approximate = found.approximate_steps + sum(not each["exact"] for each in steps)
    in_use = [
        each for each in steps if helped and each.get("training") == helped[0].get("training")
    ]
    return replace(
        found,
        steps=found.steps + len(steps),
        affected_steps=found.affected_steps + len({e["step"] for e in (*helped, *recoveries)}),
        recoveries=found.recoveries + len(recoveries),
        approximate_steps=approximate,
        failures=found.failures + len(failures),
        exact=not approximate,
        **{name: each[name] for each in in_use[-1:] for name in ("plan", "batch", "micro_batch")},
    )


class Ledger:
    """Collects the summary of the whole process, as plain numbers."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        vars(totals).update(vars(Totals()))
        self.steps = self.affected_steps = 0
        self.last_step = 0  # its number in events
        self.sizes = dict.fromkeys(_PARTS, 0)  # the most that each has held
        self.peak = 0  # that the steps would have had with no help
        self.peak_before: int | None = None  # the allocator's, when the first guard began
        self.room: int | None = None  # the least that the process had
        self.overhead = 0  # of the CUDA context and its libraries
        self.is_told = False  # to the user, so that the end of the process need not
        self.process_rank: int | None = None
        self.clock, self._pace, self._plan = Clock(), Pace(), dict[str, Any]()
        self._priority, self._pid = (False, False), os.getpid()

    def ran(self, plan: dict[str, Any], pace: Pace, *, training: bool) -> None:
        """Follow the work that matters most: that which needs help, and training before others."""
        priority = plan["plan"] != "whole", training
        if priority >= self._priority or pace is self._pace:
            self._plan, self._pace, self._priority = plan, pace, max(priority, self._priority)

    def summary(self, *, wait: bool = True) -> Summary:
        seconds, slowdown = self._pace.times(wait)
        parts = self.sizes | {"activations": max(self.peak - sum(self.sizes.values()), 0)}
        peak = sum(parts.values())
        # What the run had was too little, unless it is so much that it must have shrunk meanwhile.
        was_short = self.room if totals.recoveries and self.room and self.room < 2 * peak else 0
        needed = peak and int(_SLACK * max(peak, was_short)) + self.overhead
        sizes: dict[str, Any] = {f"{name}_bytes": size for name, size in parts.items()}
        return Summary(
            steps=self.steps,
            affected_steps=self.affected_steps,
            **asdict(totals),
            exact=not totals.approximate_steps,
            **self._plan,
            seconds=seconds,
            slowdown=slowdown,
            **sizes,
            peak_bytes=peak,
            # After a failure the sizes are only those of the steps that came through.
            needed_bytes=None if totals.failures else needed or None,
            room_bytes=self.room and self.room + self.overhead,
            help_share=self.clock.help_share(wait) if self.affected_steps else None,
        )

    def write_to_log(self, *, wait: bool) -> None:
        if event_log.is_on():
            found = self.summary(wait=wait)
            stamp = {"kind": "summary", "step": self.last_step, "rank": self.process_rank}
            event_log.write(stamp | {"message": str(found)} | asdict(found))

    def close(self, tell: Callable[[str], None] = log_line, *, is_asked_for: bool = False) -> None:
        """Say once what the help has cost. Exact pieces that the user has asked for are no news."""
        if os.getpid() != self._pid or self.is_told:  # a forked child leaves it to its parent
            return
        if self.affected_steps:
            self.write_to_log(wait=True)
        self.is_told = True
        if is_asked_for or totals.recoveries or totals.approximate_steps:
            rank = "" if self.process_rank is None else f"rank {self.process_rank}: "
            tell(str(self.summary()).replace("oomguard: ", f"oomguard: {rank}", 1))


ledger = Ledger()
atexit.register(ledger.close)


def summary() -> Summary:
    """Return what the guard has done in this process so far, and what that has cost."""
    return ledger.summary()
