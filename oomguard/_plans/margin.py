"""Check, while a forward can still be taken back, that its backward will have room.

Backward can evict what the forward saved, but no single operation can be made smaller. That of a
nonlinearity needs three tensors at once: the saved one, and the gradients that come in and go out.
A deep model saves far more than that, so for it the check does nothing.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _rehearsal
from .. import _torch_private as private
from .._tree import tensors_in

_NONLINEAR = {
    *("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "tanh", "sigmoid"),
    *("_softmax", "_safe_softmax", "_log_softmax"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"),
}
_PRODUCTS = {"mm", "addmm", "bmm", "convolution"}  # need their input and its gradient


class Footprint(private.DispatchMode):
    """Measures a forward: its largest activations, and what it still holds."""

    is_quiet = True

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int | None, weakref.ref[torch.UntypedStorage]] = {}
        self._largest = self._largest_nonlinear = self._largest_factor = 0
        self._reserve = 0  # an RNN's backward needs all of it at once, and a workspace like it

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        read = {private.storage_id(tensor): tensor for tensor in tensors_in((args, kwargs))}
        name = func.overloadpacket.__name__.rstrip("_")
        if name == "_cudnn_rnn":
            self._reserve = max(self._reserve, result[3].nbytes)
        nonlinear = name in _NONLINEAR
        # With frozen weights a product saves nothing of its input.
        saves = name in _PRODUCTS and sum(tensor.requires_grad for tensor in read.values()) > 1
        for key, tensor in read.items():
            if tensor.requires_grad and key in self._made and torch.is_grad_enabled():
                size = min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())
                self._largest = max(self._largest, size)
                self._largest_nonlinear = max(self._largest_nonlinear, size * nonlinear)
                self._largest_factor = max(self._largest_factor, size * saves)
        for tensor in tensors_in(result):
            key = private.storage_id(tensor)
            if key is not None and key not in read:
                self._made[key] = weakref.ref(tensor.untyped_storage())
        return result

    def least_shortfall(self) -> int:
        """Return the bytes that backward is sure to need beyond all that it can evict."""
        return (
            max(3 * self._largest_nonlinear, 2 * self._largest_factor, self._reserve) - self.held()
        )

    def likely_shortfall(self, weights: list[Tensor], *, generous: bool) -> int:
        """Add the gradients and some scratch space. Be ``generous`` if giving way costs nothing."""
        gradients = sum(w.nbytes for w in weights if w.is_leaf and w.grad is None)
        gradients += 2 * self._reserve
        if generous:
            # Each piece makes a weight's gradient anew before adding it to the sum.
            newest = max((weight.nbytes for weight in weights), default=0)
            return gradients + newest + 4 * self._largest - self.held()
        # The first layers have the largest activations, and their own gradients come after.
        tensors = 3 if _rehearsal.active else 4  # a rehearsal does not count scratch space
        return int(0.9 * gradients) + tensors * self._largest_nonlinear - self.held()

    def held(self) -> int:
        return sum(storage.nbytes() for ref in self._made.values() if (storage := ref()))


def claim(size: int, weights: list[Tensor]) -> None:
    """Allocate ``size`` bytes for a moment, on the device that holds the weights."""
    if size > 0 and len({weight.device for weight in weights}) == 1:
        # The step may yet drop its old gradients before backward.
        size -= sum(w.nbytes for w in weights if w.is_leaf and w.grad is not None)
        # In parts, so that a fragmented card is not taken for a full one.
        ballast = [weights[0].new_empty(max(size, 0) // 3, dtype=torch.uint8) for _ in range(3)]
        del ballast
