"""The guard's recomputing and offloading, beside the parts that PyTorch has for them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from . import card, jobs
from .pairing import Row, Timed, median
from .training import Training, alone

_TIMED = 6


def _checkpointed(training: Training, **options: Any) -> Timed:
    for block in training.model.modules():
        if type(block).__name__ == "Bottleneck":
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
    return training.timed(training.plain)


def _selective(training: Training) -> Timed:
    kept = [torch.ops.aten.convolution.default]
    return _checkpointed(training, context_fn=partial(create_selective_checkpoint_contexts, kept))


def _on_cpu(training: Training) -> Timed:
    def step() -> None:
        with save_on_cpu(pin_memory=True):
            training.plain()

    return training.timed(step)


def _running_once(training: Training) -> Timed:
    """An iterator cannot be put back, so the guard may only offload."""
    calls = itertools.count()

    def count(*_: object) -> None:
        next(calls)

    training.model.register_forward_hook(count)
    return training.timed(training.plain)


_WAYS: dict[str, tuple[Callable[[Training], Timed] | None, bool]] = {  # and whether it is guarded
    "the guard's recompute": (None, True),
    "checkpoint, on each block": (_checkpointed, False),
    "the same, keeping convolutions": (_selective, False),
    "the guard's offload": (_running_once, True),
    "save_on_cpu": (_on_cpu, False),
}


def beside_pytorchs() -> Iterator[Row]:
    """way | ResNet-50's time over the plain step: in 85% | 50% | 30% of its peak"""
    if not card.ON_GPU:
        yield ("needs a card, or else: python -m softcard benchmarks parts",)
        return
    plain, peak = alone(jobs.resnet50, 2 + _TIMED)
    for name, (way, guarded) in _WAYS.items():
        cells: list[object] = []
        for share in (0.85, 0.5, 0.3):
            cells.append("dies")
            with suppress(torch.OutOfMemoryError):
                steps = _TIMED + (12 if guarded else 2)
                times = alone(jobs.resnet50, steps, int(share * peak), way, guarded=guarded)[0]
                cells[-1] = median([a / b for a, b in zip(times[-_TIMED:], plain[2:], strict=True)])
        yield name, *cells
