"""The guard of one thread: it catches model calls, and the operations around them."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from .. import _intercept
from .. import _torch_private as private
from .._ops.retry import Retry, retrying
from .._options import Options
from .._plans.call import Call
from .._plans.split import check_observable
from .._tree import tensors_in
from .recovery import Recovery
from .step import Step

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_OBSERVERS = (Tensor.register_hook, Tensor.retain_grad)
# Their forward talks to other devices and then calls the model, which is what we catch.
_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "_FabricModule"})


class _Local(threading.local):
    guard: "Guard | None" = None


_local = _Local()


class Guard(TorchFunctionMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.step = Step(options)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or _local.guard is not self:
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            return self._backward(func, args, kwargs)
        if func in _OBSERVERS:
            check_observable(args[0])
        result = retrying(self.step, func, args, kwargs)
        if isinstance(result, Tensor) and not result.is_leaf:
            self.step.graphs.note(result)
        return result

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        step = self.step
        asked = list(tensors_in(args[1:2] if func is torch.autograd.grad else kwargs.get("inputs")))
        for tensor in asked:
            check_observable(tensor)
        step.graphs.note(args[0])
        step.graphs.accumulating = func is not torch.autograd.grad and not asked
        cover = Retry(step) if step.is_armed() else nullcontext()
        with step.during("backward"), _intercept.handling(None), cover:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                failure = step.unhandled(error)
                if failure is None:
                    raise
            raise step.give_up(failure, "backward ran out of memory where it could not be retried.")

    def call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = self.step
        if _local.guard is not self:
            return _intercept.call_plainly(module, args, kwargs)
        if _is_wrapper(type(module)):  # type: ignore[arg-type]
            if step.observer is not None:
                step.observer.wrapper_called(module)
            return _intercept.call_plainly(module, args, kwargs)
        if next(module.parameters(), None) is None:  # losses and metrics are just operations
            return _intercept.call_plainly(module, args, kwargs)
        with private.without_mode(self), _intercept.handling(None):
            if private.is_transforming():
                return _intercept.call_plainly(module, args, kwargs)
            if step.optimizer_stepped:  # the block holds a whole loop, or two networks' turns
                step.begin()
            with step.during("forward"):
                return Recovery(step, Call(module, args, kwargs)).run()


@cache
def _is_wrapper(kind: Any) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)


@contextmanager
def guarded(options: Options) -> Iterator[Step]:
    """Guard this thread. Inside another guard, only the options change."""
    with ExitStack() as stack:
        guard = _local.guard
        if guard is None:
            _hook_into_torch()
            guard = _local.guard = Guard(options)
            stack.callback(setattr, _local, "guard", None)
            stack.enter_context(guard)
            stack.enter_context(_intercept.handling(guard.call_module))
        else:
            stack.callback(setattr, guard.step, "options", guard.step.options)
            guard.step.options = options
        yield guard.step


@cache
def _hook_into_torch() -> None:
    """Add the process-wide hooks, once. They do nothing on a thread that has no guard."""
    register_optimizer_step_pre_hook(lambda *_: _note_optimizer(running=True))
    register_optimizer_step_post_hook(lambda *_: _note_optimizer(running=False))
    if hasattr(os, "register_at_fork"):  # a DataLoader worker inherits the thread that forked it
        os.register_at_fork(after_in_child=lambda: setattr(_local, "guard", None))


def _note_optimizer(*, running: bool) -> None:
    if not torch.compiler.is_compiling() and _local.guard is not None:
        step = _local.guard.step
        step.in_optimizer = running
        step.optimizer_stepped |= not running
