"""Switch a thread's guard on and off, for blocks, callbacks and whole processes alike."""

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _intercept
from .._options import Options
from .guard import Guard
from .records import Record
from .step import Step


class _Local(threading.local):
    guard: Guard | None = None


_local = _Local()
_rested: WeakValueDictionary[Hashable, Record] = WeakValueDictionary()  # while the model lives


class Hold:
    """Keeps this thread guarded until `close`. The newest hold's options apply.

    Holds may be closed in any order, but only on the thread that took them.

    A hold with a ``site`` is a block, which words any error that leaves it. Only under a block
    may the guard rest, and a block that ended at rest begins at rest the next time.
    """

    def __init__(self, options: Options, site: Hashable = None) -> None:
        if _local.guard is None:
            _hook_into_torch()
            _local.guard = Guard(Step(options))
            _local.guard.switch_on()
        self._guard: Guard | None = _local.guard
        self.options, self.step = options, _local.guard.step
        _local.guard.holds.append(self)
        self.step.options = options
        self.site = site
        if len(_local.guard.holds) == 1 and site in _rested:
            _local.guard.rest()

    def close(self) -> None:
        guard, self._guard = self._guard, None
        if guard is None:
            return
        guard.holds.remove(self)
        if not guard.resting:
            _rested.pop(self.site, None)
        elif self.step.arming.roomy_for is not None and self.site is not None:
            _rested[self.site] = self.step.arming.roomy_for
        if guard.holds:
            guard.wake()
            self.step.options = guard.holds[-1].options
        elif _local.guard is guard:
            guard.switch_off()
            _local.guard = None
        if not guard.holds:
            self.step.summary.write()


def current_step() -> Step:
    """Return this thread's step. Legal only under a hold."""
    assert _local.guard is not None
    return _local.guard.step


@contextmanager
def suspended() -> Iterator[None]:
    """Run a block with no guard, for code that has to meet its own out-of-memory errors."""
    guard, _local.guard = _local.guard, None
    if guard is not None:
        guard.switch_off()
    try:
        yield
    finally:
        if guard is not None and guard.holds and _local.guard is None:
            _local.guard = guard
            guard.switch_on()


@cache
def _hook_into_torch() -> None:
    """Add the process-wide hooks, once. They do nothing on a thread that has no guard."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _note_optimizer(optimizer, running=True))
    register_optimizer_step_post_hook(
        lambda optimizer, *_: _note_optimizer(optimizer, running=False)
    )
    _intercept.surround_backward(_resting_afterwards)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_child_unguarded)


@contextmanager
def _resting_afterwards() -> Iterator[None]:
    """Leave clipping and the optimizer uncovered when backward had room: they are many calls."""
    guard = _local.guard
    if guard is not None:
        guard.wake()
    yield
    if guard and guard.step.arming.roomy_for and any(hold.site for hold in guard.holds):
        guard.rest()


def _note_optimizer(optimizer: object, *, running: bool) -> None:
    if not torch.compiler.is_compiling() and _local.guard is not None:
        _local.guard.step.note_optimizer(optimizer, running=running)


def _leave_child_unguarded() -> None:
    """A DataLoader worker inherits the thread that forked it."""
    if _local.guard is not None:
        _local.guard.switch_off()
        _local.guard = None
