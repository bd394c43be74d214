"""``oomguard demo``: one training run with room, on a small card, and on that card guarded."""

import argparse
import warnings
from contextlib import nullcontext
from typing import Any

from .._sizes import format_size

_SHARE = 0.4  # of the roomy run's peak that the small card has
_STEPS = 20


def add_parser(commands: Any) -> None:
    summary = "train a small model with room, without, and guarded"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # which the demo does not use
    import torch

    from .. import oomguard
    from .._device.accelerator import best_device
    from ._demo_training import Training

    torch.set_num_threads(1)  # a model this small gains nothing from more, and a busy machine loses
    device = best_device()
    print(f"Training a small language model on Python's own documentation, on {device}.")

    print("\n1. With room")
    roomy, peak = _train(Training(device), nullcontext, 2**62)
    limit = int(_SHARE * peak)

    print(f"\n2. On a card of {format_size(limit)}")
    try:
        _train(Training(device), nullcontext, limit)
    except torch.OutOfMemoryError as error:
        print(f"   it dies: {'. '.join(str(error).split('. ')[:2])}.")
    else:
        print("   it fitted, so this machine cannot show a recovery")
        return 1

    print("\n3. On the same card, inside 'with oomguard():'")
    guarded, _ = _train(Training(device), oomguard, limit)

    pairs = zip(roomy, guarded, strict=True)
    difference = max(float((first - second).abs().max()) for first, second in pairs)
    print(f"\nLargest difference between the weights of runs 1 and 3: {difference:.1e} (float32)")
    return 0


def _train(training: Any, guard: Any, limit: int) -> tuple[list[Any], int]:
    """Return the weights, and the peak."""
    from rich.progress import track

    from .._device.limits import device_to_limit

    device, losses = device_to_limit(), []
    device.reset_peak()
    with device.limited(limit):
        for _ in track(range(_STEPS), "  ", transient=True, auto_refresh=False):
            with guard():
                losses.append(training.step())
    print(f"   loss {losses[0]:.4f} -> {losses[-1]:.4f}, peak {format_size(device.peak())}")
    return training.weights(), device.peak()
