"""May this call be split? Decided by trials that leave nothing behind.

Two samples, and then the whole batch, go through `Lineage`, which shows by structure that they stay
apart. Comparing the two runs shows what depends on the size of the batch. Their values are compared
too, in case a rule is wrong. The whole batch may spill, because a forward may take a branch for it
that it takes for no piece. Where even that fails, as many samples as fit stand in for it.
"""

import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ... import _device
from ... import _fallback as fallback
from ..._device.generators import is_generator
from ..._errors import Unfit, may_be_the_cut, recognise
from ..._memory.host import allow
from ..._memory.offload import is_plain
from ..._patches import intercept
from ..._patches.addresses import watching_pointers
from ..._tree import Path, Tree
from ..call import Call, forward_of
from ..replay import differs, eagerly, tolerance
from ..snapshot import MISSING, Changes, Start
from ..watch import Watch
from .axes import FAILS, MIXES
from .lineage import OWN_BACKWARD, Axis, Lineage
from .pieces import Layout, are_alike, as_leaves, is_bare, layouts, run_piece, samples_in
from .totals import NO_SUM, Total, Weighting

NO_BATCH = "has no batch of several samples in its arguments"
NO_ROOM = "could not be checked, because three samples do not fit"
_SEEDING = {"manual_seed", "manual_seed_all", "set_rng_state", "fork_rng"}


@dataclass
class Recipe:
    """How to split one model on one kind of input, or why not."""

    reason: str | None = None  # with a layout: why splitting is approximate
    layout: Layout = ()
    rules: dict[Path, Axis | Weighting] = field(default_factory=dict)  # others are alike in all
    smallest: int = 1  # samples
    checked: int = 0  # samples that the batch had
    saved: int = 0  # bytes that the whole of that batch would save
    is_half: bool = False  # it computes in float16, whose range is narrow
    # It holds while the pieces run only these lines, change only these places, and differ in their
    # answers to "if" only in these ways.
    known: set[Hashable] = field(default_factory=set)
    suspects: list[range] = field(default_factory=list)  # pieces that have done otherwise

    @property
    def has_loss(self) -> bool:
        return any(isinstance(rule, Weighting) for rule in self.rules.values())


class _Trial(NamedTuple):
    lineage: Lineage
    watch: Watch
    labels: dict[Path, Any]  # of the results
    changes: Changes


def check(call: Call, start: Start, batch_dim: int | None, old: Recipe) -> Recipe:
    """Return a new recipe, which has looked into the ``old`` one's suspects."""
    if not all(is_bare(each) and is_plain(each) for each in call.inputs):
        return Recipe("is given a tensor that carries more than its values")
    if any(type(each) not in (Tensor, nn.Parameter) for each in call.weights.trainable):
        return Recipe("has weights of a tensor subclass")
    if not _SEEDING.isdisjoint(start.snapshot.reach.names):
        return Recipe("seeds its random numbers, and so would draw the same in every piece")
    reasons = []
    with warnings.catch_warnings(), eagerly():
        warnings.simplefilter("ignore")
        for layout in layouts(call.tree.tensors(), batch_dim):
            try:
                return _Check(call, start, layout).run(old)
            except Unfit as objection:
                reasons.append(str(objection))
            if call.traits.runs_once or reasons[-1] in (NO_ROOM, OWN_BACKWARD):
                return Recipe(reasons[-1])
    # A layout that the model accepted says more than one that made it fail.
    return Recipe(next((each for each in reasons if each != FAILS), (reasons or [NO_BATCH])[0]))


class _Check:
    def __init__(self, call: Call, start: Start, layout: Layout) -> None:
        self._call, self._start = call, start
        self._recipe = Recipe(None, layout, checked=samples_in(call.tree.tensors(), layout) or 0)

    def run(self, old: Recipe) -> Recipe:
        recipe, few, size = self._recipe, self._try([-2, -1]), max(self._recipe.checked, 3)
        many = self._try_if_it_fits([*range(-size, 0)], may_spill=True)
        while many is None:
            if size == 3:
                raise Unfit(NO_ROOM)
            size = max(size // 2, 3)
            many = self._try_if_it_fits([*range(-size, 0)], may_spill=size < 6)
        compare_changes([(2, few.changes), (size, many.changes)])
        self._find_rules(few, many, size / 2)
        recipe.saved = many.lineage.saved * recipe.checked // size
        recipe.is_half = torch.float16 in many.lineage.dtypes
        if many.lineage.has_batch_norm:
            reason = "has BatchNorm layers, which see only one piece at a time"
            recipe.reason, recipe.smallest = reason, 2
        self._compare(few, many, size - 2)
        with suppress(Unfit):  # many a forward breaks on one sample alone, by a stray squeeze()
            smallest, recipe.smallest = recipe.smallest, 2
            self._compare(self._try([-1]), many, size - 1)
            recipe.smallest = smallest
        if old.suspects and old.layout == recipe.layout:
            # Pieces that have gone different ways must give the same apart as they do together.
            samples = [each for window in old.suspects for each in window]
            together, answers = self._try([*samples, -1]), set()
            for window in old.suspects:
                self._compare(piece := self._try([*window]), together, samples.index(window[0]))
                answers.add(tuple(piece.watch.answers))
            recipe.known |= {*old.known, frozenset(answers)}
        return recipe

    def _find_rules(self, few: _Trial, many: _Trial, ratio: float) -> None:
        small, large, rules = few.lineage, many.lineage, self._recipe.rules
        if large.has_batch_norm and not self._call.batch_norms:
            raise Unfit(MIXES)
        if small.draws * ratio != large.draws:
            raise Unfit("shares one random draw among the samples of a batch")
        if any(large.scalars.get(site, found) != found for site, found in small.scalars.items()):
            raise Unfit("computes with the size of its batch")
        for path in few.labels | many.labels:
            label, other = few.labels.get(path), many.labels.get(path)
            if type(label) is type(other) is Total:
                rules[path] = Weighting() if self._call.weigh else Weighting.of(label, other, ratio)
            elif type(label) is type(other) is Axis and label[:2] == other[:2]:
                rules[path] = label
            elif label or other:
                raise Unfit(NO_SUM)
        if not rules:
            raise Unfit("returns the same for every part of the batch")

    def _compare(self, piece: _Trial, whole: _Trial, at: int) -> None:
        allowed, values = tolerance(self._call, whole.lineage.dtypes), whole.lineage.values
        for key, found in piece.lineage.values.items() if self._recipe.reason is None else ():
            expected = values.get(key, found[:0])[at : at + len(found)]
            if expected.shape != found.shape or differs(expected, found, allowed):
                raise Unfit("gives a sample another result in a smaller batch")

    def _try(self, samples: list[int]) -> _Trial:
        if (trial := self._try_if_it_fits(samples, may_spill=True)) is None:
            raise Unfit(NO_ROOM)
        return trial

    def _try_if_it_fits(self, samples: list[int], *, may_spill: bool) -> _Trial | None:
        try:
            allow(fallback.ANY if may_spill else fallback.CARD_ONLY)
            return self._run([each % self._recipe.checked for each in samples])
        except Exception as error:
            if not (recognise(error) or may_be_the_cut(error)):
                raise
            reason = str(error) if type(error) is Unfit else None if recognise(error) else FAILS
        finally:
            allow(fallback.ANY)
            self._start.restore()
        if reason:
            raise Unfit(reason)  # out here, where the trial's tensors are gone
        _device.free_cache()
        return None

    def _run(self, samples: list[int]) -> _Trial:
        """One sample has no axis to follow, so its results are taken by the rules."""
        call, snapshot, piece = self._call, self._start.snapshot, self._call.tree.tensors()
        watch = Watch(call.traits, snapshot.small)
        watch.sites, lineage = {None}, Lineage(watch, call.has_graph)
        for path, dim in self._recipe.layout:
            rows = piece[path].detach()[(slice(None),) * dim + (samples,)].contiguous()
            piece[path] = rows.requires_grad_(piece[path].requires_grad)
            if len(samples) > 1:
                lineage.label(rows, Axis(dim, 1, len(samples)))

        def call_module(module: nn.Module, args: Any, kwargs: Any) -> Any:
            """The user may vouch for the loss, but not for the models in it."""
            before = lineage.is_vouched_for
            lineage.is_vouched_for &= next(module.parameters(), None) is None
            result = intercept.call_plainly(module, args, kwargs)
            lineage.is_vouched_for = before
            return result

        def forward(args: Any, kwargs: Any) -> Any:
            hooks = saved_tensors_hooks(lineage.pack, _no_backward)
            with hooks, watching_pointers(lineage.hand_out), watch.watching(), lineage:
                return forward_of(call.target)(args, kwargs)

        lineage.is_vouched_for = bool(call.weigh)
        handling = intercept.handling(call_module if call.weigh else None)
        with call.weights.swapped(call.weights.stand_ins()), handling:
            results = run_piece(forward, call.tree, as_leaves(piece)).tensors()
        trial = _Trial(lineage, watch, {}, snapshot.changes())
        check_effects(watch, trial.changes, lineage.label_of)
        if self._start.random.has_drawn_outside_torch():
            raise Unfit("draws random numbers from a generator other than PyTorch's")
        for path, tensor in results.items():
            label = lineage.label_of(tensor) if samples[1:] else self._recipe.rules.get(path)
            trial.labels[path] = label
            if isinstance(label, Axis):
                is_whole = tensor.shape[label.dim :][:1] == (label.inner * len(samples),)
                if label.is_picked or not is_whole:
                    raise Unfit("returns results whose shape depends on the samples")
                lineage.keep_values(path, tensor, label, len(samples))
        self._recipe.known |= {*watch.sites, *trial.changes}
        return trial


def _no_backward(packed: None) -> Tensor:
    raise Unfit("runs a backward inside its forward")


def check_effects(watch: Watch, changes: Changes, is_of_batch: Any = lambda tensor: False) -> None:
    """Raise `Unfit` if a piece has left, or has taken, something that the whole batch would not."""
    if watch.doubts:
        raise Unfit(watch.doubts[0])
    for key, value in changes.items():
        if is_generator(value):
            raise Unfit("draws random numbers from a generator of its own")
        kept = Tree(value, objects=True).tensors().values()
        if any(each.requires_grad or is_of_batch(each) for each in kept):
            raise _keeps(key)


def compare_changes(runs: list[tuple[int, Changes]]) -> list[Any]:
    """Raise `Unfit` unless runs on these numbers of samples have changed the model alike.

    Return the places where each has left the shape of its batch, as the cache of YOLO's head does.
    """
    shapes = []
    for key in {key: None for _, changes in runs for key in changes}:
        values = [(samples, changes.get(key, MISSING)) for samples, changes in runs]
        first, *others = (Tree(value, objects=True).leaves for _, value in values)
        if all(type(value) is torch.Size and value[:1] == (n,) for n, value in values):
            shapes.append(key)
        elif not all(
            [*o] == [*first] and all(are_alike(first[p], o[p]) for p in o) for o in others
        ):
            raise _keeps(key)
    return shapes


def _keeps(key: tuple[int, Any]) -> Unfit:
    place = ascii(key[1]) if type(key[1]) is str else "a list, a dict or an array"
    return Unfit(f"keeps something from each batch in {place}")
