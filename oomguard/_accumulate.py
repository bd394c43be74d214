"""Classic one-pass gradient accumulation, with the size of the pieces found for you."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import _device
from ._ambient import Random
from ._batches import obvious_layout, partition
from ._errors import Failure, OOMGuardError, failure_of
from ._guard.block import oomguard
from ._guard.guard import guarded
from ._guard.records import kind_of, remember
from ._guard.recovery import Recovery
from ._guard.step import Step, describe
from ._options import Options
from ._planner import History, Plan, piece_counts
from ._plans.call import Start
from ._plans.split import with_new_leaves
from ._tree import Tree, flatten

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
    oomguard(**options)  # a bad option fails here, by name
    for name, function in (("loss_fn", loss_fn), ("weight", weight or loss_fn)):
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of the batch, not {type(function).__name__}"
            )
    if scaler is not None and not hasattr(scaler, "scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    if not batch:
        raise TypeError("accumulate() needs the batch: accumulate(loss_fn, inputs, targets)")
    with oomguard(**options), guarded(Options(**options)) as step:
        return _Accumulation(step, loss_fn, flatten((batch, {})), scaler, weight).run()


@dataclass
class _Learned:
    history: History = field(default_factory=History)
    model: Callable[[], nn.Module | None] | None = None
    announced: set[Plan] = field(default_factory=set)


_learned: dict[Hashable, _Learned] = {}


class _Again(BaseException):
    """Unwinds ``loss_fn``, past its own handlers, so that the rest can be cut differently."""


class _Accumulation:
    def __init__(self, step: Step, loss_fn: Any, tree: Tree, scaler: Any, weight: Any) -> None:
        self._step, self._loss_fn, self._scaler, self._weight = step, loss_fn, scaler, weight
        self._options = step.options
        self._originals = tree.tensors()
        self._tree, self._inputs = tree, {}
        self._layout = obvious_layout(tree, self._options.batch_dim or 0)
        self._samples = (self._layout and self._layout.size(tree)) or 1
        self._load = max(sum(tensor.numel() for tensor in self._originals.values()), 1)
        function = getattr(loss_fn, "func", loss_fn)
        self._key = getattr(function, "__code__", type(function)), kind_of(tree)
        self._learned = _learned.get(self._key) or _Learned()
        if self._learned.model is not None and self._learned.model() is None:
            self._learned = _Learned()
        self._may_cut = self._layout is not None
        self._tried: list[Plan] = []
        self._failure: Failure | None = None
        self._done = 0  # samples whose gradient has been added
        self._plan = Plan()
        self._mixes: str | None = None
        # Of the piece that is running:
        self._starts: list[Start] = []
        self._repeatable = True
        self._is_last = True
        self._contexts = ExitStack()

    def run(self) -> Tensor:
        remember(_learned, self._key, self._learned, _MOST_FUNCTIONS)
        if grown := self._learned.history.begin_step():
            self._learned.announced = {grown}
            self._report(
                "grew", f"memory is back; running {describe(grown, self._samples)}.", grown
            )
        self._plan = self._choose() or self._plan
        step, losses = self._step, []
        before, step.observer = step.observer, self
        try:
            while self._done < self._samples:
                losses += self._run_rest()
        finally:
            step.observer, step.options = before, self._options
        leaves = {path: leaf for path, leaf in self._inputs.items() if leaf.grad is not None}
        if leaves:
            torch.autograd.backward(
                [self._originals[p] for p in leaves], [t.grad for t in leaves.values()]
            )
        self._announce()
        if not losses:
            return torch.zeros(
                (), device=next(iter(self._originals.values()), torch.zeros(())).device
            )
        return sum(losses[1:], losses[0])

    def _run_rest(self) -> list[Tensor]:
        """Run the samples that are left under the present plan, until one piece does not fit."""
        size = -(-self._samples // self._plan.pieces)
        left = self._samples - self._done
        pieces = partition(left, -(-left // size))
        windows = [range(w.start + self._done, w.stop + self._done) for w in pieces]
        if self._plan.pieces > 1 and not self._inputs:
            # The graph that made the batch is gone through once, at the end.
            self._tree, self._inputs = with_new_leaves(self._tree)
        # Whatever is cut here needs no forcing further in.
        ceiling = None if self._may_cut else self._options.micro_batch
        self._step.options = replace(self._options, micro_batch=ceiling)
        shares, losses = self._shares(windows), []
        for index, (window, share) in enumerate(zip(windows, shares, strict=True)):
            self._is_last = not any(shares[index + 1 :])
            if share:
                loss = self._run_piece(window, share)
                if loss is None:
                    break
                losses.append(loss)
            self._done = window.stop
        return losses

    def _run_piece(self, window: range, share: float) -> Tensor | None:
        """Add one piece's gradient, or return None once the plan has been changed."""
        self._starts, self._repeatable = [], True
        random = Random(tensor.device for tensor in self._originals.values())
        with ExitStack() as self._contexts:
            loss = self._forward(window)
            if loss is None:
                for start in (*reversed(self._starts), random):
                    start.restore()  # type: ignore[attr-defined]
                self._starts = []
                _device.free_cache()
                return None
            self._starts = []
            loss = loss if share == 1 else loss * share
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        return loss.detach()

    def _forward(self, window: range) -> Tensor | None:
        try:
            loss = self._loss_fn(*self._cut(window))
        except _Again:
            return None
        except torch.OutOfMemoryError as error:
            failure = failure_of(error)
            if failure is None or not self._shrink(failure):
                raise
            return None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise TypeError(f"loss_fn must return a tensor with one element, not {found}")
        return loss

    def _cut(self, window: range) -> tuple[Any, ...]:
        whole = self._layout is None or len(window) == self._samples
        tree = self._tree if whole else self._layout.cut(self._tree, window)  # type: ignore[union-attr]
        return tree.build()[0]  # type: ignore[no-any-return]

    def _shares(self, windows: list[range]) -> list[float]:
        total, *parts = (self._weigh(window) for window in (range(self._samples), *windows))
        if self._done == 0 and abs(sum(parts) - total) > 1e-5 * total:
            raise ValueError(
                f"weight must add up over the pieces, but they give {sum(parts)} and the batch {total}"
            )
        return [part / total if total else 0.0 for part in parts]

    def _weigh(self, window: range) -> float:
        weight = len(window) if self._weight is None else float(self._weight(*self._cut(window)))
        if not 0 <= weight < float("inf"):
            raise ValueError(
                f"weight must return a finite number that is not negative, not {weight}"
            )
        return weight

    def _choose(self) -> Plan | None:
        if not self._may_cut:
            return None
        options = self._options
        counts = piece_counts(self._samples, options.min_micro_batch, options.micro_batch)
        return self._learned.history.choose(
            [Plan(count) for count in counts], self._load, self._tried
        )

    def _shrink(self, failure: Failure | None) -> bool:
        """Move on to smaller pieces, if there are any and the running one can be taken back."""
        finest = self._samples // self._options.min_micro_batch
        if not self._repeatable or not self._may_cut or self._plan.pieces >= finest:
            return False
        self._failure = failure or self._failure
        self._learned.history.failed(self._plan, self._load, late=False)
        self._tried.append(self._plan)
        plan = self._choose()
        self._plan = plan or self._plan
        return plan is not None

    def wrapper_called(self, wrapper: nn.Module) -> None:
        # The other ranks expect exactly one synchronised backward, however this one cuts its batch.
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            self._repeatable = False
            if not self._is_last:
                self._contexts.enter_context(wrapper.no_sync())

    def model_called(self, recovery: Recovery) -> None:
        model, learned = recovery.call.model, self._learned
        if learned.model is None:
            learned.model = weakref.ref(model)
        elif (
            not self._starts
            and self._done == 0
            and self._repeatable
            and learned.model() is not model
        ):
            # The same function now serves another model, of which nothing is known.
            self._learned = remember(
                _learned, self._key, _Learned(model=weakref.ref(model)), _MOST_FUNCTIONS
            )
            before, self._plan = self._plan, self._choose() or Plan()
            if self._plan != before:
                raise _Again
        if self._plan.pieces > 1:
            self._check_independence(recovery)
        self._starts.append(recovery.start)
        self._repeatable &= not recovery.runs_once

    def about_to_split(self, failure: Failure | None) -> None:
        if self._shrink(failure):
            raise _Again

    def _check_independence(self, recovery: Recovery) -> None:
        call = recovery.call
        if call.batch_norms:
            reason = "has BatchNorm layers, which see only one piece at a time"
        elif recovery.verdict().mixes:
            reason = str(recovery.verdict().reason)
        else:
            return
        if not self._options.exact:
            self._mixes = f"{call.name} {reason}"
            message = f"this step is approximate: it runs {describe(self._plan, self._samples)}"
            self._step.warn_approximate(call.model, reason, f"{message}, and {self._mixes}.")
        elif self._done == 0 and self._repeatable:
            self._plan, self._may_cut = Plan(), False
            raise _Again
        else:
            raise self._refusal(f"{call.name} {reason}")

    def _refusal(self, reason: str) -> OOMGuardError:
        self._repeatable = False
        verdict = f"{reason}, so accumulate() cannot be exact. Use 'with oomguard(exact=True):'."
        return self._step.give_up(self._failure, verdict)

    def _announce(self) -> None:
        plan, learned = self._plan, self._learned
        new = plan not in learned.announced and not learned.history.is_trying
        if plan.pieces > 1 and (new or self._failure):
            learned.announced.add(plan)
            text = f"running {describe(plan, self._samples)}"
            text += f". APPROXIMATE: {self._mixes}." if self._mixes else " (exact)."
            if self._failure:
                self._report(
                    "recovered", f"out of memory in {self._step.where()}; {text}", plan, new
                )
            else:
                self._report("planned", text, plan, new)

    def _report(self, kind: str, message: str, plan: Plan, log: bool = True) -> None:
        self._step.report(
            kind,
            message,
            log=log,
            where="accumulate",
            plan=plan.name,
            batch=self._samples,
            micro_batch=-(-self._samples // plan.pieces),
            exact=self._mixes is None,
        )
