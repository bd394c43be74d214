"""Run one model call under smaller and smaller plans until it fits."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from .. import _device
from .. import _torch_private as private
from .._diagnosis import STORED_TENSORS
from .._errors import Failure, OOMGuardError, failure_of
from .._kinds import Kind
from .._planner.ladder import WHOLE, Plan, ladder, piece_counts, uneven_splits
from .._plans import selective, whole
from .._plans.call import Call, Irreversible, Unfit
from .._plans.margin import Footprint, claim
from .._plans.probe import Verdict, doubt, probe
from .._plans.recompute import Redo, can_recompute
from .._plans.split import Forward, Split
from .._sizes import format_size
from .._spill import cap
from .._tree import flatten
from .records import Record, settings_of
from .rerun import Rerun, Spoiled
from .step import Step
from .wording import describe


class Recovery:
    def __init__(self, step: Step, call: Call, record: Record) -> None:
        self._step, self.call, self._options = step, call, step.options
        self._record = record
        self._history = self._record.history
        self._plans: Sequence[Plan] = ()
        self._tried: list[Plan] = []
        self._failure: Failure | None = None
        self._suspected = False  # an error that may not be about memory has had its one try
        self._evicted = False
        self._verdict: Verdict | None = None
        self._footprint: Footprint | None = None  # of the latest attempt
        self._count_step()
        self.rerun = Rerun(step, call, self._record)

    @cached_property
    def _settings(self) -> Hashable:
        return settings_of(self.call), self._options.batch_dim

    def run(self, likely_samples: int | None) -> Any:
        step, call, known = self._step, self.call, list(self._history.learned.failures)
        try:
            if step.observer is not None:
                step.observer.model_called(self)
            with cap.holding(not self.rerun.refusal):
                plan, result = self._search()
        except Spoiled as reason:
            self._history.failed(WHOLE, call.load, late=False)
            verdict = f"{call.name} {reason}, so its forward cannot be run again."
            note = "Tried: only what needs no second run. What it has changed stays changed."
            raise step.give_up(self._failure, verdict, note) from None
        except BaseException:
            if self._tried:  # what did not end in a plan that fits says nothing about the next step
                self._history.learned.failures = known
            raise
        self._history.ran(plan, call.load)
        if call.has_graph:
            step.add_call(self._record, plan, call)
            step.graphs.note(flatten(result).tensors())
        if plan != WHOLE or self._failure:
            self._announce(plan)
        step.ran(call, plan, self._record.samples if plan.pieces > 1 else likely_samples)
        return result

    def _search(self) -> tuple[Plan, Any]:
        plan, last_resorts = self._choose(), self._last_resorts()
        while True:
            try:
                plan = plan or next(last_resorts)
            except StopIteration:
                raise self._exhausted() from None
            last, plan = plan is None, plan or self._plans[-1]
            failure = objection = None
            try:
                return plan, self._attempt(plan, last)
            except Unfit as error:
                objection = type(error)(*error.args)  # without the traceback
            except RuntimeError as error:
                failure = failure_of(error)
                uses_hooks = plan.recompute or plan.offload
                if failure is None and uses_hooks and "saved tensor hooks" in str(error):
                    self._record.takes_hooks = False  # it calls torch.func inside
                elif failure is None or (failure.kind is Kind.MAYBE_OOM and self._suspected):
                    raise
                fragmented = _device.is_fragmented()
                held = self._footprint.held() if self._footprint else None
            # Out here the exception is gone, and with it the failed attempt's tensors.
            self._failure = failure or self._failure
            self.rerun.take_back()
            if failure is not None:
                self._note_reach(failure, held)
                plan = self._after_failure(plan, failure, fragmented)
            elif not isinstance(objection, Redo):
                plan = self._after_objection(objection)

    def _attempt(self, plan: Plan, last: bool) -> Any:
        step, call, record = self._step, self.call, self._record
        run: Forward = partial(whole.forward, call.model, plan, step.graphs, record.unsafe_blocks)
        if plan.recompute and not plan.by_blocks:
            run = partial(self._run_selectively, plan)
        if self.rerun.refusal and call.has_graph:  # an eviction on the way is its own fault
            step.add_call(record, plan, call)
        with ExitStack() as stack:
            stack.callback(setattr, step, "attempting", False)
            stack.callback(setattr, step, "can_start_over", False)
            step.attempting = True
            step.can_start_over = (plan.offload or last) and not self.rerun.refusal
            measured = self.rerun.cover(plan, stack, last=last) or self._is_untested(plan)
            footprint = self._footprint = stack.enter_context(Footprint()) if measured else None
            if plan.pieces == 1:
                result = run(call.args, call.kwargs)
            else:
                recipe = self.verdict().recipe
                assert recipe is not None
                split = Split(call, self.rerun.start.state, recipe, plan, run)
                split.on_refusal = partial(record.refuse_splitting, self._settings)
                result = split.run(call, step.graphs)
        self.rerun.finish(plan)
        if footprint is not None and not plan.recompute and not plan.offload:
            samples = record.samples or 1
            share = plan.largest_piece(samples) / samples
            self._history.learned.sizes.add(call.load, int(footprint.held() / share))
        if self._can_give_way(plan):
            claim(self._shortfall(plan, footprint), call.weights.trainable)
        return result

    def _run_selectively(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, sizes = self.call, self._history.learned.sizes
        expected = sizes.estimate(call.load) if sizes.points else 0
        graphs, on_refusal = self._step.graphs, self._record.refuse_replaying
        result, total = selective.forward(call, graphs, plan.share, expected, on_refusal)
        sizes.add(call.load, total)
        return result

    def _can_give_way(self, plan: Plan) -> bool:
        return self.call.has_graph and not self.rerun.refusal and plan not in self._plans[-1:]

    def _shortfall(self, plan: Plan, footprint: Footprint | None) -> int:
        """Return the bytes that must be free now for backward to have a chance."""
        call, record = self.call, self._record
        if footprint is None:
            size, load = record.shortfall if plan == WHOLE else (0, 1)
            return size * call.load // load
        if plan == WHOLE:
            record.shortfall = footprint.least_shortfall(), call.load
        # Only smaller pieces shrink a single operation. The whole batch is judged leniently.
        finer = [other for other in self._plans if other.pieces > plan.pieces and plan != WHOLE]
        if finer or self._history.is_trying:
            generous = self._history.is_trying or finer[0].exact
            return footprint.likely_shortfall(call.weights.trainable, generous=generous)
        return footprint.least_shortfall()

    def _is_untested(self, plan: Plan) -> bool:
        """Say whether backward has yet to be seen to fit, while another plan could take over."""
        learned = self._history.learned
        is_known = plan.outline in self._record.announced and learned.sizes.knows(self.call.load)
        is_new = bool(learned.failures) and plan != WHOLE and not is_known
        return self._can_give_way(plan) and (self._history.is_trying or is_new or bool(self._tried))

    def _note_reach(self, failure: Failure, held: int | None) -> None:
        """Bound what a forward can have: by the device's headroom, or by how far this one got."""
        room, used = _device.room(self.call.devices), _device.allocated(self.call.devices)
        if room is not None and used is not None:
            self._history.learned.reach = room - used
        elif held is not None and failure.reading.requested is not None:
            self._history.learned.reach = held + failure.reading.requested

    def _after_failure(self, plan: Plan, failure: Failure, fragmented: bool) -> Plan | None:
        self._suspected |= failure.kind is Kind.MAYBE_OOM
        self._step.graphs.host_is_short |= failure.cause == "host_memory"
        fragmented |= failure.cause == "fragmentation"
        if not self._evicted and self._step.graphs.evict():  # earlier calls were in the way
            self._evicted = True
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

    def _after_objection(self, objection: Unfit | None) -> Plan | None:
        if isinstance(objection, Irreversible):
            self.rerun.stopped_before(objection)
        elif objection is not None:
            self._verdict = doubt(str(objection))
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

    def _ladder(self) -> Sequence[Plan]:
        call, options, verdict = self.call, self._options, self.verdict()
        recipe = verdict.recipe
        counts: tuple[int, ...] = (1,)
        uneven: tuple[Plan, ...] = ()
        if recipe is not None and not (verdict.reason and options.exact):
            samples = self._record.samples = recipe.layout.size(call.tree) or 1
            smallest = max(options.min_micro_batch, recipe.smallest)
            counts = piece_counts(samples, smallest, options.micro_batch)
            most = max(samples // recipe.smallest, 1)
            counts = tuple(sorted({min(count, most) for count in counts}))
            uneven = uneven_splits(samples, smallest) if call.has_graph else ()
        elif options.micro_batch is not None and verdict.found_batch:
            self._say_once(f"micro_batch is ignored for {call.name}: it {verdict.reason}.")
        hooks = call.has_graph and self._record.takes_hooks and private.saved_hooks_are_free()
        recompute = hooks and not self.rerun.refusal and can_recompute(call.model)
        can = {"recompute": recompute, "offload": hooks, "selective": self._record.replays}
        return ladder(counts, uneven, exact=verdict.reason is None, **can)

    def verdict(self) -> Verdict:
        """Return whether and how this call may be split, from memory or by trial."""
        if self._verdict is None and not self.rerun.refusal:
            self._verdict = self._record.verdict(self.call, self._settings)
            if self._verdict is None:
                self._verdict = self._probe()
                self._record.keep_verdict(self.call, self._settings, self._verdict)
        if self.rerun.refusal or self._verdict is None:
            return Verdict(reason=self.rerun.refusal)
        return self._verdict

    def _probe(self) -> Verdict:
        try:
            verdict = probe(self.call, self.rerun.start, self._options.batch_dim)
        except Irreversible as action:
            self.rerun.stopped_before(action)
            verdict = doubt(str(action))
        self.rerun.check_edits()
        return verdict

    def _last_resorts(self) -> Iterator[Plan | None]:
        """Yield None for the last plan once more, and a first plan whenever memory has come."""
        _device.free_cache(collect=True)
        yield None
        for _ in self._step.waits(self._failure):
            self._tried = []
            self._history.learned.failures, self._history.learned.fits = [], []
            yield self._choose()

    def _count_step(self) -> None:
        step, record = self._step, self._record
        step.calling(self.call, record)
        if record.round == step.round and self.call.has_graph:
            return
        record.round = step.round
        record.steps += 1
        if record.trainable != len(self.call.weights.trainable):  # unfrozen layers save far more
            record.trainable, self._history.calm = len(self.call.weights.trainable), 0
            record.rises.clear()
        self._look_for_growth()
        if plan := self._history.begin_step():
            record.announced = {plan.outline}
            self._report("grew", f"back to {describe(plan, record.samples)}.", plan)

    def _look_for_growth(self) -> None:
        call, record = self.call, self._record
        held = None if record.growth_per_step else _device.allocated(call.devices)
        if held is None or not record.growth.add(held, call.load):
            return
        room = _device.room(call.devices)
        rate = record.growth_per_step = record.growth.rate(room) if room else 0
        if rate and room:
            message = (
                f"memory held between steps keeps growing, by {format_size(rate)} a step, and will "
                f"fill the device within {max(room - held, 0) // rate} steps. {STORED_TENSORS}"
            )
            self._step.report("growing", message, model=call.name)

    def _announce(self, plan: Plan) -> None:
        step, record = self._step, self._record
        running = describe(plan, record.samples)
        reason = None if plan.exact else self.verdict().reason
        new = plan.outline not in record.announced and not self._history.is_trying
        if new or self._failure:
            record.announced.add(plan.outline)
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
