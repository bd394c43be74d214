"""What piles up between model calls: how much, who holds it, and the line that has made it."""

import gc
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _device
from .. import _torch_private as private
from .._device.sharing import loaded
from .._diagnosis.advice import Holder, fix, trainer_in_use
from .._diagnosis.growth import Growth
from .._errors import user_frame
from .._memory.host import why_no_spill
from .._memory.offload import is_plain, saved_bytes
from .._memory.residents import WEIGHTS, residents
from .._sizes import format_size
from .._tree import tensors_in
from .._weak import WeakMap

_COSTLY = 0.25  # of the device


class Pile:
    """All that exists as one model is called, but for its batch and the `residents`."""

    def __init__(self) -> None:
        self.size = self.steps = self.calls = 0  # the calls are those since the last backward
        self.growth, self.to_trace, self.line = Growth(), 0, ""
        self._resting = self._least = self._most = self._costly_calls = 0
        self._lines: WeakMap[UntypedStorage, str] = WeakMap()
        self._alive: Counter[str] = Counter()  # bytes by line, after the last traced step
        self._is_told = False

    def measure(self, held: int, inputs: list[Tensor], devices: set[torch.device]) -> None:
        """Counting the residents takes as long as the model is large, so it waits for a reason."""
        held -= _device.bytes_on(devices, inputs)
        if not 0.99 * self._least <= held <= 1.01 * self._most:
            self._least, self._most = min(self._least or held, held), max(self._most, held)
            self._resting = sum(residents.sizes(devices).values())
        self.size = max(held - self._resting, 0)

    def news_of_growth(self, record: Any, elements: int) -> str | None:
        """Take a step's first call. Word a leak, once."""
        self.growth.add(self.steps, self.size, elements)
        if self.to_trace:
            self._look()
        elif self.steps == 1 and why_no_spill(record.devices):  # a leak may soon end the run
            self.to_trace = 3
        if self._is_told or not (rate := self.growth.per_step):
            return None
        room = _device.room(record.devices) or 0
        free = max(room - self._resting - self.size, 0)
        if not (self.line or self.to_trace) and self.growth.is_leak(room, free, early=2):
            self.to_trace = 2
        if not self.growth.is_leak(room, free) or self.to_trace:
            return None
        self._is_told, left = True, free // rate + 1
        outlook = f"will fill the device within {left} step{'s' * (left > 1)}"
        return (
            f"memory held between steps keeps growing, by {format_size(rate)} a step, and "
            f"{'is filling the host' if _device.on_host() else outlook}. "
            f"{self._made_at()}{self.holder(record, is_growing=True).fixes[0]}"
        )

    def news_of_cost(self, record: Any) -> str | None:
        """Take a call that needs help. Word, once, a pile that is much of the reason."""
        is_settled = self._costly_calls >= 2 or self._is_told or self.growth.per_step
        if is_settled or self.size < _COSTLY * self._most:
            return None
        least = _COSTLY * (_device.room(record.devices) or 2**62)
        self._costly_calls += self.size > least
        if self._costly_calls < 2 or (found := self.holder(record)).size < least:
            return None
        held = f"{format_size(found.size)} goes to {found.name}, which slows each step."
        return " ".join(filter(None, (held, found.note, found.fixes[0])))

    def holder(self, record: Any, unwound: Any = None, *, is_growing: bool = False) -> Holder:
        """Look at every tensor that there is, and name what most of the pile is made of."""
        devices, model, rate = record.devices, record.owner(), self.growth.per_step
        size, most = self.size, (self.growth.size if is_growing else self.size) / 2
        known = residents.tensors()
        others, stale = _beside(known, gc.get_objects()), _beside(known, _locals_of_last_error())
        with private.unobserved():
            shapes = {each.shape for each in known[WEIGHTS] if each.dim() > 1}
            copies = _device.bytes_on(devices, (each for each in others if each.shape in shapes))
        if (in_frames := _device.bytes_on(devices, stale) + saved_bytes(stale, ())) > most:
            change, name, note = "traceback", "the last error's traceback", ""
            size = max(size, in_frames)  # the error may have come since the pile was measured
        elif (self.calls > 1 or rate) and saved_bytes(others, ()) > most:
            change = "graphs" if getattr(model, "training", True) else "no_grad"
            name = "the graphs of earlier calls"
            note = f"They are made at {user_frame(unwound)[1]}."
        elif rate and self.growth.size > most:
            change = "leak" if record.has_graph else "leak, no graph"
            name = "what earlier steps left"
            note = f"What steps leave grew by {format_size(rate)} a step. {self._made_at()}"
        elif copies > most:
            change, name = "copies", "a second copy of the weights"
            note = f"It may be what was loaded at {loaded.line}." if loaded.line else ""
        else:  # libraries' workspaces are part of the pile too, and are nobody's tensors
            change, name, note = "before", "tensors from before the step", ""
            size = min(size, _device.bytes_on(devices, others))
        return Holder(size, name, [fix(trainer_in_use(model, unwound), change)], note.strip())

    def _made_at(self) -> str:
        return f"The tensors that stay were made at {self.line}. " if self.line else ""

    def note(self, made: Any, given: Any) -> None:
        """Put the tensors in ``made`` down to the line that is running, unless they were given."""
        with private.without_function_modes():
            known = {private.storage_id(each) for each in tensors_in(given)} | {None}
            for each in tensors_in(made):
                if private.storage_id(each) not in known:
                    self._lines.setdefault(each.untyped_storage(), user_frame()[1])

    def _look(self) -> None:
        """A variable of the loop holds as much in one step as in the next. A leak holds more."""
        before, self._alive, self.to_trace = self._alive, Counter(), self.to_trace - 1
        for storage, line in self._lines.items():
            self._alive[line] += len(storage)
        gains = (line for line, _ in (self._alive - before).most_common() if line in before)
        self.line = next(gains, self.line)
        if not self.to_trace:
            self._lines, self._alive = WeakMap(), Counter()
            self.line = self.line or user_frame()[1] * bool(self.growth.per_step)


def _beside(known: dict[str, list[Tensor]], values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among ``values`` that share no storage with the ``known`` ones."""
    with private.unobserved():
        storages = {private.storage_id(each) for kind in known.values() for each in kind}
        found = (each for each in values if issubclass(type(each), Tensor) and is_plain(each))
        return [each for each in found if private.storage_id(each) not in storages]


def _locals_of_last_error() -> Iterator[Any]:
    """Reading ``f_locals`` would leave a copy of them on the frame, which nothing clears."""
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        for value in gc.get_referents(frame):
            yield from value if type(value) in (list, tuple) else [value]
