"""Classic one-pass gradient accumulation, with the size of the pieces found for you."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import _device
from . import _torch_private as private
from ._ambient import Random
from ._batches import obvious_layout, partition
from ._contents import Edits
from ._errors import Failure, failure_of
from ._guard.block import oomguard
from ._guard.records import kind_of, remember
from ._guard.recovery import Recovery
from ._guard.step import Step
from ._guard.threads import current_step
from ._guard.wording import describe
from ._ops.evict import walk
from ._options import checked
from ._planner.history import History
from ._planner.ladder import WHOLE, Plan, piece_counts
from ._plans.call import Start
from ._plans.probe import BATCH_NORM
from ._plans.split import with_new_leaves
from ._tree import Path, Tree, flatten

_MOST_FUNCTIONS = 64


def accumulate(
    loss_fn: Callable[..., Tensor],
    *batch: Any,
    scaler: Any = None,
    weight: Callable[..., float | Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """Add the gradient of ``loss_fn(*batch)`` to the parameters, in as many pieces as it takes.

    ``loss_fn`` must return a mean over its piece, and is called again on smaller pieces when one
    does not fit. A loss that compares samples with each other needs ``with oomguard():`` instead.

    Args:
        loss_fn: Takes a piece of each argument in ``batch`` and returns its loss.
        scaler: A ``GradScaler`` to scale each backward with.
        weight: Takes a piece and returns what its loss is a mean over, such as its labelled
            tokens. The default is its samples. A piece of weight 0 adds nothing.
        options: As for `oomguard`.

    Returns:
        The whole batch's loss, detached.
    """
    checked(options)
    for name, function in (("loss_fn", loss_fn), ("weight", loss_fn if weight is None else weight)):
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of the batch, not {type(function).__name__}"
            )
    if scaler is not None and not hasattr(scaler, "scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    if not batch:
        raise TypeError("accumulate() needs the batch: accumulate(loss_fn, inputs, targets)")
    with oomguard(**options):
        return _Accumulation(current_step(), loss_fn, flatten((batch, {})), scaler, weight).run()


@dataclass
class _Learned:
    """About one loss function, for as long as it calls the same model."""

    model: Callable[[], nn.Module | None] | None = None
    history: History = field(default_factory=History)
    mixes: bool = False  # the model lets samples affect each other, so cutting is a last resort
    announced: set[Plan] = field(default_factory=set)


_learned: dict[Any, _Learned] = {}


class _Again(BaseException):
    """Unwinds ``loss_fn``, past its own handlers, so that the rest can be cut differently."""


class _Piece:
    """What it takes to undo the piece that is running."""

    def __init__(self, devices: set[torch.device], is_last: bool) -> None:
        self.is_last = is_last
        self.repeatable = True
        self.contexts = ExitStack()
        self.starts: list[Start] = []
        self._random = Random(devices)
        self._bare: list[Tensor] = []
        self._edits = Edits(())

    def before_backward(self, loss: Tensor) -> None:
        with private.without_function_modes():
            leaves = [node.variable for node in walk([loss.grad_fn]) if hasattr(node, "variable")]
            self._bare = [leaf for leaf in leaves if leaf.grad is None]
            self._edits = Edits((*leaves, *(leaf.grad for leaf in leaves if leaf.grad is not None)))

    def can_be_undone(self) -> bool:
        return self.repeatable and not self._edits.seen()

    def undo(self) -> None:
        for leaf in self._bare:
            leaf.grad = None
        for start in reversed(self.starts):
            start.restore()
        self._random.restore()
        _device.free_cache()


class _Accumulation:
    """Runs the pieces inside a guard, and cuts finer whenever that guard would have to split."""

    def __init__(self, step: Step, loss_fn: Any, tree: Tree, scaler: Any, weight: Any) -> None:
        self._step, self._loss_fn, self._scaler, self._weight = step, loss_fn, scaler, weight
        self._options = step.options
        self._tree, self._originals = tree, tree.tensors()
        self._inputs: dict[Path, Tensor] = {}
        self._devices = {tensor.device for tensor in self._originals.values()}
        self._layout = obvious_layout(tree, self._options.batch_dim or 0)
        self._samples = (self._layout and self._layout.size(tree)) or 1
        self._load = max(sum(tensor.numel() for tensor in self._originals.values()), 1)
        function = getattr(loss_fn, "func", loss_fn)
        self._key = getattr(function, "__code__", type(function)), kind_of(tree)
        self._learned = _learned.get(self._key) or _Learned()
        if self._learned.model is not None and self._learned.model() is None:
            self._learned = _Learned()
        self._plan = WHOLE
        self._tried: list[Plan] = []
        self._failure: Failure | None = None
        self._approximate: str | None = None
        self._done = 0  # samples whose gradient has been added
        self._piece: _Piece

    def run(self) -> Tensor:
        remember(_learned, self._key, self._learned, _MOST_FUNCTIONS)
        if grown := self._learned.history.begin_step():
            self._learned.announced = {grown}
            self._report("grew", f"back to {describe(grown, self._samples)}.", grown)
        self._plan = self._choose() or WHOLE
        # The graph that made the batch is gone through once, at the end.
        self._tree, self._inputs = with_new_leaves(self._tree)
        step, losses = self._step, []
        before, step.observer = step.observer, self
        try:
            while self._done < self._samples:
                losses += self._run_rest()
        finally:
            step.observer, step.options = before, self._options
            vars(self).pop("_piece", None)
        found = {path: leaf.grad for path, leaf in self._inputs.items() if leaf.grad is not None}
        if found:
            torch.autograd.backward([self._originals[path] for path in found], [*found.values()])
        self._learned.history.ran(self._plan, self._load)
        self._announce()
        if self._plan != WHOLE:
            plan = replace(self._plan, exact=self._approximate is None)
            step.summary.cut_outside(plan, self._samples)
        if not losses:
            return torch.zeros((), device=next(iter(self._devices), None))
        return sum(losses[1:], losses[0])

    def _run_rest(self) -> list[Tensor]:
        """Run the samples that are left, until the plan changes."""
        plan, left = self._plan, self._samples - self._done
        pieces = partition(left, math.ceil(left / math.ceil(self._samples / plan.pieces)))
        windows = [range(each.start + self._done, each.stop + self._done) for each in pieces]
        # What is cut here needs no forcing further in.
        ceiling = self._options.micro_batch if plan == WHOLE else None
        self._step.options = replace(self._options, micro_batch=ceiling)
        shares, losses = self._shares(windows), []
        for index, (window, share) in enumerate(zip(windows, shares, strict=True)):
            if share:
                self._piece = _Piece(self._devices, is_last=not any(shares[index + 1 :]))
                loss = self._run_piece(window, share)
                if loss is None:
                    self._piece.undo()
                    break
                losses.append(loss)
            self._done = window.stop
            if self._plan != plan:
                break
        return losses

    def _run_piece(self, window: range, share: float) -> Tensor | None:
        """Add one piece's gradient and return its part of the loss. None: undo it and cut anew."""
        plan = self._plan
        try:
            with self._piece.contexts:
                loss = self._loss_fn(*self._cut(window))
                if not isinstance(loss, Tensor) or loss.numel() != 1:
                    found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                    raise TypeError(f"loss_fn must return a tensor with one element, not {found}")
                loss = loss if share == 1 else loss * share
                self._piece.before_backward(loss)
                (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        except _Again:
            return None
        except torch.OutOfMemoryError as error:
            failure = failure_of(error)
            if failure is None or not self._piece.can_be_undone():
                raise
            if self._plan == plan and not self._shrink(failure, desperate=True):
                raise
            self._failure = failure
            return None
        return loss.detach()

    def _cut(self, window: range) -> Any:
        if self._layout is None or len(window) == self._samples:
            return self._tree.build()[0]
        return self._layout.cut(self._tree, window).build()[0]

    def _shares(self, windows: list[range]) -> list[float]:
        total, *parts = (self._weigh(window) for window in (range(self._samples), *windows))
        if self._done == 0 and abs(sum(parts) - total) > 1e-5 * total:
            raise ValueError(
                f"weight must add up: the pieces give {sum(parts)} and the whole batch {total}"
            )
        return [part / total if total else 0.0 for part in parts]

    def _weigh(self, window: range) -> float:
        weight = len(window) if self._weight is None else float(self._weight(*self._cut(window)))
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be finite and not negative, not {weight}")
        return weight

    def _choose(self) -> Plan | None:
        options = self._options
        if self._layout is None or (self._learned.mixes and options.exact):
            return None
        counts = piece_counts(self._samples, options.min_micro_batch, options.micro_batch)
        return self._learned.history.choose([Plan(n) for n in counts], self._load, self._tried)

    def _shrink(self, failure: Failure | None, *, desperate: bool = False) -> bool:
        """Move on to smaller pieces, if there are any that would serve."""
        finest = self._samples // self._options.min_micro_batch
        if not self._piece.repeatable or self._plan.pieces >= finest:
            return False
        if self._learned.mixes and self._plan == WHOLE and (self._options.exact or not desperate):
            return False
        self._failure = failure or self._failure
        self._learned.history.failed(self._plan, self._load, late=False)
        self._tried.append(self._plan)
        plan = self._choose()
        self._plan = plan or self._plan
        return plan is not None

    def about_to_split(self, failure: Failure | None) -> None:
        if self._shrink(failure):
            raise _Again

    def takes_blame(self) -> bool:
        return self._shrink(None)

    def wrapper_called(self, wrapper: nn.Module) -> None:
        # The other ranks expect exactly one synchronised backward, however this one cuts its batch.
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            self._piece.repeatable = False
            if not self._piece.is_last:
                self._piece.contexts.enter_context(wrapper.no_sync())

    def model_called(self, recovery: Recovery) -> None:
        model, piece = recovery.call.model, self._piece
        may_restart = self._done == 0 and piece.repeatable
        if self._learned.model is None:
            self._learned.model = weakref.ref(model)
        elif may_restart and not piece.starts and self._learned.model() is not model:
            self._start_over(_Learned(weakref.ref(model)))
        reason = BATCH_NORM if recovery.call.batch_norms else None
        if self._plan != WHOLE and reason is None and recovery.verdict().mixes:
            reason = recovery.verdict().reason
        if reason is not None:
            news, self._learned.mixes = not self._learned.mixes, True
            if news and may_restart:  # the guard's other plans are exact, so they come first
                self._start_over(_Learned(self._learned.model, mixes=True))
            if self._plan != WHOLE:
                self._allow_approximation(recovery, reason)
        piece.repeatable &= not recovery.rerun.refusal
        if piece.repeatable:
            piece.starts.append(recovery.rerun.start)

    def _start_over(self, learned: _Learned) -> None:
        self._learned = remember(_learned, self._key, learned, _MOST_FUNCTIONS)
        self._tried = []
        before, self._plan = self._plan, self._choose() or WHOLE
        if self._plan != before:
            raise _Again

    def _allow_approximation(self, recovery: Recovery, reason: str) -> None:
        self._approximate = f"{recovery.call.name} {reason}"
        if self._options.exact:
            self._piece.repeatable = False
            raise self._step.give_up(
                self._failure, f"{self._approximate}, and cannot be cut exactly."
            )
        running = describe(self._plan, self._samples)
        self._step.warn_approximate(recovery.call, running, reason)

    def _announce(self) -> None:
        plan, learned = self._plan, self._learned
        new = plan not in learned.announced and not learned.history.is_trying
        if plan != WHOLE and (new or self._failure):
            learned.announced.add(plan)
            text = self._step.news(describe(plan, self._samples), self._failure, self._approximate)
            self._report("recovered" if self._failure else "planned", text, plan, new)

    def _report(self, kind: str, message: str, plan: Plan, log: bool = True) -> None:
        plan = replace(plan, exact=self._approximate is None)
        self._step.report_plan(kind, message, plan, self._samples, log=log, where="accumulate")
