"""Run a model once on what it is given, recomputing and offloading as a plan says."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _intercept
from .._ops.evict import Graphs, Saved
from .._planner import Plan
from .recompute import Recompute


def forward(
    model: nn.Module,
    plan: Plan,
    graphs: Graphs,
    avoid: set[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if plan.recompute:
        handler = Recompute(model, graphs, avoid, plan.offload)
        with _intercept.handling(handler):
            result = _intercept.call_plainly(model, args, kwargs)
        handler.finish()
    elif plan.offload:

        def pack(tensor: Tensor) -> Saved:
            graphs.sweep()  # what earlier layers saved has fallen out of use by now
            return graphs.save(tensor)

        with torch.autograd.graph.saved_tensors_hooks(pack, Saved.get):
            result = _intercept.call_plainly(model, args, kwargs)
    else:
        return _intercept.call_plainly(model, args, kwargs)
    if plan.offload:
        graphs.sweep()
    return result
