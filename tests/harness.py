"""Run a step with and without the guard, on a card of any size, and compare everything."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from oomguard import oomguard

import smallcard
from parts import build
from smallcard import card


@dataclass
class Measured:
    outcome: dict
    kept: int  # bytes that the step leaves behind: gradients and optimizer state
    peak: int
    allocations: int
    refusals: int
    tolerance: float

    def room(self, share):
        """Bytes for all that must stay, and for ``share`` of the activations."""
        return self.kept + int(share * (self.peak - self.kept))


def settle():
    """Free what earlier runs left. A failed backward's queued work waits for the next backward."""
    with torch.inference_mode(False):
        torch.ones((), requires_grad=True).neg().backward()
    gc.collect()


def measure(make, guard=nullcontext, card_state=nullcontext):
    step = build(make)
    settle()
    before, requests, refusals = card.live, card.requests, card.refusals
    smallcard.reset_peak()
    with card_state(), guard():
        returned = step.body()
    counts = card.requests - requests, card.refusals - refusals
    sizes = card.live - before, card.peak - before
    return Measured(step.outcome(returned), *sizes, *counts, step.tolerance)


def room(size):
    """Leave ``size`` bytes free from now on."""
    return smallcard.capacity(card.live + size)


def squeezed(make, share, **options):
    """Run guarded in ``share`` of the activation memory, where the unguarded step must die."""
    expected = measure(make)
    try:
        measure(make, card_state=lambda: room(expected.room(share)))
    except RuntimeError as error:
        assert "CUDA out of memory" in str(error)
    else:
        raise AssertionError("the unguarded step fits")
    found = measure(make, lambda: oomguard(**options), lambda: room(expected.room(share)))
    assert found.refusals > 0
    return found, expected


def peak_of(work):
    """Return the bytes that ``work`` needs at most, beyond what it leaves behind."""
    settle()
    smallcard.reset_peak()
    work()
    return card.peak - card.live
