"""A model call that may not fit, as work for the loop in `recover`."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import _device
from .. import _fallback as fallback
from .. import _torch_private as private
from .._errors import Failure, Unfit
from .._machine import host
from .._memory import slack
from .._memory.host import allow, bus_rate, why_no_spill
from .._memory.offload import saved_bytes
from .._patches import intercept
from .._plans.call import Call, forward_of
from .._plans.planner import WHOLE, Choices, Plan, has_passed_overflow, ladder
from .._plans.recompute import Shedding
from .._plans.replay import Replays, eagerly
from .._plans.snapshot import Start
from .._plans.split.check import NO_BATCH, Recipe, check
from .._plans.split.passes import Split
from .._plans.split.pieces import samples_in
from .._plans.watch import EDITS, Watch
from .._report.pace import Span
from .._tree import Tree, bytes_in
from . import hosting
from .records import Record

_VAST = 2**36  # bytes. A smaller request may yet fit when others have freed theirs.
_REFUSAL_LASTS = 25  # steps at first, and then twice as long each time
_DEEP, _LIGHT = 100, 2**25  # modules, and bytes saved for each, at which pieces wait for Python
_SEGMENT = 20 * 2**20  # bytes that the allocator takes from the card for a tensor of 1 MiB
_MUCH = 0.01  # of the weights' size
_LEFT_TO_THE_MODELS = Plan(keep=2**-20)


class ModelCall:
    place = "forward"

    def __init__(self, step: Any, call: Call, record: Record, elements: int) -> None:
        self.record, self.elements, self._step, self._call = record, elements, step, call
        self._start: Any = None  # a `Start`, unless there is an obstacle to a second run
        self._watch: Any = None  # of the last attempt
        self._obstacle = self._no_offload = ""
        self._plans: Sequence[Plan] = ()
        self._checks = 0  # of whether it may be split, on this very batch
        self._has_run_unwatched = self._host_is_short = False
        self._free: int | None = None  # bytes on the device
        try:
            if call.traits.keeps_much and not (record.history.limits or step.options.micro_batch):
                raise Unfit("replaces large tensors that it keeps")
            if call.traits.runs_once not in (None, EDITS):  # which may have been its setting up
                raise Unfit(call.traits.runs_once)
            self._start = Start(call, step.extra_state)
        except Unfit as obstacle:
            self._obstacle, call.inputs = str(obstacle), []
            call.tree.take_tensors()  # so that a forward that replaces one frees it
        self._has_weights_on_host = hosting.has_weights_on_host(call)
        if self._has_weights_on_host:
            hosting.clear_the_card(step, call, record)  # or there is no room to check it

    def choose(self, tried: list[Plan]) -> Plan | None:
        history, is_forced = self.record.history, self._step.options.micro_batch is not None
        self._free = _device.free(self._call.devices) if history.limits or tried else None
        is_bound = is_forced or tried or self._has_weights_on_host
        if not is_bound and history.share(self.elements, self._free) >= 1:
            return WHOLE
        self._plans = self._ladder()
        if tried and has_passed_overflow(tried[-1], self._plans):
            tried.clear()
        plan = history.choose(self._plans, self.elements, tried, self._free)
        is_first_overflow = plan and plan.overflow and not self._has_weights_on_host
        if is_first_overflow and hosting.make_way(self._step, self._call, self.record):
            history.forget()  # the other plans get a new chance
            tried.clear()
            return self.choose(tried)
        return plan

    def _ladder(self) -> Sequence[Plan]:
        call, options, recipe, can = self._call, self._step.options, self._recipe(), Choices()
        if recipe.layout and not (recipe.reason and options.exact):
            samples = self.record.samples = samples_in(call.tree.tensors(), recipe.layout) or 1
            can = Choices.of(samples, options.micro_batch, options.min_micro_batch, recipe.smallest)
            can = can._replace(exact=not recipe.reason)
            runs_twice = call.traits.reads_outputs or not recipe.has_loss
            # Where nothing spills, a split's backward is surer to fit.
            if runs_twice and self.place == "forward" and not why_no_spill(call.devices):
                # Recomputing repeats less than two pieces do, and takes less Python than more.
                is_light = call.card and len(call.modules) > max(_DEEP, recipe.saved / _LIGHT)
                can = can._replace(split_below=1 / 8 if is_light else 0.51)
        elif options.micro_batch and recipe.reason != NO_BATCH and self.place == "forward":
            message = f"micro_batch is ignored for {call.name}: it {recipe.reason}."
            self._step.reporter.tell_once(self.record, message)
        hooks = call.has_graph and call.traits.takes_hooks and private.saved_hooks_are_free()
        repeats = hooks and self._start and not call.traits.runs_once
        has_host = fallback.state.limit != 0 and not self._host_is_short
        droppable = call.traits.droppable if repeats else 0.0
        can = can._replace(offload=hooks and has_host, droppable=droppable)
        can = can._replace(hidden=self._hidden_share() if can.offload and droppable else 0.0)
        plans = ladder(can._replace(overflow=has_host and not why_no_spill(call.devices)))
        # With weights on the host, each piece and each replay would fetch them again.
        return [each for each in plans if each.overflow and self._has_weights_on_host] or plans

    def _hidden_share(self) -> float:
        """Return how much of what it saves could cross the bus while its forward computes."""
        card, record = self._call.card, self.record
        if card is None or not fallback.covers(card.device) or len(set(record.latest)) > 1:
            return 0.0  # inputs that change their size would pin new memory in each step
        spare = min(fallback.state.limit, host.available() or 0) / 4
        spare /= record.history.sizes.estimate(self.elements)
        return record.overlap.share(partial(bus_rate, card), spare)

    def _recipe(self) -> Recipe:
        """Return whether and how this call may be split, from memory or by trial."""
        call, record, old = self._call, self.record, self.record.recipe
        if reason := self._obstacle or call.traits.runs_once or call.traits.never_split:
            return Recipe(reason)
        if old.layout:
            samples = samples_in(call.tree.tensors(), old.layout)
            holds = samples is not None and samples <= old.checked and not old.suspects
        else:  # a refusal may hold for some batches only
            is_recent = record.steps <= record.checked_at + max(_REFUSAL_LASTS, record.checked_at)
            holds = bool(self._checks) or (is_recent and old.reason not in (None, NO_BATCH))
        if not holds:
            self._step.note_spills(self.place)
            record.recipe = check(call, self._start, self._step.options.batch_dim, old)
            record.checked_at, self._checks = record.steps, self._checks + 1
            if not record.history.sizes.knows(self.elements):
                record.history.sizes.add(self.elements, record.recipe.saved)
            fallback.take_spills()  # those of a trial say nothing about the step
        return record.recipe

    def attempt(self, plan: Plan) -> Any:
        call = self._call
        if self._has_run_unwatched and call.traits.runs_once:
            raise Unfit(call.traits.runs_once)
        may_fail = self._start and not call.traits.runs_once and plan not in self._plans[-1:]
        allow(self._allowance(plan) if may_fail else fallback.ANY)
        result = self._whole() if plan.name == "whole" else self._under(plan, may_fail)
        if plan.name == "recompute":  # which may have had less to drop than it was asked for
            plan = replace(plan, keep=max(plan.share, 1 - call.traits.droppable))
        self.record.history.ran(plan, self.elements, self._free)
        return result

    def _under(self, plan: Plan, may_fail: bool) -> Any:
        call, history, forward = self._call, self.record.history, forward_of(self._call.target)
        whole = history.sizes.estimate(self.elements) if history.sizes.points else 0
        shedding = Shedding(call, plan, replays := Replays(call), whole / plan.pieces)
        shedding.is_known = history.is_proven and history.sizes.knows(self.elements)
        run = partial(shedding.run, forward) if plan.recompute or plan.offload else forward
        is_new = may_fail and (history.is_trying or not history.is_proven)
        can_spill = not why_no_spill(call.devices)
        # Where nothing spills, a new plan must show that operators' scratch space fits too.
        reserve = self._reserve() if is_new and plan.recompute and not can_spill else []
        try:
            with eagerly():
                if plan.pieces > 1:
                    result, largest = self._split(plan, run, replays)
                else:
                    result, largest = self._shed(run, shedding)
        finally:
            reserve.clear()
            self._no_offload = shedding.no_room or ""
        if call.has_graph and (plan.recompute or plan.pieces > 1):
            replays.expect_backward(self._start.uncopied)
        if (is_new if can_spill else may_fail) and largest and call.has_graph and not plan.overflow:
            self._leave_room_for_backward(plan, 2 * largest, shedding.replayed)
        return result

    def _shed(self, run: Any, shedding: Shedding) -> tuple[Any, int]:
        """Also return the bytes of the largest result, if the forward was watched."""
        call, record, span = self._call, self.record, Span(self._call.card, shedding.whole)
        with self._watching(shedding.plan.recompute, is_strict=shedding.plan.recompute) as watch:
            result = run(call.args, call.kwargs, watch)
        if shedding.whole and record.steps > 1:  # the first also loads its kernels
            record.overlap.note(span.end(), shedding.plan.hidden)
        record.history.sizes.add(self.elements, shedding.total * (not shedding.is_known))
        if watch is None:  # what it has saved or returned must stand for all results
            outputs = (bytes_in([each]) for each in Tree(result).tensors().values())
            call.traits.largest = max([shedding.largest, *outputs]) / self.elements
        return result, watch.largest if watch else 0

    def _whole(self) -> Any:
        call, traits, sizes = self._call, self._call.traits, self.record.history.sizes
        is_needed = not traits.is_watched or not why_no_spill(call.devices)
        with self._watching(is_needed and not any(map(private.is_compiled, call.modules))) as watch:
            self._has_run_unwatched |= watch is None
            result = forward_of(call.target)(call.args, call.kwargs)
        with private.without_function_modes():
            if self._start and not traits.is_watched:
                kept = Tree(list(self._start.snapshot.changes().values())).tensors().values()
                traits.keeps_much |= bytes_in(kept) > _MUCH * bytes_in(call.weights.all)
            if call.has_graph and not sizes.knows(self.elements):
                outputs = Tree(result, objects=True).tensors().values()
                sizes.add(self.elements, saved_bytes(outputs, call.inputs))
        needs = sizes.estimate(self.elements) if sizes.points else traits.largest * self.elements
        self.record.fits_the_host = needs < min(fallback.state.limit, host.available() or 2**62)
        traits.is_watched = True
        return result

    @contextmanager
    def _watching(self, is_needed: bool, *, is_strict: bool = False) -> Iterator[Any]:
        """Unless it ``is_strict``, a forward that cannot be undone goes on, and may spill."""
        traits, on_lasting = self._call.traits, None if is_strict else partial(allow, fallback.ANY)
        if not self._start or not (is_needed or traits.runs_once):
            yield None
            return
        watch = self._watch = Watch(traits, self._start.snapshot.small, on_lasting)
        with watch.watching():
            yield watch
        traits.largest = watch.largest / self.elements
        traits.runs_once = watch.lasting or (EDITS if self._start.has_lost() else None)

    def _split(self, plan: Plan, run: Any, replays: Replays) -> tuple[Any, int]:
        """Also return the bytes of the largest result that backward has yet to go through."""
        record, recipe, samples = self.record, self.record.recipe, self.record.samples or 1
        split = Split(self._call, plan, recipe, run, replays)
        try:
            result = split.first_pass(self._call, self._start.snapshot)
        except Unfit as objection:
            if not recipe.suspects or self._checks > 2:
                record.recipe, record.checked_at = Recipe(str(objection)), record.steps
            raise
        whole = split.largest * samples / plan.largest_piece(samples)
        self._call.traits.largest = whole / self.elements
        return result, 0 if split.early else split.largest

    def _allowance(self, plan: Plan) -> int:
        """Return the bytes that may spill before another plan is the quicker way."""
        if not plan.overflow:
            return fallback.CARD_ONLY
        has_finer = any(each.exact and each.share < plan.share for each in self._plans)
        return 2 * (has_finer and _device.room(self._call.devices) or 0) or fallback.ANY

    def _leave_room_for_backward(self, plan: Plan, size: int, replayed: int) -> None:
        """Allocate for a moment what backward will need, while another plan could take over."""
        call, history = self._call, self.record.history
        can_spill = not why_no_spill(call.devices)
        gradients = [w.nbytes for w in call.weights.trainable if w.is_leaf and w.grad is None]
        # What backward frees makes room for the rest, except in the pieces after the first.
        load = plan.share * history.sizes.estimate(self.elements)
        freed = load * (plan.recompute and plan.pieces == 1) / (1 if can_spill else 2)
        size += int(max(sum(gradients) + replayed * (not can_spill) - freed, 0))
        size += _SEGMENT * (call.card is not None and plan.pieces > 1 and not can_spill)
        is_first = not self.record.for_backward
        self.record.for_backward = (size + max(gradients, default=0)) / self.elements
        self._reserve()
        if is_first and plan.recompute and not can_spill:
            raise Unfit("has yet to run with that much set aside")

    def _reserve(self) -> list[torch.Tensor]:
        """Take it in parts, so that a fragmented card is not taken for a full one."""
        call, size = self._call, int(self.record.for_backward * self.elements / 3)
        parts = 3 * (len(call.devices - {torch.device("cpu")}) <= 1)
        device = call.card.device if call.card else "cpu"
        return [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(parts)]

    def take_back(self, failure: Failure | None) -> str | None:
        call, watch, self._watch = self._call, self._watch, None
        done = self._start and self._start.why_not_back(watch)
        call.traits.runs_once = done or call.traits.runs_once
        if reason := self._obstacle or done or (self._has_run_unwatched and call.traits.runs_once):
            return f"{call.name} {reason}, so its forward cannot be run again."
        if failure is None:
            return None
        self._host_is_short |= failure.cause == "host_memory"
        for other in set(self._step.open_graphs()) - {self.record}:
            other.history.note_spill(None)
        if call.card is not None:
            slack.make_handles(call.card, convolves=call.traits.convolves)
        wanted, card = failure.reading.requested or 0, failure.reading.total or 0
        sizes = (max(each.shape[:2], default=1) for each in call.inputs if not each.is_nested)
        per_sample = wanted // max(sizes, default=1) if wanted > _VAST else 0
        if per_sample > card + (host.available() or wanted) or failure.reading.is_corrupt:
            return f"{call.name} asks for more memory than the card and the host have."
        return None

    def evidence(self) -> list[str]:
        recipe, found, is_split = self._recipe(), [], any(each.pieces > 1 for each in self._plans)
        if recipe.reason and not is_split:
            allowed = " Without exact=True it would have been, approximately." * bool(recipe.layout)
            found.append(f"It was not split, because it {recipe.reason}.{allowed}")
        if self._no_offload:
            found.append(f"Saved tensors could not be offloaded: {self._no_offload}.")
        return found

    def shortcut(self, plan: Plan) -> str:
        """Word an approximate plan that would be much quicker than sending all over the bus."""
        splits = [each for each in self._plans if not each.exact and not each.offload][:3]
        if not (splits and plan.exact and plan.offload) or plan.hidden:
            return ""
        size, why = splits[-1].largest_piece(self.record.samples or 1), self.record.recipe.reason
        return f" micro_batch={size} would be quicker, but approximate: {self._call.name} {why}."


class LossCall(ModelCall):
    """The call of `accumulate`'s function. What a split cannot do is left to the models in it."""

    place = "accumulate"

    def __init__(self, step: Any, call: Call, record: Record, elements: int) -> None:
        super().__init__(step, call, record, elements)
        if call.modules and record.owner() is not call.modules[0]:  # the same code, another model
            record.forget()
            record.owner, record.recipe = weakref.ref(call.modules[0]), Recipe()
        record.devices, record.card = call.devices, call.card

    def _ladder(self) -> Sequence[Plan]:
        is_forced = self._step.options.micro_batch is not None
        splits = [p for p in super()._ladder() if p.name == "split" and (p.exact or is_forced)]
        return [WHOLE] * (bool(splits) and not is_forced) + [*splits, _LEFT_TO_THE_MODELS]

    def attempt(self, plan: Plan) -> Any:
        if plan != _LEFT_TO_THE_MODELS and self._start and not self._call.traits.runs_once:
            return super().attempt(plan)
        self._start, self._obstacle = None, "has begun its models' steps"
        self.record.history.ran(plan, self.elements, self._free)
        with intercept.handling(self._step):
            return self._call.target(*self._call.args)
