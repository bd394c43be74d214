"""Gradient accumulation, with the size of the pieces and their weights found for you."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._device.sharing import rank
from .._memory.offload import walk
from .._options import checked
from .block import oomguard
from .scope import current_step, inherited


def accumulate(
    loss_fn: Callable[..., Tensor],
    *batch: Any,
    scaler: Any = None,
    weight: Callable[..., float | Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """Add the gradient of ``loss_fn(*batch)`` to the parameters, in as many pieces as it takes.

    The batch is cut only if the structure of ``loss_fn`` shows that its pieces add up. Any other
    loss, such as one that compares samples, runs once, and its models are recovered as in a block.

    Args:
        loss_fn: Takes a piece of each argument in ``batch`` and returns its loss.
        scaler: A ``GradScaler`` to scale the backward with.
        weight: Takes a piece and returns what its loss is a mean over. With it, the loss is cut
            on your word. A piece of weight 0 adds nothing.
        options: As for `oomguard`. Inside another guard, its options are the defaults.

    Returns:
        The whole batch's loss, detached.
    """
    checked(options := inherited(options))
    for name, function in (("loss_fn", loss_fn), ("weight", loss_fn if weight is None else weight)):
        if not callable(function):
            found = type(function).__name__
            raise TypeError(f"{name} must be a function of the batch, not {found}")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
    if not batch:
        raise TypeError("accumulate() needs the batch: accumulate(loss_fn, inputs, targets)")
    with oomguard(**options):
        total = None if weight is None else _weigh(weight, batch)
        weigh = None if weight is None else partial(_weights, weight, total or 0.0)
        loss = current_step().call(partial(loss_fn), None, batch, {}, weigh)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shape = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss_fn must return a tensor with one element, not {shape}")
        with ExitStack() as stack:
            # A mean over nothing is NaN, and so is its gradient. But other ranks wait for ours.
            for node in walk([loss]) if total == 0 else ():
                if hasattr(node, "variable"):
                    stack.enter_context(node.variable.register_hook(torch.zeros_like))
            if total != 0 or rank() is not None:
                (loss if scaler is None else scaler.scale(loss)).backward()
        return torch.zeros_like(loss.detach()) if total == 0 else loss.detach()


def _weigh(weight: Callable[..., Any], piece: Any) -> float:
    found = float(weight(*piece))
    if not 0 <= found < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {found}")
    return found


def _weights(weight: Callable[..., Any], total: float, pieces: Any) -> list[float]:
    found = [_weigh(weight, each) for each in pieces]
    if abs(sum(found) - total) > 1e-5 * total:
        raise ValueError(
            f"weight must add up: the pieces give {sum(found)} and the whole batch {total}"
        )
    return found
