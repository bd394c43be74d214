"""Tell the user about one thread's steps: by events, log lines, warnings and the event log."""

import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

from .. import _device
from .._device.sharing import rank
from .._device.spilling import cap
from .._errors import ApproximateStepWarning, user_frame
from .._sizes import format_size
from .._weak import WeakSet
from . import event_log
from .events import Event, record_event, totals
from .pace import Pace
from .summary import ledger

_FORBID = "exact=True forbids this."
_step_numbers = itertools.count(1)
_warned: WeakSet[object] = WeakSet()  # the models whose steps have been approximate


def describe(plan: Any, samples: int | None) -> str:
    """Say what a plan does, in words that can follow "running"."""
    text = "the whole batch"
    if plan.pieces > 1 and samples:
        size = plan.largest_piece(samples)
        uneven = size * plan.pieces > samples
        text = f"{samples} samples as {plan.pieces} x {'up to ' * uneven}{size}"
    extras = " and ".join(["recomputing"] * plan.recompute + ["offloading"] * plan.offload)
    text += f", {extras} activations" if extras else ""
    return f"{text}, with overflow into host memory" if plan.overflow else text


def fields_of(plan: Any, samples: int | None) -> dict[str, Any]:
    size = samples and plan.largest_piece(samples)
    return {"plan": plan.name, "exact": plan.exact, "batch": samples, "micro_batch": size}


def listed(sizes: dict[str, int]) -> str:
    """Word bytes by their kind, as in "1.00 GiB of weights and 2.00 MiB of gradients"."""
    *others, last = [f"{format_size(n)} of {kind}" for kind, n in sizes.items() if n] or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last


def with_line(place: str) -> str:
    """Add the user's file and line to a place such as "forward"."""
    return f"{place} ({line})" if (line := user_frame()[1]) else place


class Reporter:
    def __init__(self) -> None:
        self.on_event: Callable[[Event], object] | None = None
        self.summary: dict[str, Any] = {}  # this step's line in the event log

    def begin_step(self) -> None:
        self.end_step()
        self._number, self._began = next(_step_numbers), time.perf_counter()
        self._said: set[str] = set()
        self._has_overflowed = False  # whatever the plans were
        self._pace: Pace | None = None  # of the work that sums this step up

    def repeat_step(self) -> None:
        self._number, ledger.steps = next(_step_numbers), ledger.steps + 1

    def end_step(self) -> None:
        summary, self.summary, self._need = self.summary, {}, (-1, 0)
        if "memory" in summary:
            stamp = {"kind": "step", "step": self._number, "rank": rank()}
            seconds = round(time.perf_counter() - self._began, 6)
            event_log.write(stamp | {"seconds": seconds} | summary)
            if "help" in self._said and ledger.affected_steps.bit_count() == 1:
                ledger.write_to_log(wait=False)  # now and then, in case the run is killed

    def is_new(self, topic: str) -> bool:
        """Say whether ``topic`` comes up for the first time in this step."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def ran(self, plan: Any, record: Any, *, training: bool) -> None:
        """Sum up the step by its first plan, unless a later one needed more, or had more to do."""
        devices, is_helped = record.devices, plan.name != "whole"
        need = is_helped + (not plan.exact), (record.samples or 0) * is_helped
        if need > self._need or (need == self._need and self._pace is record.pace):
            self._need, self._pace = need, record.pace
            self.summary |= {"training": training, **fields_of(plan, record.samples)}
        self._tell_ledger()
        if event_log.is_on():
            held = max(_device.allocated(devices) or 0, self.summary.get("memory") or 0)
            self.summary |= {"memory": held or None, "room": _device.room(devices)}

    def overflowed(self) -> None:
        """Note that the host has held some of this step's tensors."""
        self._has_overflowed = True
        self._tell_ledger()

    def _tell_ledger(self) -> None:
        ledger.steps += self.is_new("step")
        ledger.last_step = max(ledger.last_step, self._number)
        plan = self.summary.get("plan", "whole")
        if self._has_overflowed and "overflow" not in plan:
            plan = "overflow" if plan == "whole" else f"{plan}+overflow"
        if plan != "whole" or "recovered" in self._said:
            ledger.affected_steps += self.is_new("help")
            ledger.process_rank = rank()
        if self._pace is not None:
            sizes = {name: self.summary[name] for name in ("batch", "micro_batch")}
            ledger.ran(sizes | {"plan": plan}, self._pace, training=self.summary["training"])
            if "help" in self._said or ledger.steps > 1:  # the first warms up
                ledger.clock.laps = self._pace.laps["help" in self._said]

    def event(self, kind: Any, message: str, *, log: bool = True, **fields: Any) -> None:
        if kind == "recovered":
            if news := cap.news():
                self.event("planned", news)
            self._said.add("recovered")
            self._has_overflowed |= fields["plan"] == "overflow"
            self._tell_ledger()
        event = Event(kind, self._number, message, rank=rank(), **fields)
        record_event(event, log=log and self.is_new(message))  # several models may say the same
        if self.on_event is not None:
            self.on_event(event)

    def announce(self, record: Any, plan: Any, place: str, failure: Any, more: str = "") -> None:
        """Tell of a plan that is new, or that follows a failure: what failed, and what now."""
        running, reason = describe(plan, record.samples), f"{record.name} {record.recipe.reason}"
        is_new = plan.outline not in record.announced and not record.history.is_trying
        if is_new or failure:
            record.announced.add(plan.outline)
            record.room = _device.room(record.devices)
            cause = f"out of memory in {with_line(place)}; " if failure else ""
            verdict = " (exact)." if plan.exact else f". APPROXIMATE: {reason}. {_FORBID}"
            message = f"{cause}running {running}{verdict}{more}"
            self.tell(record, "recovered" if failure else "planned", message, plan, place, is_new)
        if not plan.exact:
            totals.approximate_steps += self.is_new("approximate")
            if (model := record.owner()) not in _warned:
                _warned.add(model)
                message = f"oomguard: running {running} is approximate: {reason}. {_FORBID}"
                warnings.warn(ApproximateStepWarning(message), stacklevel=user_frame()[0])

    def tell_once(self, record: Any, message: str) -> None:
        if message not in record.announced:
            record.announced.add(message)
            self.event("planned", message, where="forward", model=record.name, plan="whole")

    def tell(
        self, record: Any, kind: str, text: str, plan: Any, place: str = "forward", log: bool = True
    ) -> None:
        fields = fields_of(plan, record.samples)
        self.event(kind, text, log=log, where=place, model=record.name, **fields)
