"""The state of the step that a thread is in, and everything that the user is told about it."""

import itertools
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from torch import nn

from .. import _device, _events, _ranks
from .. import _torch_private as private
from .._diagnosis import Facts, diagnose
from .._errors import (
    ApproximateStepWarning,
    Failure,
    OOMGuardError,
    guard_error,
    recognise,
    user_frame,
)
from .._kinds import Kind
from .._ops.evict import Graphs
from .._ops.retry import Retry
from .._options import Options
from .._planner.ladder import WHOLE, Plan
from .._plans.call import Call
from .._sizes import format_size
from .._spill import cap
from .arming import Arming
from .facts import gather
from .records import Record, first_time, remember
from .summary import Summary
from .wording import FORBID, fields_of

_MOST_CALLS = 256
_POLL = 0.25  # seconds
_numbers = itertools.count(1)
_rounds = itertools.count()
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


class Observer(Protocol):
    """Someone who can cut the batch further out than the model call, as `accumulate` can."""

    def wrapper_called(self, wrapper: nn.Module) -> None: ...

    def model_called(self, recovery: Any) -> None: ...

    def about_to_split(self, failure: Failure | None) -> None: ...

    def takes_blame(self) -> bool:
        """Say whether the observer will answer an eviction with smaller pieces."""


class Step:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.observer: Observer | None = None
        self.graphs = Graphs()
        self.phase: str | None = None
        self.extra_state: list[Any] = []  # what a framework changes when a forward calls into it
        self._in_optimizer = self._in_closure = False
        self.attempting = False  # a failure now is answered with another plan
        self.can_start_over = False  # or with a wait, after which the call begins anew
        self._calls: dict[Record, tuple[Plan, int]] = {}
        self.arming = Arming()
        self._begin()

    def _begin(self) -> None:
        self._models: dict[Record, weakref.ref[nn.Module]] = {}
        self._has_graph = False
        self.number = next(_numbers)
        self.summary = Summary(self.number)
        self.round = next(_rounds)  # a round ends with each backward
        self.optimizer_stepped = False
        self._backward_ran = False
        self._waited = 0.0
        self._rescue_reported = self._approximate = False

        self._calls = {r: call for r, call in self._calls.items() if r.round >= self.round - 4}

    def calling(self, call: Call, record: Record) -> None:
        """Note that a model call begins, which may begin a step: a block can hold a whole loop."""
        validating = record in self._models and not self._has_graph
        if self.optimizer_stepped or validating:
            self.summary.write()
            self._begin()
        remember(self._models, record, weakref.ref(call.model), _MOST_CALLS)
        self._has_graph |= call.has_graph
        if warning := cap.measure(call.devices):
            self.report("planned", warning)

    def ran(self, call: Call, plan: Plan, samples: int | None) -> None:
        self.summary.add_call(call, plan, samples, training=self._has_graph)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before, self.phase = self.phase, phase
        if phase == "forward" and self._in_optimizer:  # its closure, which comes before the update
            self._in_optimizer, self._in_closure = False, True
        try:
            yield
        finally:
            self.phase = before
            if phase == "backward":
                self.round, self._backward_ran = next(_rounds), True
                self._in_optimizer |= self._in_closure

    def note_optimizer(self, optimizer: Any, *, running: bool) -> None:
        _optimizers.add(optimizer)
        self._in_optimizer, self._in_closure = running, False
        self.optimizer_stepped |= not running

    def add_call(self, record: Record, plan: Plan, call: Call) -> None:
        """Note a call whose graph now takes up memory."""
        remember(self._calls, record, (plan, call.load), _MOST_CALLS)
        self.arming.add(record, call, plan.pieces)

    def is_armed(self) -> bool:
        """Say whether operations that only a dispatch mode can see are worth its cost."""
        return self.arming.is_armed(list(self._calls))

    @contextmanager
    def backward(self) -> Iterator[None]:
        with self.during("backward"), self.arming.backward(list(self._calls)) as armed:  # noqa: SIM117
            with Retry(self) if armed else nullcontext():
                yield

    def blame_calls(self) -> None:
        """Have the calls whose graphs had to be evicted use a smaller plan next time."""
        if self.observer is not None and self.observer.takes_blame():
            return
        for record, (plan, load) in self._calls.items():
            record.history.failed(plan, load, late=True)

    def _is_trying(self) -> bool:
        return any(record.history.is_trying for record in self._calls)

    def rescued(self, freed: int) -> None:
        provoked = self._is_trying()
        if freed:
            self.blame_calls()
        if self._rescue_reported:
            return
        self._rescue_reported = True
        done = (
            f"moved {format_size(freed)} of saved tensors off the device"
            if freed
            else "freed memory"
        )
        # The plan that follows gets a line of its own, so a model's first rescue is enough.
        log = not self._calls or any("rescued" not in record.announced for record in self._calls)
        log &= not provoked  # and the end of a trial is no news
        for record in self._calls if log else ():
            record.announced.add("rescued")
        message = f"out of memory in {self.where()}; {done} and retried the operation (exact)."
        self.report("recovered", message, log=log, where=self.place, plan="retry")

    def waits(self, failure: Failure | None) -> Iterator[None]:
        """Yield on lifting our own cap, and whenever another process has given memory back."""
        if self.can_start_over:
            return
        self._mention_cap()
        if lifted := cap.lift():
            self.report("planned", lifted, log=cap.lifts == 1)
            yield
        wanted = (failure and failure.reading.requested) or 0
        limit = min(self.options.wait, _ranks.patience())
        for device in _device.in_use():
            holder, before = _device.neighbours(device, wanted), _device.memory(device)
            if holder is None or before is None or self._waited >= limit:
                continue
            held, left = format_size(before.outside), limit - self._waited
            self.report(
                "waiting",
                f"{holder} is on {device}, where others hold {held}; waiting up to {left:.0f} s.",
            )
            while self._waited < limit:
                began = time.monotonic()
                time.sleep(min(_POLL, limit - self._waited))
                self._waited += max(time.monotonic() - began, 1e-3)
                now = _device.memory(device)
                if now is not None and now.room > before.room + before.total // 100:
                    before = now
                    yield

    @property
    def place(self) -> str:
        return self.phase or ("optimizer.step()" if self._in_optimizer else "the step")

    def where(self) -> str:
        line = user_frame()[1].encode("ascii", "backslashreplace").decode()
        return f"{self.place} ({line})" if line else self.place

    @staticmethod
    def unhandled(error: BaseException) -> Failure | None:
        """Describe an error that is leaving the guard, if it is certainly about memory."""
        failure = recognise(error)
        return None if failure is None or failure.kind is Kind.MAYBE_OOM else failure

    def give_up(self, failure: Failure | None, verdict: str, *evidence: str) -> OOMGuardError:
        """Return the final error: the verdict, the evidence, the state of things, and advice."""
        if self.attempting:
            return guard_error(failure, verdict)
        rank = _ranks.rank()
        details = [f"Memory ran out{'' if rank is None else f' on rank {rank}'} in {self.where()}."]
        details, fixes = details + list(evidence), []
        if self.phase == "backward" and self._has_compiled_graph():
            self.blame_calls()
            details.append("A compiled backward keeps its tensors where they cannot be moved.")
            fixes.append("Later steps will use a smaller plan. To begin with one, set micro_batch.")
        elif self._is_trying():
            self.blame_calls()
        if self.graphs.no_room:
            details.append(f"Saved tensors could not be offloaded: {self.graphs.no_room}.")
        if self._waited:
            details.append(f"Not enough came free in a wait of {self._waited:.0f} s.")
        if failure is not None:
            diagnosis = diagnose(failure.reading, self._facts())
            details += [diagnosis.summary, *diagnosis.evidence]
            fixes += diagnosis.fixes
        error = guard_error(
            failure, verdict, *details, self._state(), *(f"Try: {f}" for f in fixes)
        )
        self.report("failed", verdict, log=False, where=self.place)
        self._in_optimizer = False
        return error

    def _has_compiled_graph(self) -> bool:
        whole = (r for r, (plan, _) in self._calls.items() if plan == WHOLE and r in self._models)
        models = (model for record in whole if (model := self._models[record]()) is not None)
        return any(private.is_compiled(each) for model in models for each in model.modules())

    def _facts(self) -> Facts:
        models = [model for ref in self._models.values() if (model := ref()) is not None]
        growth = max((record.growth_per_step for record in self._models), default=0)
        return gather(models, list(_optimizers), has_graph=self._has_graph, growth=growth)

    def _state(self) -> str:
        if self.place == "optimizer.step()":
            return "The weights may be partly updated: do not step again, but load a checkpoint."
        weights = "This step has not reached the optimizer, so the weights are unchanged"
        if self.optimizer_stepped:
            weights = "An optimizer has already stepped"
        if self.phase == "backward":
            return f"{weights}. The gradients are incomplete: zero them before the next step."
        if self._backward_ran:
            return f"{weights}. The gradients hold what backward has added so far."
        return f"{weights}. Earlier gradients are intact."

    def warn_approximate(self, call: Call, running: str, reason: str) -> None:
        _events.totals.approximate_steps += not self._approximate
        self._approximate = True
        if first_time(call.model, reason):
            message = f"oomguard: running {running} is approximate: {call.name} {reason}. {FORBID}"
            warnings.warn(ApproximateStepWarning(message), stacklevel=user_frame()[0])

    def news(self, running: str, failure: Failure | None, approximate: str | None) -> str:
        """Word a change of plan: what failed, what happens now, and whether it is exact."""
        cause = f"out of memory in {self.where()}; " if failure else ""
        verdict = f". APPROXIMATE: {approximate}. {FORBID}" if approximate else " (exact)."
        return f"{cause}running {running}{verdict}"

    def report_plan(
        self, kind: str, message: str, plan: Plan, samples: int | None, **fields: Any
    ) -> None:
        self.report(kind, message, **fields, **fields_of(plan, samples))

    def _mention_cap(self) -> None:
        if news := cap.news():
            self.report("planned", news)

    def report(self, kind: Any, message: str, *, log: bool = True, **fields: Any) -> None:
        if kind == "recovered":
            self._mention_cap()
        event = _events.Event(kind, self.number, message, rank=_ranks.rank(), **fields)
        _events.record(event, log=log)
        if self.options.on_event is not None:
            self.options.on_event(event)
