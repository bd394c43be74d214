"""Run the whole batch, and keep only a share of what it saves for backward.

No line of the model runs again. Backward replays single operations, the cheapest first: norms and
activations before convolutions and matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _intercept
from .._ambient import coarsest, eagerly
from .._ops.evict import Graphs
from .._tape.shedding import Shedding
from .._tape.values import Replays
from .call import Call
from .compare import close, tolerance_for, unrepeatable


def forward(
    call: Call, graphs: Graphs, keep: float, expected: float, on_refusal: Callable[[], None]
) -> tuple[Any, int]:
    """Return the result, and all the bytes that it would have saved. ``expected`` guesses them."""
    name, formats = call.name, coarsest(call.devices)

    def agree(again: Tensor, first: Tensor) -> bool:
        return torch.equal(again, first) or close(again, first, tolerance_for(first.dtype, formats))

    def refusal() -> Exception:
        on_refusal()
        return unrepeatable(name)

    shedding = Shedding(Replays(graphs, agree, refusal), keep, expected)
    # TorchScript's optimised graphs keep their activations where they cannot be seen.
    with torch.jit.optimized_execution(False), eagerly(), shedding.running():  # type: ignore[attr-defined]
        result = _intercept.call_plainly(call.model, call.args, call.kwargs)
    return result, shedding.total
