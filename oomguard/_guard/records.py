"""What has been learned about each model. It outlives the block, and is not kept on the model."""

import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _device
from .. import _torch_private as private
from .._ambient import autocast_settings
from .._growth import Growth
from .._planner.history import History, Learned
from .._plans.call import Call
from .._plans.probe import Verdict
from .._spill import cap
from .._tree import Tree

_T = TypeVar("_T")
_MOST_KINDS = 32
_MOST_VERDICTS = 8


@dataclass(eq=False)
class Record:
    """One model, in one mode, on one kind of input."""

    name: str  # of the kind, the same in every process
    history: History = field(default_factory=History)
    room: int | None = None  # the device's, when a plan last failed
    round: int = -1  # the last one in which it was called
    steps: int = 0
    lifts: int = field(default_factory=lambda: cap.lifts)
    trainable: int = 0  # weights, at the last call
    watched: bool = False  # a forward has been seen from end to end
    runs_once: str | None = None  # what the forward does that must not be repeated
    leaks: bool = False
    growth: Growth = field(default_factory=Growth)
    growth_per_step: int = 0
    takes_hooks: bool = True  # saved-tensor hooks, which recompute and offload need
    replays: bool = True  # its single operations give the same result again
    shortfall: tuple[int, int] = (0, 1)  # of backward after a whole forward, and at which load
    # What each kind of backward adds to the memory in use, if that can be told, and at which load.
    rises: dict[Hashable, tuple[int | None, int]] = field(default_factory=dict)
    tried_freeing: bool = False
    unsafe_blocks: set[int] = field(default_factory=set)
    announced: set[Hashable] = field(default_factory=set)
    samples: int | None = None
    _verdicts: dict[Hashable, tuple[Verdict, int, int]] = field(default_factory=dict)

    def verdict(self, call: Call, settings: Hashable) -> Verdict | None:
        """Return the verdict on splitting, unless it is old or was reached on a smaller batch."""
        verdict, since, checked = self._verdicts.get(settings, (None, 0, 0))
        if verdict is None or self.steps - since > verdict.lasts:
            return None
        if verdict.recipe is None:
            # Where no batch was found, there may have been one sample only.
            return verdict if verdict.found_batch or call.load <= checked else None
        samples = verdict.recipe.layout.size(call.tree)
        return verdict if samples is not None and samples <= checked else None

    def keep_verdict(self, call: Call, settings: Hashable, verdict: Verdict) -> None:
        checked = (verdict.recipe.layout.size(call.tree) or 0) if verdict.recipe else call.load
        remember(self._verdicts, settings, (verdict, self.steps, checked), _MOST_VERDICTS)

    def refuse_replaying(self) -> None:
        self.replays = False

    def refuse_splitting(self, settings: Hashable, reason: str) -> None:
        self._verdicts[settings] = Verdict(reason=reason, lasts=sys.maxsize), self.steps, 0


class Inherited(NamedTuple):
    """What an earlier process learned about one kind of input."""

    learned: Learned
    room: int | None


@dataclass
class Model:
    records: dict[Hashable, Record] = field(default_factory=dict)
    inherited: dict[str, Inherited] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    keeps_much: bool = False  # each forward leaves large tensors on it


_models = WeakIdKeyDictionary()


def record_for(call: Call) -> Record:
    model = known(call.model)
    dtype = call.weights.all[0].dtype
    mode = call.model.training, call.has_graph, dtype, autocast_settings(call.devices)
    inputs = kind_of(call.tree)
    kind = mode, frozenset(call.devices), inputs
    record = model.records.get(kind)
    if record is None:
        record = Record(" ".join([repr(mode), *sorted(map(repr, inputs))]))
        learned, record.room = model.inherited.pop(record.name, (None, None))
        if learned and (_device.room(call.devices) or 0) <= 1.1 * (record.room or math.inf):
            record.history.learned = learned  # not on a card that is known to be bigger
    if record.lifts != cap.lifts:  # what failed under the cap says nothing without it
        record.lifts, record.history = cap.lifts, History()
    return remember(model.records, kind, record, _MOST_KINDS)


def first_time(model: nn.Module, reason: str) -> bool:
    """Say whether the user has yet to be warned of ``reason``, and assume that they now will be."""
    warned = known(model).warned
    new = reason not in warned
    warned.add(reason)
    return new


def kind_of(tree: Tree) -> frozenset[Hashable]:
    """Describe some arguments without their sizes, which include the lengths of lists."""
    return frozenset(
        (path[:2], leaf.dtype, leaf.dim())
        if issubclass(type(leaf), Tensor)
        else (path[:2], type(leaf).__name__)
        for path, leaf in tree.leaves.items()
    )


def settings_of(call: Call) -> Hashable:
    """Describe the switches that could change whether a model mixes its samples."""
    own = [(p, _switch(leaf)) for p, leaf in call.tree.leaves.items() if len(p) == 2]
    flags = [
        (
            *(value for value in vars(m).values() if type(value) is bool),
            *map(len, private.forward_hooks(m)),
        )
        for m in call.modules
    ]
    needs_grad = [tensor.requires_grad for tensor in call.weights.all]
    return tuple(own), tuple(flags), tuple(needs_grad), any(t.requires_grad for t in call.inputs)


def _switch(value: Any) -> Hashable:
    if issubclass(type(value), int | float):
        return value == 0, value == 1
    return value if issubclass(type(value), str) else None


def known(model: nn.Module) -> Model:
    if model not in _models:
        _models[model] = Model()
    found: Model = _models[model]
    return found


def peek(model: nn.Module) -> Model | None:
    found: Model | None = _models.get(model)
    return found


def remember(table: dict[Any, _T], key: Any, value: _T, most: int) -> _T:
    """Store ``value`` as the newest entry, and forget the oldest if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value
