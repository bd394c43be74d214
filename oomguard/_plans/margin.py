"""Check, while a forward can still be taken back, that its backward will have room.

Backward can evict what the forward saved, but no single operation can be made smaller. Each
needs about three tensors at once: a saved one, and the gradients that come in and go out.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._tree import tensors_in


class Footprint(private.DispatchMode):
    """Measures a forward: its largest activation, and what it still holds."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int | None, weakref.ref[torch.UntypedStorage]] = {}
        self._largest = 0

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        read = {private.storage_id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        for key, tensor in read.items():
            if tensor.requires_grad and key in self._made:
                size = min(tensor.nbytes, tensor.untyped_storage().nbytes())
                self._largest = max(self._largest, size)
        for tensor in tensors_in(result):
            key = private.storage_id(tensor)
            if key is not None and key not in read:
                self._made[key] = weakref.ref(tensor.untyped_storage())
        return result

    def claim_room(self, weights: list[Tensor], *, generous: bool) -> None:
        """Allocate for a moment what backward will need beyond what it can evict.

        The plain figure is the least that it can need. ``generous`` is for a plan that we are
        free not to use.
        """
        held = sum(storage.nbytes() for ref in self._made.values() if (storage := ref()))
        gradients = sum(weight.nbytes for weight in weights if weight.grad is None)
        need = gradients + 4 * self._largest if generous else max(gradients, 3 * self._largest)
        devices = {weight.device for weight in weights}
        if need > held and len(devices) == 1:
            # In parts, so that a fragmented card is not taken for a full one.
            parts = [(need - held) // 8] * 8
            ballast = [weights[0].new_empty(part, dtype=torch.uint8) for part in parts]
            del ballast
