"""One thread's step, from top to bottom: model calls, backward, and the optimizer.

A model call that is expected to fit just runs. Any other goes to `recover`, which can take it back
and run it under a plan. All the rest of the step runs once, and spills if it must. What has spilled
is the measure by which the next step's plan shrinks.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _device
from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.spilling import cap, driver_spills
from .._memory import slack
from .._memory.host import finish_copies, why_no_spill
from .._memory.residents import residents
from .._options import Options
from .._patches import intercept
from .._plans.call import Call, forward_of
from .._plans.planner import WHOLE, Plan
from .._plans.split.passes import adding_up
from .._report import event_log
from .._report.reporter import Reporter, describe, with_line
from .._report.summary import ledger
from .._sizes import format_size
from .._tree import Tree, remember
from . import hosting
from .accounts import Accounts, is_due
from .between import Between
from .failure import explain_denial, explaining
from .model_call import LossCall, ModelCall
from .records import Phase, Record, first_weight, record_for
from .recover import recover
from .signals import interruptibly

# Their forward talks to other devices and then calls the model, which is what we catch.
_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "_FabricModule"})
_MOST_CALLS = 256
_FEW_PIECES = 4  # with more, a plan grows back in steps too small for a log line each
_rounds = itertools.count()  # a round ends with each backward
_announced: set[Hashable] = set()  # like a record's, while no model is alive to have one
_last_called: list[weakref.ref[Record]] = []  # it speaks for a step that has made no call yet


_UPDATING = Phase.OPTIMIZER, Phase.NEXT_OPTIMIZER
_AFTER_BACKWARD = {Phase.FORWARD: Phase.BACKWARD, Phase.CLOSURE: Phase.OPTIMIZER}


class Step:
    """It is the thread's handler of module calls."""

    def __init__(self, options: Options) -> None:
        self.reporter, self.accounts, self.between = Reporter(), Accounts(), Between()
        self.stands_aside = False  # for a batch-size finder
        self._fills: Any = None  # a card on which a new backward is due, and whether it convolves
        self.extra_state: list[Any] = []  # what a framework changes when a forward calls into it
        self.use(options)
        self.begin()
        self.measure_cap()

    def use(self, options: Options) -> None:
        self.options, self.reporter.on_event = options, options.on_event
        self._repeat: Any = None  # the latest call's record and `_signature`, if it had room

    def begin(self) -> None:
        self.phase, self.round, self.waited = Phase.FORWARD, next(_rounds), 0.0
        self.models: dict[Record, Callable[[], nn.Module | None]] = {}
        self._is_alone = self._is_first = True  # the latest call: with no graph open, and in a step
        self._turns = 0  # repeated calls in a row that have kept no graph
        self._gradient: Any = None  # a mark of one, as the last backward has left it
        self.reporter.begin_step()

    # 1. The forward

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._repeat and self._is_repeat(module, args, kwargs):
            return self._call_again(self._repeat[0], module, args, kwargs)
        # Losses and metrics have no weights, and are just operations.
        weight = None if _is_wrapper(module) else first_weight(module)
        if weight is None or self.stands_aside:
            return intercept.call_plainly(module, args, kwargs)
        if private.is_transforming():
            with intercept.handling(None):
                return intercept.call_plainly(module, args, kwargs)
        return self.call(module, weight, args, kwargs)

    def _is_repeat(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        record, known = self._repeat
        if record.owner() is not module or is_due(record.pile.steps + 1):
            return False
        kind, size = _signature(module, args, kwargs)
        return kind == known and size <= record.history.fitted and not private.is_transforming()

    def _call_again(self, record: Record, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Nothing has happened since a like call that had room, so there is nothing to note."""
        if not self.is_training:
            record.pile.steps += 1
            self.reporter.repeat_step()
        try:
            intercept.swap(None)
            return intercept.call_plainly(module, args, kwargs)
        except (RuntimeError, MemoryError):
            with explaining(self, "forward", record):
                raise
        finally:
            intercept.swap(self)

    def call(self, target: Any, weight: Any, args: Any, kwargs: Any, weigh: Any = None) -> Any:
        """Call a model, which has a first ``weight``, or else the function of `accumulate`."""
        self.between.remove()
        explain_denial(self)
        self.note_spills(self.place)
        with private.without_function_modes():  # a tensor subclass would see us look
            arguments = Tree((args, kwargs))
            record = record_for(target, weight, arguments)
            elements = self._begin_call(target, weight, record, arguments)
            is_quick = self._expects_whole(record, elements)
            is_measured = self._measure(record, elements, arguments, is_quick)
            is_idle = not (is_measured or event_log.is_on() or driver_spills())
            may_repeat = is_idle and weight is not None and _is_flat(arguments)
            call = None if is_quick else Call(target, args, kwargs, arguments, record.traits, weigh)
        del arguments  # so that a forward that replaces one frees it
        place, inner = ("accumulate", self) if weight is None else ("forward", None)
        try:
            if record.pile.to_trace:  # a hook inside the model may be what keeps tensors
                self.between.update()
            with explaining(self, place, record), intercept.handling(None if call else inner):
                if call is None:
                    record.history.ran(WHOLE, elements)
                    plan, result = WHOLE, forward_of(target)(args, kwargs)
                else:
                    plan, result = interruptibly(self._recover, call, record, elements)
            if self.accounts.is_on:
                with private.without_function_modes():
                    self.accounts.end_call(record, plan, elements, result)
            self.reporter.ran(plan, record, training=self.is_training)
            if may_repeat:
                self._repeat = record, _signature(target, args, kwargs)[0]
        finally:
            self.between.update()
        return result

    def _expects_whole(self, record: Record, elements: int) -> bool:
        """Such a call needs no snapshot: should it not fit after all, it can spill."""
        if self.options.micro_batch:
            return False
        if residents.have_weights_on_host():  # then a plan could only spare what a graph saves
            return bool(record.working_room) and not (record.has_graph or residents.is_cramped)
        if not record.history.expects_whole(elements):
            return False
        can_spill = not why_no_spill(record.devices)
        return record.fits_the_host if can_spill else _device.is_unlimited(record.devices)

    def _recover(self, call: Call, record: Record, elements: int) -> tuple[Plan, Any]:
        _device.note_weights(call.weights.all)
        work = (ModelCall if call.modules else LossCall)(self, call, record, elements)
        plan, result, failure = recover(self, work)
        if plan.name != "whole" or (failure and plan == WHOLE):
            self.reporter.announce(record, plan, work.place, failure, work.shortcut(plan))
        if call.card is not None and call.has_graph:
            self._fills = call.card, call.traits.convolves
        return plan, result

    def _begin_call(self, target: Any, weight: Any, record: Record, arguments: Tree) -> int:
        """A model call may begin a step: a block can hold a whole loop. Return its input's size."""
        inputs, dim = arguments.tensors().values(), self.options.batch_dim or 0
        elements, is_closure = max(sum(map(Tensor.numel, inputs)), 1), self.phase in _UPDATING
        self._turns = (self._turns + (record in self.models)) * (not record.has_graph)
        # A graph that so many calls have followed will get no backward, like one from setting up.
        is_validating = record in self.models and (not self.is_training or self._turns > 4)
        has_updated = self._gradient and self._gradient != self._gradient_mark()
        if self.phase in (Phase.STEPPED, Phase.NEXT_OPTIMIZER) or is_validating or has_updated:
            self.begin()
        self.phase = Phase.CLOSURE if is_closure else self.phase
        record.owner = record.owner if weight is None else weakref.ref(target)
        sizes = (each.shape[dim] for each in inputs if not each.is_nested and each.dim() > dim)
        record.samples, record.latest = next(sizes, 1), (*record.latest[-2:], elements)
        self.measure_cap(record.devices)
        self._is_alone, self._is_first = not self.open_graphs(), record not in self.models
        remember(self.models, record, record.owner, _MOST_CALLS)
        _last_called[:] = [weakref.ref(record)]
        if record.round != self.round or not record.has_graph:
            self.count_step(record)
            if (model := record.owner()) is not None:
                hosting.count_step(self, model, record)
        return elements

    def _measure(self, record: Record, elements: int, arguments: Tree, is_quick: bool) -> bool:
        """Take the time and what is held, for the summary and the advice. Say if that was due."""
        pile, needs_help = record.pile, record.history.limits or residents.are_overflowing
        pile.steps, pile.calls = pile.steps + self._is_first, pile.calls + 1
        is_wanted = bool(is_due(pile.steps) or pile.to_trace or needs_help or not is_quick)
        if self._is_first and len(self.models) == 1:
            ledger.clock.begin_step(record.card, elements, is_wanted)
        held = _device.held(record.devices) if is_wanted else None
        self.accounts.begin_call(record, elements, held or 0)
        # A KV cache, which is opaque, grows by design.
        if held is not None and record.owner() is not None and not arguments.opaque():
            pile.measure(held, [*arguments.tensors().values()], record.devices)
            may_be_costly = needs_help and (self._is_alone or pile.calls > 3)
            if self._is_first and (news := pile.news_of_growth(record, elements)):
                self.reporter.event("growing", news, model=record.name)
            elif may_be_costly and (news := pile.news_of_cost(record)):
                self.reporter.event("planned", news, model=record.name)
        self.between.pile = pile if pile.to_trace else None
        return is_wanted

    def _gradient_mark(self) -> Any:
        """Return what changes when gradients are cleared, which ends a step with no optimizer."""
        models = (model for each in self.models.values() if (model := each()) is not None)
        found = (w.grad for model in models for w in nn.Module.parameters(model) if w.is_leaf)
        return next(((id(g), private.version(g)) for g in found if g is not None), None)

    # 2. Backward

    def backward(self, run: Callable[[], Any], *, reaches_all: bool) -> Any:
        """Run a backward, once. ``reaches_all`` says that it adds to every ``.grad`` on its way."""
        self.note_spills(self.place)
        try:
            with intercept.handling(None), explaining(self, "backward"):
                if self._fills is not None:
                    (card, convolves), self._fills = self._fills, None
                    slack.before_backward(card, convolves=convolves)
                adding_up.update([threading.get_ident()] * reaches_all)
                return interruptibly(run)
        finally:
            adding_up.discard(threading.get_ident())
            finish_copies()
            self.round, self.phase = next(_rounds), _AFTER_BACKWARD.get(self.phase, self.phase)
            with private.without_function_modes():
                self._gradient = None if residents.optimizers else self._gradient_mark()
            self.accounts.count()
            self.between.update()

    # 3. The optimizer

    def note_optimizer(self, optimizer: Any, is_running: bool) -> None:
        self.accounts.has_parts |= optimizer not in residents.optimizers
        residents.optimizers.add(optimizer)
        if not is_running:
            self.accounts.count(has_stepped=True)
        self.note_spills(self.place)
        has_stepped = self.phase in (Phase.STEPPED, Phase.NEXT_OPTIMIZER)
        starting = Phase.NEXT_OPTIMIZER if has_stepped else Phase.OPTIMIZER
        self.phase = starting if is_running else Phase.STEPPED
        self.between.update()

    # 4. What the next step learns

    def close(self) -> None:
        finish_copies()
        self.note_spills(self.place)
        self.reporter.end_step()

    def note_spills(self, place: str, running: Record | None = None) -> None:
        """Put what has spilled down to the calls whose graphs were in the way, and to this one."""
        self._repeat = None
        blamed = {*self.open_graphs(), *filter(None, [running])}
        is_trying = any(each.history.is_trying for each in blamed)
        if spills := self.tell_of_spills(place, log=not is_trying):
            residents.note_spills()
            self.accounts.note_peak(spills.most)
            self.measure_cap()
            for record in blamed:
                record.history.note_spill(spills.peak // len(blamed), spills.left // len(blamed))
            if not blamed:  # what has stayed on the host, such as a new state, needs no room
                residents.shortfall = max(residents.shortfall, spills.peak - spills.left)

    def count_step(self, record: Record) -> None:
        record.round, record.steps, record.pile.calls = self.round, record.steps + 1, 0
        grown, unavoidable = record.history.begin_step()
        residents.shortfall = max(residents.shortfall, unavoidable)
        if grown is not None:
            record.announced = {grown.outline}
            message = f"back to {describe(grown, record.samples)}."
            self.reporter.tell(record, "grew", message, grown, log=grown.pieces <= _FEW_PIECES)

    def tell_of_spills(self, place: str, *, log: bool = True) -> fallback.Spills | None:
        spills = fallback.take_spills() or cap.take_spills()
        if spills is not None and self.reporter.is_new("spills"):
            # The plan that follows gets a line of its own, so a model's first spill is enough.
            records = [*self.models] or [record for each in _last_called if (record := each())]
            told = [each.announced for each in records] or [_announced]
            topic = "spills", bool(self.models)
            log = log and any(topic not in each for each in told)
            for each in told if log else ():
                each.add(topic)
            line = place if place in ("the step", "another thread") else with_line(place)
            message = f"out of memory in {line}; put {format_size(spills.peak)} in host memory"
            where = "the step" if place == "another thread" else place
            self.reporter.event(
                "recovered", f"{message} (exact).", log=log, where=where, plan="overflow"
            )
        return spills

    def measure_cap(self, devices: Iterable[torch.device] | None = None) -> None:
        if warning := cap.measure(devices, overflows=residents.are_overflowing):
            self.reporter.event("planned", warning)

    def open_graphs(self) -> list[Record]:
        return [each for each in self.models if each.has_graph and each.round == self.round]

    @property
    def is_training(self) -> bool:
        return any(record.has_graph for record in self.models)

    @property
    def place(self) -> str:
        """Where an operation is that belongs to no model call and no backward."""
        return "optimizer.step()" if self.phase in _UPDATING else "the step"


def _signature(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, int]:
    """Return what a call has in common with a like one, while nothing spills, and its size."""
    given = *args, *kwargs.values()
    kind = module.training, torch.is_grad_enabled(), fallback.state.spills
    return (kind, *map(type, given)), sum([each.numel() for each in given if type(each) is Tensor])


def _is_flat(arguments: Tree) -> bool:
    """Say whether `_signature` sees all of its tensors."""
    kinds = set(map(type, arguments.tensors().values()))
    return len(arguments.containers) == 3 and kinds <= {Tensor}  # the args, the kwargs, and both


def _is_wrapper(module: nn.Module) -> bool:
    # Under DDP, Lightning sends the whole training_step through the module's forward.
    forward = vars(module).get("forward")
    is_redirected = type(forward) is FunctionType and "ForwardRedirection" in forward.__qualname__
    return is_redirected or _wraps(type(module))  # type: ignore[arg-type]


@cache
def _wraps(kind: type) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)
