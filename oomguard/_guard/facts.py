"""Gather, once a step has failed for good, what the diagnosis needs to know of this process."""

import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _device, _host, _ranks
from .. import _torch_private as private
from .._diagnosis import Facts
from .._tree import tensors_in


def gather(
    models: list[nn.Module], optimizers: list[Any], *, has_graph: bool, growth: int
) -> Facts:
    devices, host = _device.in_use(), _host.available()
    weights = {id(weight): weight for model in models for weight in model.parameters()}
    trainable = [weight for weight in weights.values() if weight.requires_grad] if has_graph else []
    crowded = next(((d, who) for d in devices if (who := _device.neighbours(d))), None)
    return Facts(
        guarded=True,
        windows=os.name == "nt",
        torch_version=tuple(map(int, torch.__version__.split(".")[:2])),
        holders=crowded and crowded[1],
        freer_card=crowded and _device.freer_card(crowded[0]),
        host_available=host,
        host_is_short=host is not None and host < 2 * _host.SPARE,
        room=_device.room(devices),
        weights=_size(weights.values()),
        gradients=_size(trainable),
        optimizer_state=sum(_state_size(each, weights) for each in optimizers),
        keeps_graph_in_eval=has_graph and bool(models) and not any(m.training for m in models),
        held_by_traceback=_held_by_traceback(weights.values()),
        ranks_share_card_0=_ranks.strays_onto_card_0(devices),
        growth_per_step=growth,
    )


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.itemsize for t in tensors if not nn.parameter.is_lazy(t))


def _state_size(optimizer: Any, ours: dict[int, Any]) -> int:
    """Return the state's size for ``ours`` once it is complete: a first step may end halfway."""
    groups = optimizer.param_groups
    weights = [w for group in groups for w in group["params"] if w.requires_grad and id(w) in ours]
    states = (tensors_in(optimizer.state.get(weight, {})) for weight in weights)
    copies = max((sum(tensor.dim() > 0 for tensor in state) for state in states), default=0)
    return copies * _size(weights)


def _held_by_traceback(weights: Iterable[Tensor]) -> int:
    """Return the bytes in the locals of the last error's frames, which a notebook keeps."""
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    inner = [frame for frame in frames if frame.f_locals is not frame.f_globals]
    found = (v for frame in inner for v in frame.f_locals.values() if isinstance(v, Tensor))
    held = {private.storage_id(tensor): tensor for tensor in found}
    for weight in weights:
        held.pop(private.storage_id(weight), None)
    return _size(held.values())
