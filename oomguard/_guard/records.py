"""What has been learned about each model. It outlives the block, and is not kept on the model."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from .. import _device
from .. import _torch_private as private
from .._device.accelerator import Accelerator
from .._plans.call import Call, Traits
from .._plans.overlap import Overlap
from .._plans.planner import History
from .._plans.replay import autocast_settings
from .._plans.split.check import Recipe
from .._report.pace import Pace
from .._tree import Tree, remember
from .._weak import WeakMap
from .leaks import Pile

_MOST_KINDS = 32


class Phase(Enum):
    FORWARD = auto()  # no backward has run
    BACKWARD = auto()  # one has, and the gradients hold its result
    OPTIMIZER = auto()  # the weights are being changed
    CLOSURE = auto()  # the optimizer has gone back to the model, before changing anything
    STEPPED = auto()  # the next model call begins a new step
    NEXT_OPTIMIZER = auto()  # like OPTIMIZER, after STEPPED


@dataclass(eq=False)
class Record:
    """One model, in one mode, on one kind of input."""

    name: str  # of the model
    devices: set[torch.device]
    has_graph: bool
    kind: str = ""  # the same in every process
    owner: Callable[[], Any] = lambda: None  # the model, or the first that a function names
    traits: Traits = field(default_factory=Traits)
    history: History = field(default_factory=History)
    recipe: Recipe = field(default_factory=Recipe)
    pile: Pile = field(default_factory=Pile)
    pace: Pace = field(default_factory=Pace)
    overlap: Overlap = field(default_factory=Overlap)
    announced: set[Hashable] = field(default_factory=set)
    card: Accelerator | None = None
    is_mixed: bool = False  # in its precision
    samples: int | None = None  # in the latest call
    room: int | None = None  # the device's, when a plan last failed
    round: int = -1  # the last one in which it was called
    steps: int = 0  # its rounds, and its calls with no graph
    counted: int = 0  # the elements of the largest input that is in the accounts
    checked_at: int = 0  # the step of its recipe
    for_backward: float = 0.0  # bytes that it needs beside a plan's, for each input element
    latest: tuple[int, ...] = ()  # the elements of the last three inputs
    working_room: float = 0.0  # the share of the card that has been cleared for it
    overflowing_steps: int = 0  # in a row
    fits_the_host: bool = False  # all that it saves could spill

    def forget(self) -> None:
        self.history.forget()
        self.announced = set()


@dataclass
class Model:
    records: dict[Hashable, Record] = field(default_factory=dict)
    # What an earlier process has learned, by kind, until that is first met.
    inherited: dict[str, tuple[History, int | None]] = field(default_factory=dict)


models: WeakMap[Any, Model] = WeakMap()  # for each module that has been called
functions = Model()  # those of `accumulate` and `in_pieces`, which may be made anew for each step


def first_weight(module: nn.Module) -> Tensor | None:
    found, seen = [module], set()
    while found:  # depth first, which soon meets one
        if (each := found.pop()) is not None and id(each) not in seen:
            for _, weight in private.parameters(each).items():
                if weight is not None:
                    return weight  # type: ignore[no-any-return]
            seen.add(id(each))
            found += reversed(list(private.children(each).values()))
    return None


def record_for(target: Any, weight: Tensor | None, arguments: Tree) -> Record:
    """Look it up in a time that does not depend on the model. A function has no ``weight``."""
    # The kind leaves out all sizes, which include the lengths of lists.
    inputs = frozenset(
        (path[:2], leaf.dtype, leaf.dim(), leaf.device, leaf.requires_grad)
        if issubclass(type(leaf), Tensor)
        else (path[:2], type(leaf).__name__)
        for path, leaf in arguments.leaves.items()
    )
    key: Any = inputs, torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cuda", "cpu"))
    if weight is None:
        function = getattr(target.func, "func", target.func)
        model, key = functions, (key, getattr(function, "__code__", type(function)))
    else:
        model = models.get(target) or models.setdefault(target, Model())
        key = key, target.training, weight.dtype, weight.device, weight.requires_grad
    record = model.records.get(key)
    if record is None:
        call = Call(target, (), {}, arguments, Traits())
        has_graph = call.has_graph or (weight is None and torch.is_grad_enabled())
        record = Record(call.name, call.devices, has_graph, card=call.card)
        record.is_mixed = torch.is_autocast_enabled()
        record.traits.keeps_much = any(each.traits.keeps_much for each in model.records.values())
        if weight is not None:
            mode = target.training, call.has_graph, weight.dtype, autocast_settings(call.devices)
            record.kind = " ".join([repr(mode), *sorted({repr(each[:3]) for each in inputs})])
            history, record.room = model.inherited.pop(record.kind, (None, None))
            if history and (_device.room(call.devices) or 0) <= 1.1 * (record.room or math.inf):
                record.history = history  # not on a card that is known to be bigger
    return remember(model.records, key, record, _MOST_KINDS)
