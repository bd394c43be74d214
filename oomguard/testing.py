"""Rehearse a small card on any machine."""

from contextlib import AbstractContextManager

from ._device.limits import device_to_limit
from ._sizes import parse_size

__all__ = ["memory_limit"]


def memory_limit(size: int | str) -> AbstractContextManager[None]:
    """Return a block in which only ``size`` fits, given in bytes or as text such as ``"2GiB"``.

    With CUDA this is the real per-process limit on the current card, and counts everything on it.
    Elsewhere it counts the tensors that this thread makes inside the block, and raises
    ``torch.OutOfMemoryError`` for the one that does not fit.
    """
    return device_to_limit().limited(parse_size(size))
