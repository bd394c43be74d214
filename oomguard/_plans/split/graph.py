"""What the graph of a piece shows, and the one request that a split cannot serve.

If one output is computed from another, what flows back between them stays inside each piece. So a
hook on the earlier one, ``retain_grad`` or ``autograd.grad`` would see only part of its gradient.
"""

import weakref
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch_private as private
from ..._errors import Unfit, guard_error
from ..._memory.offload import walk
from ..._tree import Path
from ..._weak import WeakMap
from ..call import Call, Traits
from ..watch import Watch
from .lineage import OWN_BACKWARD

_STRANGER = "uses a tensor that needs a gradient and is neither its argument nor its weight"
_OBSERVED = "has one output computed from another, and the step asks for its gradient"
_feeding: WeakMap[Any, tuple[str, Traits, list[Any]]] = WeakMap()  # by the node of a split


class Graph:
    """Raises `Unfit` unless backward would reach only the ``known`` leaves, by known formulas."""

    def __init__(self, outputs: dict[Path, Tensor], known: Iterable[Tensor], watch: Watch) -> None:
        nodes = list(walk(outputs.values()))
        kinds = dict(zip(map(type, nodes), nodes, strict=True))
        in_python = {kind.__name__ for kind, node in kinds.items() if private.is_python_node(node)}
        if in_python - {"CheckpointFunctionBackward"}:
            raise Unfit(OWN_BACKWARD)
        self.is_all_there = not in_python  # reentrant checkpointing makes the rest in backward
        allowed, returned = set(map(id, known)), set(map(id, outputs.values()))
        reached = [node.variable for node in nodes if hasattr(node, "variable")]
        for leaf in reached + [each for each in outputs.values() if each.is_leaf]:
            # Nobody can read the gradient of a leaf that the forward has made for itself.
            is_visible = id(leaf) in returned or isinstance(leaf, nn.Parameter)
            if id(leaf) not in allowed and (is_visible or not watch.has_made(leaf)):
                raise Unfit(_STRANGER)
        edges = set(chain.from_iterable(node.next_functions for node in nodes if len(outputs) > 1))
        self.feeding = {p for p, out in outputs.items() if (out.grad_fn, out.output_nr) in edges}


def groups_of(outputs: dict[Path, Tensor]) -> list[set[Path]]:
    """Return, for each output, those whose backward frees something that its own needs."""
    saving = dict.fromkeys(outputs, set[Any]())
    for path, output in outputs.items() if len(outputs) > 1 else ():
        saving[path] = {node for node in walk([output]) if private.saved_names(type(node))}
    return [{p, *(q for q in saving if nodes & saving[q])} for p, nodes in saving.items()]


def go_backward(roots: list[Tensor], gradients: list[Tensor]) -> None:
    """Run it on this thread, so that a failure leaves its tasks in one queue."""
    with torch.autograd.set_multithreading_enabled(False):
        try:
            torch.autograd.backward(roots, gradients)
        except RuntimeError:
            private.drop_failed_backward(torch.device("cpu"))
            raise


def forbid_observing(outputs: list[Tensor], call: Call) -> None:
    """``outputs`` are those of one split from which others were computed."""
    with private.without_function_modes():
        found = [(weakref.ref(t), t.output_nr, private.hooks_of(t, make=True)) for t in outputs]
        if found:
            _feeding[outputs[0].grad_fn] = call.name, call.traits, found


def check_unobserved(inputs: Iterable[Any]) -> None:
    """Call it before any backward, with the tensors or edges whose gradients that asks for."""
    for node, (name, traits, outputs) in _feeding.items():
        with private.without_function_modes():
            edges = [(t.grad_fn if isinstance(t, Tensor) else t.node, t.output_nr) for t in inputs]
            for reference, number, hooks in outputs:
                if hooks or (node, number) in edges or getattr(reference(), "retains_grad", False):
                    _feeding.discard(node)
                    traits.never_split = _OBSERVED
                    raise guard_error(
                        None,
                        f"{name} {_OBSERVED}. That gradient cannot be had from a split batch.",
                        "The weights are unchanged. Later steps will use another plan: run this "
                        "one again.",
                    )
