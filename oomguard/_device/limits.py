"""Hold this process to a size that the user asks for: on a CUDA card, or on a rehearsed one."""

import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .._machine import nvml
from .accelerator import Accelerator, accelerator
from .rehearsal import Rehearsal


def device_to_limit() -> Accelerator | Rehearsal:
    if torch.cuda.is_available():
        return accelerator(torch.device("cuda", torch.cuda.current_device()))
    return Rehearsal()


@contextmanager
def limited_from_first_use(size: int) -> Iterator[None]:
    """Leave CUDA alone until a module runs: the program may yet pick a card."""
    with ExitStack() as stack:

        def begin(*_: object) -> None:
            if not torch.compiler.is_compiling() and torch.cuda.is_initialized():
                hook.remove()
                stack.enter_context(device_to_limit().limited(size))

        if _has_card():
            hook = stack.enter_context(nn.modules.module.register_module_forward_pre_hook(begin))
        else:
            # A dispatch mode imports this at its first operation, which may be inside that import.
            importlib.import_module("torch._dynamo")
            stack.enter_context(Rehearsal(from_first_model=True).limited(size))
        yield


def _has_card() -> bool:
    """Ask NVML. PyTorch's own count falls back on starting CUDA, as it does on Windows."""
    if torch.version.hip:
        return bool(torch.cuda.device_count())
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(torch.version.cuda and not is_hidden and nvml.survey().cards)
