"""Run one model call under smaller and smaller plans until it fits."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from .. import _device
from .. import _torch_private as private
from .._errors import Failure, OOMGuardError, failure_of
from .._kinds import Kind
from .._ops.retry import Retry, retrying
from .._ops.watch import Watch
from .._planner import WHOLE, Plan, ladder, piece_counts
from .._plans import whole
from .._plans.call import Call, Irreversible, Start, Unfit
from .._plans.margin import Footprint, claim
from .._plans.probe import Leak, Verdict, doubt, probe
from .._plans.recompute import Redo, can_recompute
from .._plans.split import Split
from .._plans.trial import Strict
from .._tree import flatten
from .records import record_for, settings_of
from .step import Step, describe

_EDITS = "edits its input, a weight or a large buffer in place"


class Recovery:
    def __init__(self, step: Step, call: Call) -> None:
        self._step, self.call, self._options = step, call, step.options
        self._record = record_for(call)
        self._history = self._record.history
        self._tried: list[Plan] = []
        self._failure: Failure | None = None
        self._suspected = False  # an error that may not be about memory has had its one try
        self._verdict: Verdict | None = None
        self._watch: Watch | None = None
        self._plans: list[Plan] = []
        self._count_step()
        self.start: Start = retrying(step, Start, (call,))
        self._obstacle = self._find_obstacle()

    @property
    def runs_once(self) -> str | None:
        """Why the call cannot be made a second time, if it cannot."""
        return self._obstacle or self._record.runs_once

    @cached_property
    def _settings(self) -> Hashable:
        return settings_of(self.call), self._options.batch_dim

    def run(self) -> Any:
        if self._step.observer is not None:
            self._step.observer.model_called(self)
        known = list(self._history.failures)
        try:
            plan, result = self._search()
        except BaseException:
            if self._tried:  # what did not end in a plan that fits says nothing about the next step
                self._history.failures = known
            raise
        call = self.call
        if call.has_graph:
            self._step.add_call(self._record, plan, call.load, call.devices)
            self._step.graphs.note(flatten(result).tensors())
        if plan != WHOLE or self._failure:
            self._announce(plan)
        if self._step.micro_batch is None:
            recipe = self._verdict.recipe if self._verdict else None
            samples = (
                recipe.layout.size(call.tree)
                if recipe
                else call.likely_samples(self._options.batch_dim)
            )
            self._step.micro_batch = samples and -(-samples // plan.pieces)
        return result

    def _search(self) -> tuple[Plan, Any]:
        plan = self._choose()
        last_resorts = None
        while True:
            if plan is None:
                last_resorts = last_resorts or self._last_resorts()
                if next(last_resorts, False) is False:
                    raise self._exhausted()
                plan = self._tried[-1]
            try:
                return plan, self._attempt(plan)
            except Unfit as objection:
                failure, kind, reason = None, type(objection), str(objection)
            except RuntimeError as error:
                failure = failure_of(error)
                if failure is None or (failure.kind is Kind.MAYBE_OOM and self._suspected):
                    raise
                fragmented = _device.is_fragmented()
            # Out here the exception is gone, and with it the failed attempt's tensors.
            self._failure = failure or self._failure
            self._roll_back(plan)
            if failure is not None:
                plan = self._after_failure(plan, failure, fragmented)
            elif kind is not Redo:
                plan = self._after_objection(kind, reason)

    def _attempt(self, plan: Plan) -> Any:
        step, call, record = self._step, self.call, self._record
        run = partial(whole.forward, call.model, plan, step.graphs, record.unsafe_blocks)
        with ExitStack() as stack:
            stack.callback(setattr, step, "attempting", False)
            step.attempting = True
            self._watch = watch = self._cover(plan, stack)
            measured = self._is_untested(plan) or (watch is not None and call.has_graph)
            footprint = stack.enter_context(Footprint()) if measured else None
            if plan.pieces == 1:
                result = run(call.args, call.kwargs)
            else:
                recipe = self.verdict().recipe
                assert recipe is not None
                split = Split(call, self.start.state, recipe, plan.pieces, run, plan.exact)
                split.on_refusal = partial(record.refuse_splitting, self._settings)
                result = split.run(call, step.graphs)
        if watch is not None and not record.leaks:
            record.watched = True
            record.runs_once = watch.objection or (_EDITS if self.start.edits.seen() else None)
        if (plan.pieces > 1 or plan.recompute) and self.start.edits.seen():
            record.runs_once = _EDITS
            raise self._cannot_repeat(_EDITS)
        if call.has_graph and not self.runs_once and plan not in self._plans[-1:]:
            claim(self._shortfall(plan, footprint), call.weights.trainable)
        return result

    def _shortfall(self, plan: Plan, footprint: Footprint | None) -> int:
        """Return the bytes that must be free now for backward to have a chance."""
        call, record = self.call, self._record
        if footprint is None:
            size, load = record.shortfall if plan == WHOLE else (0, 1)
            return size * call.load // load
        if plan == WHOLE:
            record.shortfall = footprint.least_shortfall(), call.load
        finer = any(other.pieces > plan.pieces > 1 and other.exact for other in self._plans)
        if finer or self._history.is_trying:
            return footprint.likely_shortfall(call.weights.trainable)
        return footprint.least_shortfall()

    def _is_untested(self, plan: Plan) -> bool:
        """Say whether backward has yet to be seen to fit, while another plan could take over."""
        if self.runs_once or not self.call.has_graph or plan in self._plans[-1:]:
            return False
        is_new = plan != WHOLE and plan not in self._record.announced
        return (
            self._history.is_trying
            or (bool(self._history.failures) and is_new)
            or bool(self._tried)
        )

    def _cover(self, plan: Plan, stack: ExitStack) -> Any:
        """Enter the modes that this attempt needs. A settled model that runs whole needs none."""
        step, call, record = self._step, self.call, self._record
        restorable = self.start.state.copied_storages
        if self.runs_once:
            if call.has_graph:
                step.add_call(record, plan, call.load, call.devices)
            if not plan.offload and not step.is_armed():
                return None
            stack.enter_context(Retry(step))
            # Watching again lets a model off that only set itself up in its first forward.
            return None if self._obstacle else stack.enter_context(Watch(restorable(), call.inputs))
        if plan.offload:
            stack.enter_context(Retry(step))
        if record.watched or any(map(private.is_compiled, call.modules)):
            return None
        if plan != WHOLE:
            return stack.enter_context(Strict(restorable(), call.inputs))
        # Nothing is known of this forward yet. Once it has done something that cannot be undone,
        # it is carried through operation by operation instead of being given up.
        watch, edits = Watch(restorable(), call.inputs), self.start.edits
        stack.enter_context(Retry(step, when=lambda: bool(watch.objection) or edits.seen()))
        return stack.enter_context(watch)

    def _roll_back(self, plan: Plan) -> None:
        watch, self._watch = self._watch, None
        reason = self.runs_once or (watch and watch.objection)
        reason = reason or (_EDITS if self.start.edits.seen() else None)
        if reason:
            self._record.runs_once = self._record.runs_once or (None if self._obstacle else reason)
            self._history.failed(plan, self.call.load, late=False)
            raise self._cannot_repeat(reason)
        self.start.restore()
        _device.free_cache()
        if watch is not None and watch.leaked():
            raise self._leaked()

    def _after_failure(self, plan: Plan, failure: Failure, fragmented: bool) -> Plan | None:
        self._suspected |= failure.kind is Kind.MAYBE_OOM
        if self._step.graphs.evict():  # the graphs of earlier calls were in the way
            self._step.blame_calls()
            if self.call.has_graph:
                self._history.failed(plan, self.call.load, late=True)
            _device.free_cache()
            return plan
        if fragmented and not self._suspected and not self._record.tried_freeing:
            self._record.tried_freeing = True
            return plan
        self._history.failed(plan, self.call.load, late=False)
        self._tried.append(plan)
        return self._choose()

    def _after_objection(self, kind: type[Unfit], reason: str) -> Plan | None:
        if kind is Irreversible:
            self._record.runs_once = reason
        else:
            self._verdict = doubt(reason)
            self._record.keep_verdict(self.call, self._settings, self._verdict)
        return self._choose()

    def _choose(self) -> Plan | None:
        options, load = self._options, self.call.load
        if self._history.fits_whole(load) and options.micro_batch is None and not self._tried:
            return WHOLE
        self._plans = self._ladder()
        plan = self._history.choose(self._plans, load, self._tried)
        if plan is not None and plan.pieces > 1 and plan.exact and self._step.observer is not None:
            self._step.observer.about_to_split(self._failure)
        return plan

    def _ladder(self) -> list[Plan]:
        call, options, verdict = self.call, self._options, self.verdict()
        counts, recipe = [1], verdict.recipe
        if recipe is not None and not (verdict.reason and options.exact):
            samples = self._record.samples = recipe.layout.size(call.tree) or 1
            smallest = max(options.min_micro_batch, recipe.smallest)
            counts = piece_counts(samples, smallest, options.micro_batch)
            counts = sorted({min(count, max(samples // recipe.smallest, 1)) for count in counts})
        elif options.micro_batch is not None and verdict.found_batch:
            self._say_once(f"micro_batch is ignored for {call.name}: it {verdict.reason}.")
        hooks = call.has_graph and private.saved_hooks_are_free()
        recompute = hooks and not self.runs_once and can_recompute(call.model)
        return ladder(counts, exact=verdict.reason is None, recompute=recompute, offload=hooks)

    def verdict(self) -> Verdict:
        """Return whether and how this call may be split, from memory or by trial."""
        if self._verdict is None and not self.runs_once:
            self._verdict = self._record.verdict(self.call, self._settings)
            if self._verdict is None:
                self._verdict = self._probe()
                self._record.keep_verdict(self.call, self._settings, self._verdict)
        if self.runs_once or self._verdict is None:
            return Verdict(reason=self.runs_once)
        return self._verdict

    def _probe(self) -> Verdict:
        try:
            verdict = probe(self.call, self.start, self._options.batch_dim)
        except Leak:
            verdict = None
        except Irreversible as objection:
            self._record.runs_once = str(objection)
            verdict = doubt(str(objection))
        if verdict is None:
            raise self._leaked()
        if self.start.edits.seen():
            self._record.runs_once = _EDITS
            raise self._cannot_repeat(_EDITS)
        return verdict

    def _find_obstacle(self) -> str | None:
        call = self.call
        if opaque := call.tree.opaque():
            return f"is given an object that it could change ({opaque})"
        if private.inside_function_forward() or not private.saved_hooks_are_free():
            return "runs under checkpointing or other saved-tensor hooks"
        if any(nn.parameter.is_lazy(tensor) for tensor in call.weights.all):
            return "has yet to create its weights"
        if not self._record.watched and any(map(_sets_scripted_attributes, call.modules)):
            return "changes attributes inside TorchScript"
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(
            "FSDP" in type(m).__name__ or "FullySharded" in type(m).__name__ for m in call.modules
        ):
            return "is sharded"
        return None

    def _last_resorts(self) -> Iterator[None]:
        _device.free_cache(collect=True)
        yield
        yield from self._step.waits()

    def _count_step(self) -> None:
        step, record = self._step, self._record
        if record.round == step.round and self.call.has_graph:
            return
        record.round = step.round
        record.steps += 1
        if plan := self._history.begin_step():
            record.announced = {plan}
            self._report("grew", f"back to {describe(plan, record.samples)}.", plan)

    def _announce(self, plan: Plan) -> None:
        step, record = self._step, self._record
        running = describe(plan, record.samples)
        reason = None if plan.exact else self.verdict().reason
        new = plan not in record.announced and not self._history.is_trying
        if new or self._failure:
            record.announced.add(plan)
            record.room = _device.room(self.call.devices)
            text = step.news(running, self._failure, reason and f"{self.call.name} {reason}")
            self._report("recovered" if self._failure else "planned", text, plan, log=new)
        if reason:
            step.warn_approximate(self.call, running, reason)

    def _say_once(self, message: str) -> None:
        if message not in self._record.announced:
            self._record.announced.add(message)
            self._report("planned", message, WHOLE)

    def _report(self, kind: str, message: str, plan: Plan, log: bool = True) -> None:
        fields = {"log": log, "where": "forward", "model": self.call.name}
        self._step.report_plan(kind, message, plan, self._record.samples, **fields)

    def _exhausted(self) -> OOMGuardError:
        tried = "; ".join(
            describe(plan, self._record.samples) for plan in dict.fromkeys(self._tried)
        )
        evidence, verdict = [f"Tried: {tried}."], self.verdict()
        if verdict.reason and all(plan.pieces == 1 for plan in self._tried):
            allow = (
                " Without exact=True it would have been, approximately." if verdict.recipe else ""
            )
            evidence.append(f"It was not split, because it {verdict.reason}.{allow}")
        return self._step.give_up(
            self._failure, f"{self.call.name} does not fit under any plan.", *evidence
        )

    def _cannot_repeat(self, reason: str) -> OOMGuardError:
        self._history.calm = 0
        return self._step.give_up(
            self._failure,
            f"{self.call.name} {reason}, so its forward cannot be run again.",
            "Tried: only what needs no second run. What the forward has changed stays changed.",
        )

    def _leaked(self) -> OOMGuardError:
        record = self._record
        record.leaks = True
        record.runs_once = "keeps tensors from its forward where oomguard cannot take them back"
        return self._cannot_repeat(record.runs_once)


def _sets_scripted_attributes(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted and "prim::SetAttr" in str(getattr(module, "inlined_graph", ""))
