"""Switch a thread's guard on and off, for blocks, callbacks and whole processes alike."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.sharing import loaded
from .._device.spilling import cap
from .._errors import user_frame
from .._memory.staging import call_staged
from .._options import NAMES, Options
from .._patches import intercept
from .._patches.addresses import patch_addresses
from .._plans.split.graph import check_unobserved
from .._weak import WeakSet
from . import finders
from .failure import explain_denial
from .signals import interruptibly
from .step import Step


class _Guard:
    """That of one thread, which is on while it has scopes."""

    def __init__(self, options: Options) -> None:
        self.step, self.scopes = Step(options), list[Scope]()
        self.step.stands_aside = finders.is_finding()
        self.switch_on()

    def switch_on(self) -> None:
        self._displaced = intercept.swap(self.step)
        self.step.between.update()

    def switch_off(self) -> None:
        intercept.swap(self._displaced)
        self.step.between.remove()


class _Local(threading.local):
    guard: _Guard | None = None
    suspensions = 0


_local = _Local()
_guards: WeakSet[_Guard] = WeakSet()  # of all threads
_hooking = threading.Lock()
_BEFORE_CUDA = 19  # PyTorch's own way to restore a storage onto a card has priority 20


class Scope:
    """Keeps this thread guarded until `close`. The newest scope's options apply.

    Scopes may be closed in any order, but only on the thread that opened them.
    """

    def __init__(self, options: Options, *, beneath: bool = False) -> None:
        if _local.guard is None:
            with _hooking:
                _hook_into_torch()
            _local.guard = _Guard(options)
            _guards.add(_local.guard)
        self._guard: _Guard | None = _local.guard
        self.options, self.step, self.pid = options, _local.guard.step, os.getpid()
        _local.guard.scopes.insert(0 if beneath else len(_local.guard.scopes), self)
        _update_fallback()

    def close(self) -> None:
        guard, self._guard = self._guard, None
        if guard is None:
            return
        guard.scopes.remove(self)
        try:
            if not guard.scopes:
                explain_denial(self.step)
                self.step.close()
        finally:
            if not guard.scopes and _local.guard is guard:
                _local.guard = None
                guard.switch_off()
            _update_fallback()


def inherited(options: dict[str, Any]) -> dict[str, Any]:
    """Return ``options``, with those that are not given taken from this thread's guard, if any."""
    outer = _local.guard and _local.guard.step.options
    return {name: getattr(outer, name) for name in NAMES if outer} | options


def current_step() -> Step:
    """Return this thread's step. Legal only inside a scope."""
    assert _local.guard is not None
    return _local.guard.step


@contextmanager
def suspended() -> Iterator[None]:
    """Run a block with no guard, for code that has to meet its own out-of-memory errors.

    Backward runs on another thread, so nothing spills on any thread meanwhile.
    """
    guard, suspensions = _local.guard, _local.suspensions
    try:
        _local.guard, _local.suspensions = None, suspensions + 1
        if guard is not None:
            guard.switch_off()
        _update_fallback()
        yield
    finally:
        _local.suspensions = suspensions
        if guard is not None and guard.scopes and _local.guard is None:
            _local.guard = guard
            guard.switch_on()
        _update_fallback()


def _update_fallback() -> None:
    guard = _local.guard
    if guard is None or not guard.scopes:
        fallback.request(False if _local.suspensions else None)
    else:
        guard.step.use(options := guard.scopes[-1].options)
        fallback.request(not guard.step.stands_aside, options.host_bytes)
    cap.apply()


@cache
def _hook_into_torch() -> None:
    """Add the process-wide hooks, once. They do nothing while no guard is on."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _note_optimizer(optimizer, running=True))
    register_optimizer_step_post_hook(
        lambda optimizer, *_: _note_optimizer(optimizer, running=False)
    )
    intercept.patch_module_calls(call_staged)
    private.surround_backward(_backward)
    patch_addresses()
    finders.patch_finders(suspended)
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _count_loaded)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_child_unguarded)


def _backward(run: Callable[[], Any], inputs: Any) -> Any:
    check_unobserved(inputs)
    guard = _local.guard
    if guard is None or intercept.current() is not guard.step or guard.step.stands_aside:
        return run()  # inside a model, or inside a backward
    return guard.step.backward(run, reaches_all=not inputs)


def _note_optimizer(optimizer: object, *, running: bool) -> None:
    if torch.compiler.is_compiling():
        return
    if (guard := _local.guard) is not None:
        interruptibly(guard.step.note_optimizer, optimizer, running)
    elif fallback.is_on and not running:  # a worker thread's spills would else go untold
        for other in [each for each in _guards if each.scopes][:1]:
            other.step.tell_of_spills("another thread")


def _count_loaded(storage: Any, location: str) -> None:
    """For the advice on ``map_location``. Returning None leaves the loading to PyTorch."""
    if _local.guard is not None and location.startswith("cuda"):
        loaded.on_card_0 += storage.nbytes() * (not torch.device(location).index)
        loaded.line = user_frame()[1]


def _leave_child_unguarded() -> None:
    """A DataLoader worker inherits the thread that forked it."""
    guard, _local.guard = _local.guard, None
    if guard is not None:
        guard.switch_off()
    cap.forget()
    fallback.forget_requests()
