"""Join the results of the pieces into the whole batch's, and share its gradient out again."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import _fallback as fallback
from ..._errors import Unfit
from ..._memory.host import Copy, pinned
from ..._tree import Leaves, Path, Tree
from .lineage import Axis
from .pieces import are_alike
from .totals import Amount, Found, Weighting

_WORTH_THE_BUS = 2**20  # bytes
_DIFFERS = "returns results whose shape depends on the samples"


class Joiner:
    """Takes the pieces' results in order. Raises `Unfit` for one that breaks the ``rules``.

    ``given`` is the user's own word on what each piece's loss is a mean over.
    """

    def __init__(self, rules: Leaves, windows: list[range], given: list[float] | None) -> None:
        self._rules, self._windows, self._given = rules, windows, given
        self._leaves: Leaves = {}
        self._counts: list[Found] = []
        self._weights: dict[Path, list[Amount]] = {}
        self._outline: Any = None
        self.twins: dict[Path, Path] = {}  # leaves that are the same tensor as an earlier one
        self.to_host = False  # large results

    def add(self, outcome: Tree, counts: Found) -> None:
        window, first = self._windows[len(self._counts)], dict[int, Path]()
        self._counts.append(counts)
        pairs = ((path, first.setdefault(id(t), path)) for path, t in outcome.tensors().items())
        self.twins = {path: earlier for path, earlier in pairs if earlier != path}
        self._outline = self._outline or (self.twins, {*outcome.leaves, *self._rules})
        if self._outline != (self.twins, {*outcome.leaves}):
            raise Unfit(_DIFFERS)
        for path in outcome.leaves.keys() - self.twins:
            rule, leaf = self._rules.get(path), outcome.leaves[path]
            leaf = leaf.detach() if isinstance(leaf, Tensor) else leaf
            if isinstance(rule, Axis):
                self._add_rows(path, rule, window, leaf)
            elif isinstance(rule, Weighting):
                self._leaves.setdefault(path, []).append(leaf)
            elif not are_alike(self._leaves.setdefault(path, leaf), leaf):
                raise Unfit("returns a value that depends on the whole batch")

    def amount(self, path: Path) -> Amount:
        """Return what the latest piece's loss is a mean over."""
        index = len(self._counts) - 1
        if self._given:
            return self._given[index]
        return self._rules[path].amount(len(self._windows[index]), self._counts[index:])

    def total(self, path: Path) -> Amount:
        samples = self._windows[-1].stop
        return sum(self._given) if self._given else self._rules[path].amount(samples, self._counts)

    def finish(self) -> Leaves:
        """Return the joined leaves, detached, and without the twins."""
        leaves, self._leaves, sizes = self._leaves, {}, [*map(len, self._windows)]
        given = self._given and [each / (sum(self._given) or 1) for each in self._given]
        for path, rule in self._rules.items():
            if isinstance(rule, Weighting) and path in leaves:
                weights = self._weights[path] = given or rule.weights(sizes, self._counts)
                values, leaves[path] = leaves[path], torch.zeros_like(leaves[path][0])
                for value, weight in zip(values, weights, strict=True):
                    if (part := _times(value, weight)) is not None:
                        leaves[path] += part
                    elif not given and value.isinf().any():  # it has a sum, but nothing counted
                        raise Unfit("divides by a count that is 0 in some piece")
        return leaves

    def share(self, path: Path, index: int, gradient: Tensor) -> Tensor | None:
        """Return the part of a joined leaf's gradient that goes to piece ``index``, if any does."""
        rule = self._rules.get(path)
        if rule is None:
            return gradient if index == len(self._windows) - 1 else None
        if isinstance(rule, Axis):
            return _rows(gradient, rule, self._windows[index])
        return _times(gradient, self._weights[path][index])

    def _add_rows(self, path: Path, axis: Axis, window: range, leaf: Tensor) -> None:
        if path not in self._leaves and leaf.dim() > axis.dim:
            self._leaves[path] = self._room_for(leaf, axis)
        target = _rows(self._leaves[path], axis, window) if path in self._leaves else None
        if target is None or target.shape != leaf.shape:
            raise Unfit(_DIFFERS)
        if self.to_host and leaf.is_cuda and fallback.holds(target.untyped_storage()):
            Copy(target, leaf, leaves=True)
        else:
            target.copy_(leaf)

    def _room_for(self, leaf: Tensor, axis: Axis) -> Tensor:
        shape, order = list(leaf.shape), list(range(leaf.dim()))
        shape[axis.dim] = self._windows[-1].stop * axis.inner
        if not leaf.is_contiguous():  # keep the order in memory: the user may call view() on it
            order.sort(key=leaf.stride, reverse=True)
        size = math.prod(shape) * leaf.itemsize
        held = pinned(leaf.device, size) if self.to_host and size >= _WORTH_THE_BUS else None
        if held is None:
            return torch.empty_permuted(shape, order, dtype=leaf.dtype, device=leaf.device)
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        return leaf.new_empty(0).set_(held.untyped_storage(), 0, shape, strides)


def _rows(tensor: Tensor, axis: Axis, window: range) -> Tensor:
    return tensor.narrow(axis.dim, window.start * axis.inner, len(window) * axis.inner)


def _times(tensor: Tensor, weight: Amount) -> Tensor | None:
    """An empty piece's mean is NaN, and NaN times nothing would still be NaN."""
    if isinstance(weight, Tensor):
        weight = weight.to(tensor.device)
        return tensor.mul(weight).where(weight != 0, 0).to(tensor.dtype)
    return None if not weight else tensor if weight == 1 else tensor.mul(weight)
