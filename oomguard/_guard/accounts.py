"""Measure the peak that the steps would have had with no help, for the summary.

That is the allocator's peak, what has spilled, and what plans have spared meanwhile. It is measured
in steps 1, 2, 4, 8 and so on, and for each larger input.
"""

from typing import Any

import torch

from .. import _device
from .. import _fallback as fallback
from .._device.accelerator import accelerators_in_use
from .._device.sharing import own_overhead
from .._memory.residents import STATE, residents
from .._plans.planner import WHOLE, Plan
from .._report.summary import ledger
from .._tree import Tree, bytes_in
from .records import Record

_COUNTED = {2**power for power in (0, 1, *range(4, 64, 4))}  # steps
_MOST_CALLS = 8  # of one model, before a backward


def is_due(step: int) -> bool:
    """Say whether a step that has room is timed, and what it holds is read."""
    return step <= 32 or not step % 64


class Accounts:
    """Follows one thread's forwards up to their backward."""

    def __init__(self) -> None:
        self.is_on = self.has_parts = False  # in this step. Parts take longer to count.
        self._devices: set[torch.device] = set()
        self._spared = 0.0  # bytes, by the plans of the calls whose graphs are alive
        self._before = 0  # bytes held before the latest call
        if ledger.peak_before is None:
            ledger.peak_before = _device.peak(card.device for card in accelerators_in_use())

    def begin_call(self, record: Record, elements: int, held: int) -> None:
        self.has_parts = record.pile.steps in _COUNTED and record.pile.calls <= _MOST_CALLS
        is_due = record.pile.steps.bit_count() == 1 or elements > 1.05 * record.counted
        self.is_on = is_due and record.pile.calls <= _MOST_CALLS
        record.counted = max(record.counted, elements * self.is_on)
        if held <= self._before:  # the earlier graph is gone, with no backward
            self._spared = 0
        self._before, self._devices = held, self._devices | record.devices

    def end_call(self, record: Record, plan: Plan, elements: int, result: Any) -> None:
        self.count()
        held, sizes = _device.held(self._devices), record.history.sizes
        if not self._spared and record.pile.calls == 1:
            ledger.sizes["other"] = record.pile.size
        if plan == WHOLE and held is not None and _device.peak(self._devices) != ledger.peak_before:
            return
        outputs = Tree(result).tensors().values()
        saved = sizes.estimate(elements) * bool(sizes.points)
        spared = max(self._before + saved + bytes_in(outputs) - (held or 0), 0)
        resting = sum(ledger.sizes.values()) if held is None else held  # nothing counts a plain CPU
        # An operation has two more tensors in hand: its gradients, or with no graph its own.
        self._note(resting + spared + 2 * record.traits.largest * elements)
        if record.has_graph and plan != WHOLE:
            self._spared += spared
            for each in _device.holding(self._devices):
                each.reset_peak()
            for node in {each.grad_fn for each in outputs if each.grad_fn}:
                node.register_prehook(self._enter_model)

    def _enter_model(self, *_: object) -> None:
        """From here on, backward frees what was saved."""
        if self._spared:
            self.note_peak()
        self._spared = 0

    def count(self, *, has_stepped: bool = False) -> None:
        if self.has_parts and (has_stepped or not residents.optimizers or not ledger.peak):
            self._count_parts()
        if self.is_on:
            self.note_peak()

    def _count_parts(self) -> None:
        found, sizes = residents.sizes(self._devices), ledger.sizes
        ledger.peak += max(found[STATE] - sizes["optimizer_state"], 0)  # later steps begin with it
        for kind, size in found.items():
            sizes[kind.replace(" ", "_")] = max(sizes[kind.replace(" ", "_")], size)
        if room := _device.room(self._devices):
            ledger.room, ledger.overhead = min(room, ledger.room or room), own_overhead()

    def note_peak(self, on_host: int = 0) -> None:
        devices = self._devices or {card.device for card in accelerators_in_use()}
        on_host = max(on_host, fallback.state.overflowed_peak)
        peak = min(_device.peak(devices), on_host and _device.room(devices) or 2**62)
        if on_host or peak != ledger.peak_before:
            self._note(peak + on_host)

    def _note(self, held: float) -> None:
        ledger.peak = max(ledger.peak, int(held + self._spared))
