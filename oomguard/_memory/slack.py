"""Make room for what does not pass through the fallback, or must not settle on the host.

Library handles and lazily loaded kernels take their memory from the driver, which cannot spill it.
cuBLAS keeps its first workspace for good, one for each thread.
"""

from contextlib import suppress

import torch
import torch.nn.functional as F

from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.accelerator import Accelerator, is_capturing
from .._device.spilling import slack_of
from .._errors import recognise
from .residents import residents

_with_handles: set[tuple[Accelerator, bool]] = set()


def before_backward(card: Accelerator, *, convolves: bool) -> None:
    """On a card that is nearly full, free some of it. A new kind of backward loads its kernels."""
    if not _is_full(card) or is_capturing(card.device):
        return
    card.empty_cache()
    make_handles(card, convolves=convolves)


def make_handles(card: Accelerator, *, convolves: bool) -> None:
    """Have this thread and backward's take their handles and workspaces, while there is room."""
    if card.device.type != "cuda" or is_capturing(card.device):
        return
    if fallback.state.workspaces and not residents.may_be_captured():
        private.drop_cublas_workspaces()
    elif (card, convolves) in _with_handles:
        return
    try:
        with private.unobserved(), torch.inference_mode(False), torch.enable_grad():
            ones = torch.ones(8, 8, dtype=torch.float32, device=card.device, requires_grad=True)
            result = F.linear(ones, ones, ones[0])
            (F.conv2d(result[None], ones[None, None]) if convolves else result).sum().backward()
        _with_handles.add((card, convolves))
    except RuntimeError as error:
        if recognise(error) is None:
            raise


def _is_full(card: Accelerator) -> bool:
    with suppress(AttributeError, RuntimeError):  # as for `Accelerator.memory`
        free = card.backend.mem_get_info(card.device.index)[0]
        return bool(free < slack_of(free + card.counted("reserved")))
    return False
