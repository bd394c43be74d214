"""Run a batch in pieces, in two passes, as in gradient caching (Gao et al., 2021).

The first pass joins the pieces' results, so the user's loss sees the whole batch. Backward runs
each piece again and sums its gradient into stand-ins for the weights. Autograd gets those sums
once, so the weights' hooks and DDP fire once.

A gradient is linear in the one that arrives. So if the forward returns its own loss, each piece
goes backward at once, for the gradient that arrived last time, and the sum is scaled when the real
one comes. That is only a guess: if the step asks for anything else, the second pass is made.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor

from ... import _device
from ... import _torch_private as private
from ..._errors import Unfit, may_be_the_cut, recognise
from ..._memory.host import finish_copies
from ..._patches import intercept
from ..._tree import Leaves, Path, Tree, bytes_in
from ..call import Call
from ..planner import Plan
from ..replay import Replay, Replays
from ..snapshot import Changes, Snapshot
from ..watch import Watch
from .axes import FAILS
from .check import Recipe, check_effects, compare_changes
from .graph import Graph, forbid_observing, go_backward, groups_of
from .join import Joiner
from .pieces import as_leaves, cut, deliver, run_piece, samples_in
from .totals import Counts, Weighting, nonzero

_LARGE_OUTPUTS = 0.05  # of the card
_MOST_DRIFT = 4  # of the scale in float16: beyond it, small gradients have lost bits
adding_up: set[int] = set()  # the threads whose backward adds to every ``.grad`` that it reaches


class Split:
    """One split call, from its first pass to its last backward. ``run`` is its forward."""

    def __init__(self, call: Call, plan: Plan, recipe: Recipe, run: Any, replays: Replays) -> None:
        self._recipe, self._run, self._replays, self._weights = recipe, run, replays, call.weights
        self._arguments, self._thread = Tree((call.args, call.kwargs)), threading.get_ident()
        self._inputs = self._arguments.take_tensors()
        self._windows = plan.windows(samples_in(self._inputs, recipe.layout) or 0)
        pieces = (self._arguments.build(self._cut(self._inputs, w))[0] for w in self._windows)
        self._joiner = Joiner(recipe.rules, self._windows, call.weigh and call.weigh(pieces))
        self._stand_ins = call.weights.stand_ins() if call.has_graph else []
        self._pieces: list[Replay] = []
        self._kept: tuple[Leaves, Leaves] | None = None  # the last piece's outputs and inputs
        self._input_sums: Leaves = {}
        self.groups: list[set[Path]] = []  # of the outputs that may yet go backward
        # The loss that goes backward at once, and the gradient that it gets for each sample.
        self.early: tuple[Path, Tensor] | None = None
        self._hopes = call.has_graph and recipe.has_loss and not call.traits.reads_outputs
        self._is_plain, self.largest = plan.name == "split", 0  # bytes in one result of a piece

    def _cut(self, inputs: Leaves, window: range) -> Leaves:
        return cut(inputs, self._recipe.layout, window)

    def first_pass(self, call: Call, snapshot: Snapshot) -> Any:
        recipe, samples, runs, ways, is_new = self._recipe, self._windows[-1].stop, [], {}, False
        tracking = (norm for norm in call.batch_norms if norm.running_mean is not None)
        statistics = [each for norm in tracking for each in (norm.running_mean, norm.running_var)]
        means = list(map(torch.zeros_like, statistics))
        try:
            for window in self._windows:
                self._kept = None
                snapshot.restore()  # so that what all pieces change alike counts once
                watch = Watch(call.traits, snapshot.small)
                outcome, changes, graph = self._first_run(window, watch, snapshot)
                runs.append((len(window), changes))
                is_known = {*(watch.sites or ()), *changes} <= recipe.known
                if not is_known or tuple(watch.answers) not in ways:
                    ways[tuple(watch.answers)], is_new = window, is_new or not is_known
                for mean, tensor in zip(means, statistics, strict=True):
                    mean.add_(tensor, alpha=len(window) / samples)
        finally:
            finish_copies()
        if is_new or (len(ways) > 1 and frozenset(ways) not in recipe.known):
            recipe.suspects = list(ways.values())
            raise Unfit("goes another way in its pieces than it did when it was checked")
        for key in compare_changes(runs):
            snapshot.put(key, torch.Size([samples, *changes[key][1:]]))
        for mean, tensor in zip(means, statistics, strict=True):
            tensor.data.copy_(mean)
        joined, twins, self.largest = self._joiner.finish(), self._joiner.twins, watch.largest
        self._outputs = list({p: None for group in self.groups for p in group if p not in twins})
        if self._outputs:
            call.traits.reads_outputs = True  # until a backward says otherwise: none may come
            values = [joined[path] for path in self._outputs]
            results = _Pieces.apply(self, values, *self._inputs.values(), *self._weights.trainable)
            joined |= dict(zip(self._outputs, results, strict=True))
            feeding = graph.feeding.intersection(self._outputs)
            forbid_observing([joined[path] for path in feeding], call)
        return deliver(outcome, joined | {a: joined[b] for a, b in twins.items()}, call.tree)

    def _first_run(
        self, window: range, watch: Watch, snapshot: Snapshot
    ) -> tuple[Tree, Changes, Graph]:
        inputs, counts = as_leaves(self._cut(self._inputs, window)), Counts(watch)
        rules = (rule for rule in self._recipe.rules.values() if isinstance(rule, Weighting))
        watch.sites, replay = set(), Replay(self._replays, snapshot)
        watch.around = {count.site: counts for rule in rules for _, count in rule.kinds if count}
        try:
            outcome = self._call(inputs, watch, self._stand_ins)
        except Exception as error:
            if isinstance(error, Unfit) or recognise(error) or not may_be_the_cut(error):
                raise
            raise Unfit(FAILS) from None  # if the whole batch fails too, that will be seen
        finally:
            watch.around = {}
        check_effects(watch, changes := snapshot.changes())
        outputs = {path: each for path, each in outcome.tensors().items() if each.requires_grad}
        graph = Graph(outputs, (*self._stand_ins, *inputs.values()), watch)
        replay.note(outputs.values(), watch.trace)
        if self._hopes and not self._pieces:
            self._expect_only_the_loss(outputs, graph)
        self._pieces.append(replay)
        self._joiner.add(outcome, counts.found)
        if self.early is None:
            self._kept = outputs, inputs
        elif torch.is_tensor(amount := self._joiner.amount(self.early[0])) or amount:
            loss = outputs[self.early[0]]  # a mean over nothing is NaN, and so is passed over
            with private.without_autocast():
                gradient = self.early[1].to(loss.device).mul(amount)
                go_backward([loss], [gradient.to(loss).view_as(loss)])
            self._add_input_gradients(window, inputs)
        self.groups = groups_of(outputs) if window is self._windows[-1] else []
        finish_copies()  # its rows have left meanwhile
        outcome.take_tensors()
        return outcome, changes, graph

    def _call(self, inputs: Leaves, watch: Watch, weights: list[Tensor]) -> Tree:
        def forward(args: Any, kwargs: Any) -> Any:
            with watch.watching():
                return self._run(args, kwargs, watch)

        with self._weights.swapped(weights):
            return run_piece(forward, self._arguments, inputs)

    def _expect_only_the_loss(self, outputs: Leaves, graph: Graph) -> None:
        size = bytes_in(outputs.values()) * len(self._windows)
        room = (size > 2**20 and _device.room(self._replays.devices)) or math.inf
        self._joiner.to_host = size > _LARGE_OUTPUTS * room  # since nobody may read them
        path = next((path for path, each in outputs.items() if self._is_loss(path, each)), None)
        if self._is_plain and path is not None and graph.is_all_there:
            scale = self._replays.traits.loss_scale
            if scale is None:
                scale = _widened(torch.ones_like(outputs[path])) / self._windows[-1].stop
            self.early = path, scale.where(scale.abs().log2().abs() < 40, 1)

    def _is_loss(self, path: Path, value: Tensor) -> bool:
        return isinstance(self._recipe.rules.get(path), Weighting) and value.numel() == 1

    def backward(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        upstream = {p: g for p, g in zip(self._outputs, gradients, strict=True) if g is not None}
        if not private.backward_keeps_graph():
            self.groups = [each for each in self.groups if each.isdisjoint(upstream)]
        try:
            if not self._scale_early_sums(upstream):
                self._clear_sums()
                with intercept.handling(None):
                    if torch.is_grad_enabled():
                        return self._backward_with_graph(upstream)
                    self._second_pass(upstream)
            sums = [each.grad for each in self._stand_ins]
            for index, weight in enumerate(self._weights.trainable):
                if weight.is_leaf and sums[index] is weight.grad is not None:
                    sums[index] = weight.new_zeros(()).expand_as(weight)  # its hooks must fire
            return [*map(self._input_sums.get, self._inputs), *sums]
        finally:
            self._clear_sums()  # so that autograd may take them without a copy

    def _clear_sums(self) -> None:
        self._input_sums = {}
        for each in self._stand_ins:
            each.grad = None

    def _scale_early_sums(self, upstream: Leaves) -> bool:
        """Learn where the gradient has come in. Say whether the early sums are what it asks for."""
        early, self.early, traits = self.early, None, self._replays.traits
        is_alone = len(upstream) == 1 and self._is_loss(*next(iter(upstream.items())))
        traits.reads_outputs = not is_alone or torch.is_grad_enabled()
        if traits.reads_outputs:
            return False
        ((path, gradient),) = upstream.items()
        traits.loss_scale = _widened(gradient) / nonzero(self._joiner.total(path))
        if early is None or early[0] != path or not self._replays.are_untouched:
            return False
        factor, sums = traits.loss_scale / early[1], [each.grad for each in self._stand_ins]
        found = [each for each in (*self._input_sums.values(), *sums) if each is not None]
        if self._recipe.is_half:  # this waits for the card, as a GradScaler is about to
            dense = [each.coalesce().values() if each.is_sparse else each for each in found]
            peaks = private.norm_of_each([factor, *filter(torch.numel, dense)], math.inf)
            peak = torch.stack([each.to(factor) for each in peaks])
            if not peak.isfinite().all() & (peak[0] <= _MOST_DRIFT):
                return False
        for device, dtype in {(each.device, each.dtype) for each in found}:
            group = [each for each in found if (each.device, each.dtype) == (device, dtype)]
            private.multiply_all(group, factor.to(device, dtype.to_real()))
        return True

    def _second_pass(self, upstream: Leaves) -> None:
        if self._thread in adding_up:  # then add to earlier gradients, which spares a second copy
            for weight, stand_in in zip(self._weights.trainable, self._stand_ins, strict=True):
                earlier = weight.grad if weight.is_leaf and not private.hooks_of(weight) else None
                stand_in.grad = None if earlier is None or earlier.is_sparse else earlier
        for index, window in reversed(list(enumerate(self._windows))):
            (outputs, inputs), self._kept = self._kept or ({}, {}), None
            with self._replays.originals() if not outputs else private.NO_MODE:
                inputs = inputs or as_leaves(self._cut(self._inputs, window))
                outputs = outputs or self._replay(index, inputs, self._stand_ins)
            with self._weights.swapped(self._stand_ins):
                go_backward(*self._roots(index, outputs, upstream))
            self._add_input_gradients(window, inputs)
        self._replays.check()

    def _backward_with_graph(self, upstream: Leaves) -> list[Tensor | None]:
        """Serve ``create_graph=True``. Every piece's graph stays alive."""
        self._kept, roots, shares = None, list[Tensor](), list[Tensor]()
        inputs = {path: each.view_as(each) for path, each in self._inputs.items()}
        weights = [each.view_as(each) for each in self._weights.trainable]
        for index, window in enumerate(self._windows):
            with self._replays.originals():
                outputs = self._replay(index, self._cut(inputs, window), weights)
            found = self._roots(index, outputs, upstream)
            roots, shares = roots + found[0], shares + found[1]
        self._replays.check()
        wanted = [each for each in (*inputs.values(), *weights) if each.requires_grad]
        sums = iter(torch.autograd.grad(roots, wanted, shares, None, True, allow_unused=True))
        return [next(sums) if t.requires_grad else None for t in (*inputs.values(), *weights)]

    def _replay(self, index: int, inputs: Leaves, weights: list[Tensor]) -> Leaves:
        with self._pieces[index].again() as watch:
            outputs = self._call(inputs, watch, weights).tensors()
        self._pieces[index].compare(outputs.values(), watch.trace)
        return {path: each for path, each in outputs.items() if each.requires_grad}

    def _roots(self, index: int, outputs: Leaves, upstream: Leaves) -> tuple[list[Any], list[Any]]:
        shares = {p: self._joiner.share(p, index, g) for p, g in upstream.items() if p in outputs}
        paths = [path for path, share in shares.items() if share is not None]
        return [outputs[path] for path in paths], [shares[path] for path in paths]

    def _add_input_gradients(self, window: range, inputs: Leaves) -> None:
        for path, leaf in inputs.items():
            if leaf.requires_grad and leaf.grad is not None:
                if path not in self._input_sums:
                    self._input_sums[path] = torch.zeros_like(self._inputs[path])
                dim, total = dict(self._recipe.layout).get(path), self._input_sums[path]
                rows = total if dim is None else total.narrow(dim, window.start, len(window))
                rows.add_(leaf.grad)


def _widened(gradient: Tensor) -> Tensor:
    return gradient.reshape(()).to(torch.promote_types(gradient.dtype, torch.float32))


class _Pieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: Split, outputs: list[Tensor], *tensors: Tensor) -> Any:
        ctx.split = split
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if (split := ctx.split) is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        try:
            return None, None, *split.backward(gradients)
        finally:  # the node lives as long as the loss does, often into the next step
            ctx.split = split if split.groups else None
