"""Run a model once on what it is given, recomputing and offloading as a plan says."""

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import _intercept
from .._ambient import eagerly
from .._ops.evict import Graphs, Saved
from .._planner.ladder import WHOLE, Plan
from .recompute import Recompute


def forward(
    model: nn.Module,
    plan: Plan,
    graphs: Graphs,
    avoid: set[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if plan == WHOLE:
        return _intercept.call_plainly(model, args, kwargs)

    def pack(tensor: Tensor) -> Saved:
        graphs.sweep()  # what earlier layers saved has fallen out of use by now
        return graphs.save(tensor)

    handler = Recompute(model, graphs, avoid, plan.offload) if plan.recompute else None
    with ExitStack() as stack:
        # TorchScript's optimised graphs keep their activations where they cannot be moved.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(eagerly())
        stack.enter_context(
            _intercept.handling(handler or (_in_small_steps if plan.offload else None))
        )
        if plan.offload and handler is None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, Saved.get))
        call = _in_small_steps if plan.offload else _intercept.call_plainly
        result = call(model, args, kwargs)
    if handler is not None:
        handler.finish()
    if plan.offload:
        graphs.sweep()
    return result


def _in_small_steps(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an RNN without cuDNN, whose one operation saves all its steps in one block."""
    with torch.backends.cudnn.flags(False) if isinstance(module, nn.RNNBase) else nullcontext():
        return _intercept.call_plainly(module, args, kwargs)
