"""May this model be split? Decided by trial, and with no side effect.

A few samples find the batch and how results combine, by values and by gradients. That is evidence
and not proof, so the pieces are then compared with as much of the real batch as fits.
"""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _device, _intercept
from .. import _torch_private as private
from .._ambient import eagerly, without_cast_cache
from .._batches import Layout, candidates, partition
from .._errors import Failure, OOMGuardError, failure_of, guard_error
from .._kinds import Kind, classify
from .._ops.evict import Graphs
from .._ops.retry import Retry
from .._tree import Leaves, Path, Tree, flatten
from .call import Call, Irreversible, Leak, Start, Unfit
from .compare import tolerances
from .gradients import Gradients
from .infer import Run, infer_joining
from .join import Joiner, Joining, Mixes, Reduced, divisors_of
from .scalars import Divisors, Reductions
from .split import Recipe, check_leaves, with_new_leaves
from .state import find_tallies, keeps
from .trial import Trial, frozen

# What a model raises when it is handed a batch that was cut the wrong way.
_WRONG_CUT = (RuntimeError, ValueError, LookupError, AssertionError, TypeError, ArithmeticError)
_FAILS = "fails when it is given part of the batch"
_LASTS = 200  # steps after which a verdict is checked again
_LASTS_IN_DOUBT = 25
BATCH_NORM = "has BatchNorm layers, which see only one piece at a time"


@dataclass(frozen=True)
class Verdict:
    recipe: Recipe | None = None  # None: do not split
    reason: str | None = None  # why not, or why splitting is approximate
    mixes: bool = False  # the samples affect each other
    lasts: int = _LASTS
    found_batch: bool = True


def doubt(reason: str) -> Verdict:
    """Return a refusal that may hold for this batch only."""
    return Verdict(reason=reason, lasts=_LASTS_IN_DOUBT)


class _NoRoom(Exception):
    """A trial does not fit."""


def probe(call: Call, start: Start, batch_dim: int | None) -> Verdict:
    """Judge ``call``. Raises `Irreversible` if the model must not run twice at all."""
    before = Start(call)  # the user's logs as they are now, after any failed attempt
    try:
        with warnings.catch_warnings(), _intercept.handling(None), without_cast_cache(), eagerly():
            warnings.simplefilter("ignore")
            verdict = _Probe(call, start).judge(batch_dim)
    finally:
        before.restore(everything=True)
    return replace(verdict, mixes=verdict.mixes or bool(call.batch_norms))


class _Probe:
    def __init__(self, call: Call, start: Start) -> None:
        self._call, self._start = call, start
        self.graphs = Graphs()
        self._dtypes = {torch.float16} if _device.uses_tf32(call.devices) else set()
        self._unsettled = False  # the verdict holds for this batch only

    # A trial retries its operations like any step, but in silence and without waiting.
    def rescued(self, freed: int) -> None:
        pass

    def waits(self) -> Iterator[None]:
        return iter(())

    def give_up(self, failure: Failure, verdict: str) -> OOMGuardError:
        return guard_error(failure, verdict)

    def judge(self, batch_dim: int | None) -> Verdict:
        call = self._call
        layouts, objection = candidates(call.tree, batch_dim), self._objection()
        if objection or not layouts:
            with suppress(_NoRoom), torch.no_grad():  # still look for leaks: other plans rerun too
                self._attempt(lambda: self._run(call.tree, range(1), retry=False))
            reason = objection or "has no batch of several samples in its arguments"
            return Verdict(reason=reason, found_batch=bool(objection))
        objections = []
        for layout in layouts:
            try:
                found = self._try_layout(layout)
            except _NoRoom:
                return doubt("could not be checked, because two samples do not fit")
            if isinstance(found, Verdict):
                return found
            objections.append(found)
        # A layout that the model accepted says more than one that made it fail.
        best = next((each for each in objections if each is not None), None)
        if best is None:
            return Verdict(reason=_FAILS, found_batch=False)
        return Verdict(reason=str(best), mixes=isinstance(best, Mixes))

    def _objection(self) -> str | None:
        call = self._call
        if any(map(private.has_backward_hooks, call.modules)):
            return "has backward hooks, which would see each piece alone"
        tensors = (*call.weights.trainable, *call.inputs)
        if any(type(t) not in (Tensor, torch.nn.Parameter) for t in tensors):
            return "uses a tensor subclass"
        return None

    def _attempt(self, work: Callable[[], Any]) -> Any:
        """Return the work's result, or the objection that it met, or None if the model failed."""
        try:
            return work()
        except Irreversible:
            raise
        except Unfit as objection:
            return type(objection)(str(objection))  # without the traceback
        except _WRONG_CUT as error:
            if failure_of(error) is None:
                if classify(str(error)) is Kind.FATAL:
                    raise
                return None
        self._start.restore()
        _device.free_cache()
        raise _NoRoom

    def _try_layout(self, layout: Layout) -> Verdict | Unfit | None:
        samples = layout.size(self._call.tree) or 0
        found = self._on_few(layout, [1, 2] if samples > 2 else [1, 1])
        if samples > 3 and (found is None or "shape" in str(found)):
            # Many a forward breaks on one sample alone, by a stray squeeze().
            again = self._on_few(layout, [2, 3] if samples > 4 else [2, 2])
            found = again if isinstance(again, Recipe) else found
        if not isinstance(found, Recipe):
            return found
        while samples > 3:
            with suppress(_NoRoom), torch.no_grad():
                objection = self._attempt(partial(self._check_batch, found, samples))
                if isinstance(objection, Unfit):
                    return objection
                break
            samples //= 2
        # Indices that are not cut with the batch may point at other samples in the next one.
        uncut = (t for p, t in self._call.tree.tensors().items() if not layout.cuts(p) and t.dim())
        self._unsettled |= any(t.dtype in (torch.int64, torch.int32) for t in uncut)
        reason = None
        if Reduced(None) in found.joining.rules.values():
            reason = "returns a loss whose terms are means over different things"
        if self._call.batch_norms:
            reason = BATCH_NORM
            found = replace(found, smallest=2)
        return Verdict(found, reason, lasts=0 if self._unsettled else _LASTS)

    def _on_few(self, layout: Layout, sizes: list[int]) -> Recipe | Unfit | None:
        """Check the first samples; with no room for them, fewer, and then smaller ones."""
        tree = self._call.tree
        for shrink in range(4):
            with suppress(_NoRoom):
                found = self._attempt(partial(self._check_few, layout, tree, sizes))
                if found is None and shrink > 1:
                    break  # the model needs its input at full size
                return found  # type: ignore[no-any-return]
            tree = _cropped(tree, layout) if shrink else tree
            sizes = [sizes[0]] * 2
        raise _NoRoom

    def _check_few(self, layout: Layout, tree: Tree, sizes: list[int]) -> Recipe:
        windows = [range(sum(sizes)), range(sizes[0]), range(sizes[0], sum(sizes))]
        whole, *pieces = (self._run(layout.cut(tree, window), window) for window in windows)
        tolerance = tolerances(self._dtypes)[0]
        joining = infer_joining(whole, pieces, tolerance)
        joiner = Joiner(joining, sum(sizes), exact=False, expected=whole.result.leaves)
        for piece in pieces:
            joiner.add(
                piece.window, joining.open(piece.result.build(), piece.window), piece.divisors
            )
        joiner.finish()
        if sum(piece.draws for piece in pieces) != whole.draws:
            raise Unfit("shares one random draw among the samples of a batch")
        tallies = find_tallies(whole.state, [piece.state for piece in pieces], tolerance)
        self._unsettled |= any(len(guesses) > 1 for guesses in tallies)  # a count that starts at 0
        if self._call.has_graph:
            self._check_gradients(layout, tree, windows, joining, joiner)
        return Recipe(layout, joining, tuple(guesses[0] for guesses in tallies), sizes[0])

    def _check_gradients(
        self, layout: Layout, tree: Tree, windows: list[range], joining: Joining, joiner: Joiner
    ) -> None:
        gradients = Gradients(layout, joining, joiner)
        for window in windows:
            piece, inputs = with_new_leaves(layout.cut(tree, window))
            stand_ins = self._call.weights.stand_ins()
            with self._trial(piece, stand_ins) as trial:
                outputs = joining.open(self._forward(piece, trial), window).tensors()
                outputs = {path: out for path, out in outputs.items() if out.requires_grad}
                check_leaves(outputs, [*stand_ins, *inputs.values()])
                trial.in_backward = True
                with trial:
                    gradients.add(outputs, stand_ins, inputs)
        if not gradients.agree(tolerances(self._dtypes)[1]):
            raise Mixes("lets the samples of a batch affect each other's gradients")

    def _check_batch(self, recipe: Recipe, samples: int) -> None:
        joining = replace(recipe.joining, tolerance=tolerances(self._dtypes)[0])
        whole = self._on_batch(recipe, range(samples))[0]
        joiner = Joiner(joining, samples, exact=False, expected=whole.leaves)
        for window in partition(samples, min(4, samples // recipe.smallest)):
            piece = self._attempt(partial(self._on_batch, recipe, window))
            if not isinstance(piece, tuple):
                raise piece or Unfit(_FAILS)
            joiner.add(window, *piece)
            del piece
        joiner.finish()

    def _on_batch(self, recipe: Recipe, window: range) -> tuple[Tree, dict[Path, Divisors]]:
        piece, reductions = recipe.layout.cut(self._call.tree, window), Reductions()
        with self._trial(piece, retry=False) as trial, ExitStack() as stack:
            if recipe.joining.reduces:
                stack.enter_context(reductions)
            result = recipe.joining.open(self._forward(piece, trial), window)
        return result, divisors_of(result, reductions)

    def _run(self, piece: Tree, window: range, *, retry: bool = True) -> Run:
        """Run forward, and make sure that nothing of it is left behind, even if it fails."""
        trials: list[Trial] = []
        try:
            return self._observe(piece, window, retry, trials)
        except (Unfit, *_WRONG_CUT) as error:
            traceback.clear_frames(error.__traceback__)
            raise
        except BaseException:
            trials.clear()  # its traceback holds the trial's tensors, which is no leak
            raise
        finally:
            if trials and trials[0].leaked():
                raise Leak

    def _observe(self, piece: Tree, window: range, retry: bool, trials: list[Trial]) -> Run:
        piece, _ = with_new_leaves(piece)
        with self._trial(piece, self._call.weights.stand_ins(), retry=retry) as trial:
            trials.append(trial)
            with Reductions() as reductions:
                result = flatten(self._forward(piece, trial), objects=True)
            run = Run(
                window, Tree(result.root, _copies(result.leaves)), divisors_of(result, reductions)
            )
            run.from_inputs = {p for p, t in result.tensors().items() if trial.depends_on_inputs(t)}
            run.draws = trial.draws
            if self._start.random.drawn_outside_torch():
                raise Unfit("draws from Python's or NumPy's random numbers")
            for key, (old, new) in self._start.state.changes().items():
                held = flatten(new, objects=True)
                tensors = held.tensors().values()
                if held.opaque() or any(
                    t.requires_grad or trial.depends_on_inputs(t) for t in tensors
                ):
                    raise keeps(key)
                run.state[key] = old, _copies(held.leaves)
        return run

    @contextmanager
    def _trial(
        self, piece: Tree, stand_ins: list[Tensor] | None = None, *, retry: bool = True
    ) -> Iterator[Trial]:
        trial = Trial(self._start.state.copied_storages(), piece.leaves)
        self._start.restore()
        with ExitStack() as stack:
            stack.callback(self._start.restore)
            stack.enter_context(self._call.weights.swapped(stand_ins))
            if retry:
                stack.enter_context(Retry(self))
            yield trial
        self._dtypes |= trial.dtypes
        self._unsettled |= trial.reads_data

    def _forward(self, piece: Tree, trial: Trial) -> Any:
        args, kwargs = piece.build()
        with frozen(self._call.batch_norms), trial:
            result = self._call.model(*args, **kwargs)
        after = flatten((args, kwargs)).leaves
        if [*map(id, after.values())] != [*map(id, piece.leaves.values())]:
            raise Unfit("changes a list or a dict that it was given")
        return result


def _copies(leaves: Leaves) -> Leaves:
    """Copy the tensors among ``leaves``. One that stands twice is copied once."""
    made = {id(leaf): leaf.detach().clone() for leaf in leaves.values() if isinstance(leaf, Tensor)}
    return {path: made.get(id(leaf), leaf) for path, leaf in leaves.items()}


def _cropped(tree: Tree, layout: Layout) -> Tree:
    """Halve the long sides of each sample: an image's height and width, a text's length."""
    leaves = dict(tree.leaves)
    for path, batch_dim in layout.dims:
        leaf = leaves[path]
        first = 2 if leaf.ndim > 3 else 0
        sides = [d for d in range(first, leaf.ndim - (leaf.ndim == 3)) if d != batch_dim]
        leaves[path] = leaf[
            tuple(slice(n // 2 if d in sides and n >= 16 else n) for d, n in enumerate(leaf.shape))
        ]
    return Tree(tree.root, leaves)
