"""Mark each storage whose address is handed out, as it is to Triton, CuPy or a table of pointers.

A moved tensor has a new address, so these are never moved. The methods are wrapped once, and stay.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing import reductions

from .. import _fallback as fallback
from .. import _torch_private as private
from .._weak import WeakSet

# These only compare addresses: most to find tied weights as they save, load or copy a whole model.
_COMPARING = (
    *("torch.serialization", "torch.storage", "torch._tensor", "torch.nn.", "safetensors."),
    *("transformers.modeling_utils", "transformers.pytorch_utils", "accelerate.utils."),
    "torch.cuda._sanitizer",
)
exposed: WeakSet[UntypedStorage] = WeakSet()


class _Local(threading.local):
    listener: Callable[[UntypedStorage], None] | None = None


_local = _Local()


def patch_addresses() -> None:
    for kind, name in ((Tensor, "data_ptr"), (Tensor, "__dlpack__"), (UntypedStorage, "data_ptr")):
        setattr(kind, name, _marking(getattr(kind, name)))
    interface = vars(Tensor)["__cuda_array_interface__"]
    Tensor.__cuda_array_interface__ = property(_marking(interface.fget))  # type: ignore[assignment,method-assign]
    for sent in (Tensor, nn.Parameter):
        ForkingPickler.register(sent, _for_another_process)


@contextmanager
def watching_pointers(listener: Callable[[UntypedStorage], None]) -> Iterator[None]:
    """Tell of each such storage on this thread, before the caller gets its address."""
    before = _local.listener
    try:
        _local.listener = listener
        yield
    finally:
        _local.listener = before


def hand_out(tensor: Tensor) -> None:
    """Tell the listener that a tensor's values leave PyTorch, as in a list or an array."""
    if _local.listener is not None and private.has_storage(tensor):
        _local.listener(tensor.untyped_storage())


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def marking(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            with private.without_function_modes():
                _mark(holder, sys._getframe(1).f_globals.get("__name__") or "")
        return method(holder, *args, **kwargs)

    return marking


def _mark(holder: Any, caller: str) -> None:
    if isinstance(holder, Tensor):
        if not private.has_storage(holder):
            return
        holder = holder.untyped_storage()
    if _local.listener is not None:
        _local.listener(holder)
    if holder not in exposed and not caller.startswith(_COMPARING):
        exposed.add(holder)


def _for_another_process(tensor: Tensor) -> Any:
    """CUDA shares only the card's own memory, and would speak of an invalid pointer."""
    if tensor.is_cuda and private.has_storage(tensor) and fallback.holds(tensor.untyped_storage()):
        raise RuntimeError(
            "oomguard: this tensor did not fit on the card and is in host memory, where another "
            "process cannot share it. Send tensor.cpu() instead."
        )
    return reductions.reduce_tensor(tensor)
