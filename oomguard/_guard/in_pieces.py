"""Call a function on as much of a batch at a time as fits."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .. import _device
from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.accelerator import accelerators_in_use
from .._errors import Failure, Unfit
from .._memory.host import allow
from .._options import checked
from .._patches import intercept
from .._plans.call import Traits
from .._plans.planner import WHOLE, Choices, Plan, ladder
from .._plans.reach import Reach
from .._plans.snapshot import Snapshot
from .._plans.watch import Watch
from .._report.summary import ledger
from .._tree import Tree
from .block import oomguard
from .failure import explaining
from .records import record_for
from .recover import recover
from .scope import current_step, inherited
from .signals import interruptibly
from .step import Step

_R = TypeVar("_R")


def in_pieces(fn: Callable[..., _R], *batch: Any, **options: Any) -> list[_R]:
    """Call ``fn(*piece)`` on pieces of ``batch`` as large as fit, and return the results in order.

    A piece that runs out of memory is called again in smaller pieces, so ``fn`` should do nothing
    that must happen only once. The size that fitted is remembered for the next call.

    Args:
        fn: Work that is no single model call, such as ``generate`` or a pipeline.
        batch: Tensors, NumPy arrays, lists of samples, and dicts of these. Anything else, such as
            a number, goes to every piece as it is.
        options: As for `oomguard`. Inside another guard, its options are the defaults.
    """
    dim = checked(options := inherited(options)).batch_dim or 0
    if not callable(fn):
        raise TypeError(f"fn must be a function of the batch, not {type(fn).__name__}")
    lengths = {length for each in batch for length in _lengths(each, dim)}
    if not lengths:
        raise TypeError("in_pieces() needs a tensor, an array or a list to cut: in_pieces(fn, x)")
    if len(lengths) > 1:
        raise ValueError(
            f"the parts of the batch have different lengths: {sorted(lengths)}. Let fn find what "
            "all samples share by itself, as in: in_pieces(lambda x: fn(x, shared), x)"
        )
    (samples,) = lengths
    if not samples:
        return []
    with oomguard(**options):
        return _Calls(current_step(), fn, batch, samples, dim).run()


class _Calls:
    """The pieces that are yet to run, as work for the loop in `recover`."""

    place = "in_pieces"

    def __init__(self, step: Step, fn: Any, batch: tuple[Any, ...], samples: int, dim: int) -> None:
        self._step, self._fn, self._batch, self._samples, self._dim = step, fn, batch, samples, dim
        first = Tree((self._cut(range(1)), {}))
        self.elements = samples * max(sum(map(_size, first.leaves.values())), 1)
        record = self.record = record_for(partial(fn), None, first)
        record.name, record.samples, record.has_graph = "fn", samples, False
        record.devices |= {card.device for card in accelerators_in_use()}
        sizes = step.options.micro_batch, step.options.min_micro_batch
        self._plans = ladder(Choices.of(samples, *sizes))
        self._results: list[Any] = []
        self._done = 0  # samples
        self._undo: Callable[[], str | None] = lambda: "has begun its models' steps"

    def run(self) -> list[Any]:
        step, record = self._step, self.record
        ledger.clock.begin_step(record.card, self.elements, True)
        step.count_step(record)
        with explaining(step, self.place, record):
            plan, _, failure = interruptibly(recover, step, self)
        if plan != WHOLE or failure:
            step.reporter.announce(record, plan, self.place, failure)
        step.reporter.ran(plan, record, training=False)
        return self._results

    def choose(self, tried: list[Plan]) -> Plan | None:
        return self.record.history.choose(self._plans, self.elements, tried)

    def attempt(self, plan: Plan) -> None:
        while left := self._samples - self._done:
            count = -(-left // plan.largest_piece(self._samples))
            window = range(self._done, self._done + -(-left // count))
            piece = self._batch if len(window) == self._samples else self._cut(window)
            if plan == self._plans[-1]:  # the models' own plans and the fallback are what is left
                self._undo = lambda: "does not fit, even on the smallest piece"
                self._results.append(self._fn(*piece))
            else:
                self._results.append(self._call(piece))
            self._done = window.stop
        self.record.history.ran(plan, self.elements)

    def _call(self, piece: tuple[Any, ...]) -> Any:
        """The user has agreed to a second call, so state that no snapshot holds is no obstacle."""
        snapshot, before = None, _marks(piece)
        with suppress(Unfit), private.without_function_modes():
            snapshot = Snapshot(Reach([self._fn]))
        watch = Watch(Traits(), snapshot.small if snapshot else (), partial(allow, fallback.ANY))

        def undo() -> str | None:
            if snapshot is not None:
                snapshot.restore()
            _device.free_cache()
            return watch.lasting or (None if _marks(piece) == before else "has changed its batch")

        traits, self._undo = self.record.traits, undo
        is_known = traits.is_watched and not traits.runs_once
        allow(fallback.CARD_ONLY)
        with intercept.handling(None), private.NO_MODE if is_known else watch.watching():
            result = self._fn(*piece)
        traits.is_watched, traits.runs_once = True, watch.lasting
        allow(fallback.ANY)
        return result

    def take_back(self, failure: Failure | None) -> str | None:
        reason = self._undo()
        return reason and f"fn {reason}, so it cannot be called again."

    def evidence(self) -> list[str]:
        return []

    def _cut(self, window: range) -> tuple[Any, ...]:
        part = slice(window.start, window.stop)
        return tuple(_cut(each, part, self._dim) for each in self._batch)


def _marks(piece: Any) -> list[int | None]:
    """Return numbers that change when a piece is edited. NumPy's arrays count no edits."""
    tree = Tree(piece)
    arrays = (each for each in tree.leaves.values() if type(each).__name__ == "ndarray")
    sums = [zlib.crc32(each.tobytes()) for each in arrays]
    return [*private.edit_marks(list(tree.tensors().values())), *sums]


def _lengths(value: Any, dim: int) -> Iterator[int]:
    if isinstance(value, Mapping) or _is_record(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(item, dim)
    elif isinstance(value, list | tuple):
        yield len(value)
    elif getattr(value, "ndim", 0):
        yield value.shape[dim if dim < value.ndim else 0]


def _cut(value: Any, part: slice, dim: int) -> Any:
    if isinstance(value, Mapping):
        piece: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, item in value.items():
            piece[key] = _cut(item, part, dim)
        return piece
    if _is_record(value):
        return value._make(_cut(item, part, dim) for item in value)
    if getattr(value, "ndim", 0) > dim > 0:
        return value[(slice(None),) * dim + (part,)]
    return value[part] if any(True for _ in _lengths(value, dim)) else value


def _is_record(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _size(leaf: Any) -> int:
    """Count the elements of an array. Texts differ too much for the first to speak for all."""
    return math.prod(leaf.shape) if hasattr(type(leaf), "shape") else 1
