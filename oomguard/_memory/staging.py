"""Copy a module's weights in from host memory ahead of its product, in forward and in backward.

A product reads its operands many times, so across the bus it is far slower than the copy. Only
functions that are known to read alone get a copy, so no write can be lost, and the module is not
touched. Autograd saves the way back to the original in place of the copy.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn

from .. import _fallback as fallback
from .. import _torch_private as private
from .host import if_it_fits
from .offload import Saved, is_plain, sources

_PRODUCTS = {
    *(F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, F.multi_head_attention_forward),
    *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d, torch.einsum, Tensor.__matmul__),
    *(getattr(home, name) for home in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm")),
}
_WORTH_A_COPY = 2**16  # bytes


def call_staged(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Call any module. One with a matrix of its own gets operands that overflow copied in."""
    own = [each for _, each in private.parameters(module).items() if type(each) is nn.Parameter]
    if not own:
        return call(module, *args, **kwargs)
    with private.without_function_modes():
        is_due = any(each.dim() > 1 for each in own) and any(map(_is_worth_a_copy, (*own, *args)))
    if not is_due or private.is_transforming() or _Staging in map(type, private.function_modes()):
        return call(module, *args, **kwargs)
    with _Staging():
        return call(module, *args, **kwargs)


class _Staging(private.FunctionMode):
    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The check before a split would lose track of the samples in a copy that it cannot see.
        if func not in _PRODUCTS or "out" in kwargs or private.has_dispatch_mode("label_of"):
            return func(*args, **kwargs)
        with private.unobserved():
            copies = {id(each): _copy_in(each) for each in args if _is_worth_a_copy(each)}
        if not copies or not torch.is_grad_enabled() or not private.saved_hooks_are_free():
            hooks: Any = nullcontext()
        else:
            hooks = torch.autograd.graph.saved_tensors_hooks(Saved, Saved.get)
        with hooks:
            return func(*(copies.get(id(each), each) for each in args), **kwargs)


def _is_worth_a_copy(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or not private.has_storage(tensor):
        return False
    if not fallback.holds(tensor.untyped_storage()) or not (tensor.is_cuda and is_plain(tensor)):
        return False
    # Autocast makes a copy on the card by itself.
    is_cast = torch.is_autocast_enabled("cuda") and tensor.dtype is torch.float32
    return not is_cast and tensor.dim() > 1 and tensor.nbytes >= _WORTH_A_COPY and _is_dense(tensor)


def _is_dense(tensor: Tensor) -> bool:
    """Its copy then has the same strides, and so gets the same kernel."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _copy_in(tensor: Tensor) -> Tensor:
    copy = if_it_fits(tensor.clone)
    if copy is None:
        return tensor
    if torch.is_grad_enabled():
        sources[copy.untyped_storage()] = _Original(Saved(tensor))
    return copy


class _Original:
    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def load(self) -> UntypedStorage:
        original = self._saved.get()  # which raises as autograd does if it has been edited
        with private.unobserved():
            copy = if_it_fits(original.clone)
            if copy is None:
                copy = original.clone() if original.storage_offset() else original
            return copy.untyped_storage()
