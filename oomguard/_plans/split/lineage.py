"""Follow the samples of a batch through a forward, operator by operator, and stop where they mix.

This goes by structure, so it also finds mixing that today's values hide behind a zero or a clamp.
Each storage that depends on the batch has a label: `Rows` while its samples lie apart, and `Total`
once they have been summed up. A view needs no rule, because its strides say where its samples are.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ... import _torch_private as private
from ..._errors import Unfit
from ..._memory.offload import is_activation, is_plain
from ..._tree import tensors_in
from ..._weak import WeakMap, WeakSet
from ..watch import Watch
from .axes import MIXES, REDUCED, Given, Operator, check_values, operator_of, with_fixed_draws
from .totals import Counts, Term, Total, total_after

OWN_BACKWARD = "has a backward of its own, which cannot be looked into"
_UNCHECKED = Total()  # what has come out of code that the user vouches for
_COMPARED = 2**16  # values of each sample


class Rows(NamedTuple):
    """The element at offset ``i`` of the storage belongs to sample ``i // period % samples``."""

    period: int
    samples: int
    is_picked: bool = False  # by a mask, so that these "samples" are some of the real ones' rows


class Axis(NamedTuple):
    """Where the samples are in one tensor: each has ``inner`` entries in a row along ``dim``."""

    dim: int
    inner: int
    samples: int
    is_picked: bool = False


class Lineage(private.DispatchMode):
    """Raises `Unfit`. It also fixes the random draws, so that the values of two runs compare."""

    def __init__(self, watch: Watch, has_graph: bool) -> None:
        super().__init__()
        self._watch, self._has_graph, self._counts = watch, has_graph, Counts(watch)
        self._labels: WeakMap[UntypedStorage, Rows | Total] = WeakMap()
        self._made: WeakMap[UntypedStorage, str] = WeakMap()  # by which operator
        self._counted: WeakSet[UntypedStorage] = WeakSet()
        self.saved = self.draws = 0  # the bytes that autograd would keep, and random numbers
        self.scalars: dict[Hashable, list[Any]] = defaultdict(list)  # that each line computes with
        self.values: dict[Hashable, Tensor] = {}  # of results, and of what is summed, by sample
        self.dtypes: set[torch.dtype] = set()
        self.has_batch_norm = self.is_vouched_for = False

    def label_of(self, tensor: Tensor) -> Axis | Total | None:
        """Raises `Unfit` for a view that takes only some of the samples."""
        label = self._labels.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if not isinstance(label, Rows):
            return label  # type: ignore[no-any-return]
        period, samples, is_picked = label
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            covers = size > 1 and stride and size * stride % (period * samples) == 0
            if covers and period % stride == 0 and tensor.storage_offset() // period % samples == 0:
                return Axis(dim, period // stride, samples, is_picked)
        self._refuse(MIXES)
        return _UNCHECKED

    def label(self, tensor: Tensor, axis: Axis) -> None:
        rows = Rows(axis.inner * tensor.stride(axis.dim), *axis[2:])
        if self._labels.setdefault(tensor.untyped_storage(), rows) != rows:
            raise Unfit(MIXES)

    def keep_values(self, key: Hashable, tensor: Tensor, axis: Axis, samples: int) -> None:
        rows = tensor.detach().unflatten(axis.dim, (-1, samples, axis.inner))
        rows = rows.movedim(axis.dim + 1, 0)
        while rows[0].numel() > _COMPARED:
            longest = max(range(1, rows.dim()), key=rows.size)
            rows = rows[(slice(None),) * longest + (slice(None, None, 3),)]
        self.values[key] = rows.to("cpu", copy=True)

    def pack(self, tensor: Tensor) -> None:
        """A saved-tensor hook that keeps nothing, so that a trial's graph takes no room."""
        with private.unobserved():
            storage = tensor.untyped_storage() if is_activation(tensor) else None
            if storage is not None and storage in self._labels and storage not in self._counted:
                self._counted.add(storage)
                self.saved += len(storage)

    def hand_out(self, storage: UntypedStorage) -> None:
        if storage in self._labels:
            self._refuse("hands its batch to code outside PyTorch, which cannot be looked into")

    def _refuse(self, reason: str) -> None:
        if not self.is_vouched_for:
            raise Unfit(reason)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (result := self.decomposed(func, args, kwargs)) is not NotImplemented:
            return result
        known, given = operator_of(func), private.named_arguments(func, args, kwargs)
        if known.name == "lift_fresh" and args[0].numel() == 1:
            self.scalars[self._watch.site].append(args[0].item())
        if known.is_view:
            return func(*args, **kwargs)
        operands = [(name, each) for name, value in given.items() for each in tensors_in(value)]
        labels = {id(t): each for _, t in operands if known.reads and (each := self.label_of(t))}
        if labels and known.rule is None:
            self._refuse(f"uses {known.name}, which is not known to keep samples apart")
        if labels and self._has_graph and private.inside_function_forward():
            # Reentrant checkpointing is the one custom Function whose backward is known.
            codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
            files = (code.co_filename for code in codes if code.co_varnames[:1] == ("ctx",))
            if any("checkpoint" not in file for file in files):
                raise Unfit(OWN_BACKWARD)
        check_values(known.name, given)
        result, draws = with_fixed_draws(func, given)
        read = {private.storage_id(each) for _, each in operands}
        # cuDNN's RNN draws a seed for its dropout, and hands its weights back.
        self.draws += draws * (known.name != "random" or not self._watch.is_in_cudnn)
        results = list(filter(is_plain, tensors_in(result)))
        results = [each for each in results if known.writes or private.storage_id(each) not in read]
        for tensor in results:
            self.dtypes.add(tensor.dtype)
            if private.storage_id(tensor) not in read:
                source = self._maker(args[0]) if known.name == "_to_copy" else None
                self._made[tensor.untyped_storage()] = source or known.name
            elif labels and not (self._maker(tensor) or tensor.untyped_storage() in self._labels):
                raise Unfit("keeps something from each batch in a buffer")
        if known.name != "arange" and not any(type(each) is Total for each in labels.values()):
            numbers = (given.get(name) for name in private.scalar_arguments(func))
            self.scalars[self._watch.site] += [n for n in numbers if type(n) in (int, float)]
        count = self._counts.note(func, args, result)
        try:
            if any(each is _UNCHECKED for each in labels.values()):
                self._mark(results, _UNCHECKED)
            elif labels:
                self._follow(known, given, operands, labels, results, count)
        except Unfit as objection:
            self._refuse(str(objection))
            self._mark(results, _UNCHECKED)
        return result

    def _follow(
        self, known: Operator, given: Given, operands: Any, labels: Any, results: Any, count: Any
    ) -> None:
        totals = {key: label for key, label in labels.items() if type(label) is Total}
        if not results:  # a bool goes to an "if", and the watch notes that
            if known.name == "_local_scalar_dense" and given["self"].dtype is not torch.bool:
                raise Unfit("reads a number out of its batch")
            return None
        if totals and len(totals) < len(labels):
            raise Unfit(f"{MIXES}, through a statistic")
        if totals:
            for name, other in operands:  # what passes for a constant may have counted the samples
                if id(other) not in labels and (known.name, name) != ("copy", "self"):
                    self.scalars[self._watch.site] += other.flatten()[:_COMPARED].tolist()
            return self._mark(results, total_after(known.name, given, totals, results[0]))
        if known.rule is None or given.get("scale_grad_by_freq"):
            raise Unfit(MIXES)
        found = [(name, each, labels[id(each)]) for name, each in operands if id(each) in labels]
        _, operand, axis = found[0]
        size, rule, result = operand.shape[axis.dim], known.rule, results[0]
        given = given | {"is_range": self._is_range, "has_samples": lambda t: id(t) in labels}
        places = {a._replace(dim=rule(given, name, t, a.dim, result)) for name, t, a in found}
        if len(places) > 1:
            raise Unfit(MIXES)
        axis, source = places.pop(), axis
        for name, other in operands:  # what does not depend on the samples must be alike for all
            is_exempt = id(other) in labels or known.name == "copy" and name == "self"
            is_exempt |= name == "indices" and self._is_range(other, size)
            for dim in () if is_exempt else range(other.dim()):
                with suppress(Unfit):
                    is_aligned = other.shape[dim] == size and other.stride(dim)
                    if is_aligned and rule(given, name, other, dim, result) == axis.dim:
                        size *= bool((other == other.narrow(dim, 0, 1)).all())
        if not size:
            raise Unfit("treats a sample by its place in the batch")
        is_batch_norm = "batch_norm" in known.name and axis.dim != 1
        self.has_batch_norm |= is_batch_norm and given.get("training", False)
        if axis.dim is REDUCED or (known.is_loss and given.get("reduction", 1)):
            return self._sum_up(known, given, operand, source, results, count)
        if known.name == "index" and any(
            i.dtype is torch.bool and result.shape[axis.dim] != size
            for i in tensors_in(given["indices"])
        ):
            size = result.shape[axis.dim]  # a mask has picked some rows
            axis = Axis(axis.dim, 1, size, True)
        for number, tensor in enumerate(results):
            dim = tensor.dim() - 2 if "rnn" in known.name and number else axis.dim
            if 0 <= dim < tensor.dim() and tensor.shape[dim] == size > 1:
                self.label(tensor, axis._replace(dim=dim))
            elif number == 0:
                raise Unfit(MIXES)
            else:  # such as a norm's statistics, which only its backward reads
                self._mark([tensor], Total())

    def _sum_up(
        self, known: Operator, given: Given, operand: Tensor, axis: Axis, results: Any, count: Any
    ) -> None:
        self._mark(results, Total())
        if known.name in ("sum", "mean", "dot") or known.is_loss:
            is_mean = known.name == "mean" or (known.is_loss and given.get("reduction", 1) == 1)
            is_counted = is_mean and (axis.is_picked or "ignore_index" in given)
            factor = results[0].numel() / operand.numel() if is_mean and not is_counted else 1.0
            may_count = known.name == "sum" and not (operand.requires_grad and self._has_graph)
            term = Term(factor, count if is_counted else None)
            self._mark(results[:1], Total((term,), count if may_count else None))
            if count and not axis.is_picked:
                self.keep_values(count, operand, axis, axis.samples)

    def _maker(self, tensor: Tensor) -> str | None:
        return self._made.get(tensor.untyped_storage()) if is_plain(tensor) else None  # type: ignore[no-any-return]

    def _is_range(self, index: Tensor, size: int) -> bool:
        """Say whether ``index`` counts up to ``size``, and does so whatever the data is."""
        is_made = self._maker(index) == "arange" and not private.version(index)
        return is_made and size in index.shape and index.flatten().tolist() == [*range(size)]

    def _mark(self, tensors: list[Tensor], total: Total) -> None:
        for tensor in tensors:
            before = self._labels.get(storage := tensor.untyped_storage())
            if isinstance(before, Rows) and total is not _UNCHECKED:
                raise Unfit(MIXES)
            if tensor.nbytes < len(storage) and before:  # one of several losses in a vector
                total = Total(before.terms + total.terms if before.terms and total.terms else ())
            self._labels[storage] = total
