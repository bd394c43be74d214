"""Hold this process to a size that the user asks for: on a CUDA card, or on a rehearsed one."""

import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from . import _device, _nvml, _rehearsal


@contextmanager
def limited(size: int) -> Iterator[None]:
    """Hold this process to ``size`` bytes: of the current CUDA card, or else of a rehearsed one."""
    if not torch.cuda.is_available():
        with _rehearsal.Card(size):
            yield
        return
    device = torch.device("cuda", torch.cuda.current_device())
    if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
        raise RuntimeError(
            "A memory limit needs one of PyTorch's own CUDA allocators, and this process has "
            "plugged in another. Set the limit in that allocator instead."
        )
    before = _device.fraction(device)
    try:
        _device.set_fraction(device, min(size / _device.size_of(device), 1.0))
        torch.cuda.empty_cache()  # the limit is checked only when the cache has to grow
        yield
    finally:
        _device.set_fraction(device, before)


@contextmanager
def limited_from_first_use(size: int) -> Iterator[None]:
    """Like `limited`, but leave CUDA alone until a module runs: the program may yet pick a card."""
    with ExitStack() as stack:

        def begin(*_: object) -> None:
            if torch.cuda.is_initialized():
                hook.remove()
                stack.enter_context(limited(size))

        if _has_card():
            hook = stack.enter_context(
                torch.nn.modules.module.register_module_forward_pre_hook(begin)
            )
        else:
            # A dispatch mode imports this at its first operation, which may be inside that import.
            importlib.import_module("torch._dynamo")
            stack.enter_context(_rehearsal.Card(size))
        yield


def _has_card() -> bool:
    """Ask NVML. PyTorch's own count falls back on starting CUDA, as it does on Windows."""
    if torch.version.hip:
        return bool(torch.cuda.device_count())
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(torch.version.cuda and not is_hidden and _nvml.survey().cards)


@contextmanager
def measured(limit: int = 2**62) -> Iterator[list[int]]:
    """Like `limited`, and put the block's peak into the yielded list when it ends."""
    peak: list[int] = []
    with limited(limit):
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        yield peak
        if _rehearsal.active:
            peak.append(_rehearsal.active[-1].peak)
        elif torch.cuda.get_allocator_backend() == "native":
            peak.append(torch.cuda.max_memory_reserved())
        else:  # the limit of cudaMallocAsync is on tensors, not on its pool
            peak.append(torch.cuda.max_memory_allocated())
