"""The one loop: try a plan, and if it fails take it back, ask the planner, and try the next."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from .. import _device
from .. import _fallback as fallback
from .._device.accelerator import accelerators_in_use
from .._device.sharing import longest_stall, other_holders
from .._device.spilling import cap
from .._diagnosis.wordings import Kind
from .._errors import Failure, Unfit, recognise
from .._memory.host import allow
from .._memory.residents import residents
from .._plans.planner import Plan
from .._report.pace import Span
from .._report.reporter import describe
from .._report.summary import ledger
from .._sizes import format_size
from .failure import final_error
from .records import Record

if TYPE_CHECKING:
    from .step import Step

_POLL = 0.25  # seconds


class Work(Protocol):
    """Something that can be run under a plan, and taken back."""

    place: str  # as the user is told of it
    record: Record
    elements: int  # in its input

    def choose(self, tried: list[Plan]) -> Plan | None:
        """Return the next plan, or None when all are spent."""

    def attempt(self, plan: Plan) -> Any:
        """Run it, and tell its history. Raises a shortage, or `Unfit` for a plan that is no use."""

    def take_back(self, failure: Failure | None) -> str | None:
        """Undo the last attempt, or else return what forbids going on."""

    def evidence(self) -> list[str]:
        """Say, for the final error, why other plans were not tried."""


def recover(step: "Step", work: Work) -> tuple[Plan, Any, Failure | None]:
    """Return the plan that fitted, the work's result, and the last shortage on the way."""
    record, history = work.record, work.record.history
    tried: list[Plan] = []
    failure, known, is_last, waits, lost = None, history.limits, False, None, Span(record.card)
    plan = work.choose(tried)
    while plan is not None:
        try:
            lost.end()
            result = work.attempt(plan)
            fallback.take_denials()  # they have been made good
            ledger.clock.add_help(lost)
            return plan, result, failure
        except Unfit:
            shortage = None
        except (RuntimeError, MemoryError) as error:
            # An error that only may be about memory is not, if no smaller plan has cured it.
            shortage = recognise(error)
            if shortage is None or (shortage.kind is Kind.MAYBE_OOM and is_last):
                history.limits = known if shortage else history.limits
                raise
        finally:
            allow(fallback.ANY)
        # Out here the exception is gone, and with it the failed attempt's tensors.
        failure = shortage or failure
        if verdict := work.take_back(shortage):
            history.ran(plan, work.elements)
            history.note_spill(None)  # so that the next step does not begin with it
            raise final_error(step, failure, work.place, verdict)
        if shortage is not None:
            residents.note_shortage()
            if hasattr(sys, "last_traceback") and not history.limits:
                _device.free_cache(collect=True)  # a console's errors hold tensors in cycles
            tried.append(plan)
        last, plan = plan, work.choose(tried)
        if plan is None and not is_last:
            _device.free_cache(collect=True)
            plan, is_last, waits = last, True, _waits(step, failure)
        elif plan is None and next(waits or iter(()), False):
            history.forget()
            plan = work.choose(tried := [])
    history.limits = known  # a search that found nothing teaches nothing
    names = (describe(each, record.samples) for each in {p.name: p for p in tried}.values())
    verdict = f"{record.name} does not fit under any plan."
    evidence = f"Tried: {'; '.join(names)}.", *work.evidence()
    raise final_error(step, failure, work.place, verdict, *evidence)


def _waits(step: "Step", failure: Failure | None) -> Iterator[bool]:
    """Yield whenever another process has given memory back."""
    cap.measure(None, overflows=False)  # a wait may bring more than was measured
    wanted = (failure and failure.reading.requested) or 0
    limit = min(step.options.wait, longest_stall())
    for card in accelerators_in_use():
        holder, before = other_holders(card, wanted), card.memory()
        if holder is None or before is None or step.waited >= limit:
            continue
        held = f"{holder} is on {card.device}, where others hold {format_size(before.outside)}"
        step.reporter.event("waiting", f"{held}; waiting up to {limit - step.waited:.0f} s.")
        while step.waited < limit:
            began = time.monotonic()
            time.sleep(min(_POLL, limit - step.waited))
            step.waited += max(time.monotonic() - began, 1e-3)
            now = card.memory()
            if now is not None and now.room > before.room + before.total // 100:
                before = now
                yield True
