"""Who holds the memory of a step, and how much that would be if the step got no help.

The allocator's peak cannot say: failed attempts have raised it, and plans keep it down. So it is
put together from the tensors that rest and from what forwards were measured to hold.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _device
from .. import _torch_private as private
from .._device.accelerator import accelerators, is_capturing
from .._device.sharing import own_overhead
from .._memory.residents import residents
from .._plans.call import modules_of
from .._report.summary import ledger
from .._tree import bytes_in, tensors_in
from .records import Record

_LARGER = 1.1  # an input that is worth another look


@dataclass
class Resting:
    """The bytes that stay from step to step, once all of them have been made."""

    weights: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    present: int = 0  # of these, that exist now
    present_gradients: int = 0
    has_float32: bool = False  # the weights mostly do
    all_weights: int = 0  # also those that are older than a rehearsal, and so outside it

    @classmethod
    def of(cls, models: Iterable[nn.Module], devices: set[torch.device], trains: bool) -> "Resting":
        with private.unobserved():
            modules = [module for model in models for module in modules_of(model)]
            tables = (*map(private.parameters, modules), *map(private.buffers, modules))
            tensors = {id(t): t for table in tables for _, t in table.items() if t is not None}
            trained = {key: t for key, t in tensors.items() if t.requires_grad and t.is_leaf}
            grads = [each.grad for each in trained.values() if each.grad is not None]
            states = []
            for optimizer in list(residents.optimizers):
                with suppress(AttributeError, KeyError, TypeError):  # it may be a user's own
                    states.append(_state_of(optimizer, trained))
            state = [tensor for _, tensors in states for tensor in tensors]
            size, present_gradients = bytes_in(tensors.values()), _device.bytes_on(devices, grads)
            wide = bytes_in(each for each in tensors.values() if each.dtype == torch.float32)
            return cls(
                weights=_device.bytes_on(devices, tensors.values()),
                gradients=bytes_in(trained.values()) if trains else present_gradients,
                optimizer_state=sum(whole for whole, _ in states),
                present=_device.bytes_on(devices, (*tensors.values(), *grads, *state)),
                present_gradients=present_gradients,
                has_float32=2 * wide > size,
                all_weights=size,
            )


def _state_of(optimizer: Any, ours: dict[int, Tensor]) -> tuple[int, list[Tensor]]:
    """Return the size of the state for ``ours`` once it is complete, and what there is of it."""
    weights = [w for group in optimizer.param_groups for w in group["params"] if id(w) in ours]
    states = [[t for t in tensors_in(optimizer.state.get(w, {})) if t.dim()] for w in weights]
    begun = bytes_in(weight for weight, state in zip(weights, states, strict=True) if state)
    tensors = [tensor for state in states for tensor in state]
    # A first step may end halfway, even through one weight's state.
    matrices = ((w, state) for w, state in zip(weights, states, strict=True) if w.dim() > 1)
    copies = max((sum(t.shape == w.shape for t in state) for w, state in matrices), default=0)
    size = bytes_in(weights)
    return max(bytes_in(tensors) * size // (begun or 1), copies * size), tensors


def held_on(devices: set[torch.device]) -> int | None:
    """Return the bytes in this process's tensors, those that overflow included."""
    allocated = _device.allocated(devices)
    return None if allocated is None else allocated + _device.on_host()


class Accounts:
    """Follows one thread's forwards up to their backward, and tells the ledger."""

    def __init__(self) -> None:
        self._models: dict[Record, None] = {}  # those of the step being counted
        self._devices: set[torch.device] = set()
        self._is_counting = False
        self._activations = self._largest = 0.0  # of the calls whose graphs are alive
        self._before = self._after = 0  # held before the first call, and after the last

    def begin_step(self, record: Record, elements: int, held: int | None, inputs: Any) -> None:
        """Do the accounts ever more seldom, to save time, and for each larger input."""
        is_due = record.steps.bit_count() == 1 or elements > _LARGER * record.counted
        if is_due and not self._is_counting and not is_capturing():
            record.counted = max(record.counted, elements)
            self._is_counting, self._models, self._devices = True, {}, set()
            self._activations = self._largest = 0.0
            self._before = (held or 0) - _device.bytes_on(record.devices, inputs)
            self._before -= Resting.of([record.owner()], record.devices, False).present

    def add_call(self, record: Record, elements: int, input_bytes: int, is_training: bool) -> None:
        if not self._is_counting or (model := record.owner()) is None:
            return
        is_new = all(each.owner() is not model for each in self._models)
        if is_new and self._models:  # it was there all along
            self._before -= Resting.of([model], record.devices, False).present
        self._models[record] = None
        self._devices |= record.devices
        before, self._after = self._after, held_on(self._devices) or 0
        if not is_new and 0 < self._after <= before:  # the earlier graph is gone, with no backward
            self._activations = 0
        sizes, largest = record.history.sizes, record.traits.largest * elements
        held = sizes.estimate(elements) if sizes.points else input_bytes + 3 * largest
        if is_new:
            self._tell(self._activations + held, trains=is_training)
        if record.has_graph:
            self._activations, self._largest = self._activations + held, max(self._largest, largest)
        self._is_counting = is_training

    def begin_backward(self) -> None:
        """Add what the loss has saved, and the two gradients that pass through an operation."""
        if self._is_counting:
            loss = max((held_on(self._devices) or 0) - self._after, 0)
            self._tell(self._activations + loss + 2 * max(self._largest, loss), trains=True)
            self._is_counting = False

    def note_optimizer(self) -> None:
        """After its step. On a card it works on all weights at once, in a copy of their size."""
        if self._models and not self._is_counting:
            resting = self._tell(0, trains=True)
            if resting.optimizer_state > resting.gradients and accelerators(self._devices):
                ledger.held({"activations": resting.gradients})
            self._models = {}

    def _tell(self, activations: float, *, trains: bool) -> Resting:
        models = (model for each in self._models if (model := each.owner()) is not None)
        resting = Resting.of(models, self._devices, trains)
        sizes = {"weights": resting.weights or resting.all_weights, "other": self._before}
        ledger.held(vars(resting) | sizes | {"activations": int(activations)})
        if room := _device.room(self._devices):
            ledger.room, ledger.overhead = min(room, ledger.room or room), own_overhead()
        return resting
