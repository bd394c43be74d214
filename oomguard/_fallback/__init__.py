"""The fallback: while a guard is on, an allocation that the card refuses *spills* into host memory.

A spilled tensor is an ordinary ``cuda`` tensor, valid at every moment and slower to use. PyTorch's
counters and limit never see it. This layer knows of bytes only. ``allocator.cpp`` does the work.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import UntypedStorage

from .. import _torch_private as private
from . import budget, native
from .budget import HostIsFull as HostIsFull
from .native import library
from .native import state as state

_R = TypeVar("_R")

ANY, CARD_ONLY, _HOST_ONLY = 2**63 - 1, 0, -1  # what a thread may spill, beside a number of bytes
UNORDERED = -1  # the queue of a copy that any stream may use
_IDLE_STEPS = 16  # for which pinned memory is kept after its last use
state.batch, state.lean = 2**24, 2**20


class _Local(threading.local):
    allowance = ANY  # as last set, for a rehearsal


class Spills(NamedTuple):
    peak: int  # about the most bytes that they held at once
    left: int  # those that they still hold
    most: int = 0  # that all tensors which overflow have held meanwhile


_local, _lock = _Local(), threading.RLock()
_requests: dict[int, tuple[bool, int | None]] = {}  # by thread: on or off, and host_memory
_peaks: deque[int] = deque(maxlen=_IDLE_STEPS)
_users: dict[int, weakref.ref[Any]] = {}
_taken = [0, 0, 0]  # the counters, when spills were last taken
is_on = False


@cache
def why_not_on_cuda() -> str | None:
    """Attach it, once, or say what is missing."""
    if library is not None:
        budget.watch_the_host()
    return native.attach_to_cuda()


def covers(device: torch.device) -> bool:
    return device.type in native.calls


def request(on: bool | None, limit: int | None = None) -> None:
    """Ask for it to be on or off in the whole process, or with None take this thread's word back.

    Off wins, and so does the smallest ``limit``.
    """
    global is_on
    why_not_on_cuda()
    with _lock:
        _requests.pop(threading.get_ident(), None)
        if on is not None:
            _requests[threading.get_ident()] = on, limit
        if limits := [limit for on, limit in _requests.values() if on]:
            budget.set_limit(min((each for each in limits if each is not None), default=None))
        is_on = bool(_requests) and all(on for on, _ in _requests.values())
        state.is_on = is_on and bool(native.calls)
    allow(ANY)


def forget_requests() -> None:
    """In a forked child, none of the parent's threads has a say."""
    global _lock
    _lock = threading.RLock()
    _requests.clear()
    request(None)


def allow(size: int) -> None:
    """Let this thread spill ``size`` more bytes. After that, it gets PyTorch's error."""
    _local.allowance = size
    if library is not None:
        library.oomguard_allow(size, 0)


def allowing(size: int, work: Callable[[], _R], queue: int = 0) -> _R:
    """Call ``work`` under another allowance. A signal could leave a ``with`` block half entered."""
    before = left = _local.allowance
    try:
        _local.allowance = size
        left = library.oomguard_allow(size, queue) if library else before
        return work()
    finally:
        if library is not None:
            library.oomguard_allow(left, 0)
        _local.allowance = before


def on_host(work: Callable[[], _R], queue: int = 0) -> _R:
    """Call ``work`` with what it allocates in host memory, or raise `HostIsFull`.

    A ``queue`` marks mere copies. If it is positive, the caller promises that all their uses come
    before any later work in it, so that the next copy for it can have their memory with no wait.
    """
    try:
        return allowing(_HOST_ONLY, work, queue)
    except RuntimeError as error:
        if "oomguard: the host is full" not in str(error):
            raise
    raise HostIsFull(budget.latest_denial())


def share(storage: UntypedStorage) -> None:
    """Take back the promise that was made for a copy's queue."""
    library.oomguard_share(private.address(storage))


def holds(storage: UntypedStorage) -> bool:
    return bool(state.held and library.oomguard_holds(private.address(storage)))


def rehearse_spill(size: int, already: int) -> bool:
    """Count a rehearsed card's excess, beside what it has ``already``. Say whether that may be."""
    if not is_on or size > _local.allowance:
        return False
    try:
        budget.require(already + size)
    except HostIsFull:
        state.denials += 1
        return False
    if _local.allowance != ANY:
        _local.allowance -= size
    state.spills, state.spilled = state.spills + 1, state.spilled + size
    state.overflowed_peak = max(state.overflowed_peak, state.overflowed + already + size)
    return True


def take_spills() -> Spills | None:
    """Return what any thread has spilled since the last call."""
    with _lock:
        (spills, spilled, before), peak = _taken, state.overflowed_peak
        _taken[:] = state.spills, state.spilled, state.overflowed
        state.overflowed_peak = state.overflowed
    count, size = _taken[0] - spills, _taken[1] - spilled
    if not count:
        return None
    # Older ones may have been freed meanwhile, and tensors moved out on purpose.
    return Spills(min(max(peak - before, size // count), size), max(_taken[2] - before, 0), peak)


def take_denials() -> bool:
    """Say whether the host has had no room for a request since the last call."""
    denials, state.denials = state.denials, 0
    return bool(denials)


def begin_step(user: object) -> int:
    """Return the most that the host has held since the last call.

    What recent steps have used stays pinned for the next, until ``user`` dies.
    """
    peak, state.peak = state.peak, state.held
    if library is None:
        return 0
    if id(user) not in _users or _users[id(user)]() is not user:
        for key in [key for key, each in _users.items() if each() is None]:
            del _users[key]
        _users[id(user)] = weakref.ref(user, library.oomguard_release)
    if not state.keep:
        _peaks.clear()
    _peaks.append(peak)
    state.keep = max(1, *_peaks)
    if state.pinned > 2 * state.keep and len(_peaks) == _IDLE_STEPS:
        library.oomguard_trim(max(_peaks))
    return int(peak)


def release() -> None:
    """Give the system all pinned memory that is not in use."""
    if library is not None:
        library.oomguard_release(None)
