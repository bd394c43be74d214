"""How much of the host may be taken. Spills, moved tensors and offloading draw on one budget."""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

from .._machine import host
from .._sizes import format_size
from .._weak import WeakMap
from .native import library, state

NO_LIMIT = 2**62
_SAFE_PERCENT = 80  # of what the host could give us, unless the user has set a limit
_TABLE = 1024 * 16  # bytes, for the members of a job that allocator.cpp describes
_copies: WeakMap[Any, int] = WeakMap()  # the bytes of each that is pageable


class HostIsFull(Exception):
    """The host's memory cannot take more. The message gives the sizes."""


def set_limit(limit: int | None) -> None:
    """``limit`` is the option ``host_memory``."""
    state.limit, state.percent = (NO_LIMIT, _SAFE_PERCENT) if limit is None else (limit, 100)
    state.leave, state.elsewhere = host.SPARE, sum(_copies.values())


def share(table: str | None) -> None:
    """Draw on one budget with the processes that have this file too, while any has it open."""
    # A process can outlive its job, and then the path may lead to some other open file.
    with suppress(OSError), open(_if_ours(table or ""), "r+b") as file:
        _if_ours(f"/proc/self/fd/{file.fileno()}")
        file.truncate(_TABLE)
        shared = mmap.mmap(file.fileno(), _TABLE)
        state.job = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(shared))  # tensors are freed during exit


def _if_ours(path: str) -> str:
    if not os.readlink(path).startswith("/memfd:oomguard "):
        raise FileNotFoundError(path)
    return path


def watch_the_host() -> None:
    """Tell the native part where to read the host's free memory, as it does at each new pin."""
    library.oomguard_gauge(0, None, None, 0)
    for index, gauge in enumerate(host.gauges()):
        for path, key, sign in gauge:
            library.oomguard_gauge(index, os.fsencode(path), key.encode(), sign)


def require(size: int) -> None:
    """Raise `HostIsFull` unless ``size`` more bytes may be taken."""
    state.elsewhere = sum(_copies.values())
    theirs = library.oomguard_others(0) if library else 0
    taken, most = state.pinned + state.elsewhere + theirs, state.limit
    if (free := host.available()) is not None:
        most = min(most, taken + max(free - state.leave, 0), (taken + free) // 100 * state.percent)
    taken, most = taken - theirs, max(most - theirs, 0)
    needed = state.held + state.elsewhere + size
    if needed > most:
        state.needed, state.allowed, state.unpinnable = needed, most, False
        raise HostIsFull(latest_denial())
    if taken + size > most:
        library.oomguard_trim(most - state.elsewhere - size)


def charge(copy: object, size: int) -> None:
    """Count ``size`` bytes for as long as ``copy`` lives."""
    _copies[copy] = size
    state.elsewhere += size
    if library:
        library.oomguard_others(0)


def latest_denial() -> str:
    """Say why the host last had no room, with both sizes."""
    needed, allowed = format_size(state.needed), format_size(state.allowed)
    if state.limit == 0:
        return "host_memory=0 forbids it"
    if state.unpinnable:
        return f"it needs at least {needed} of pinned host memory, and the driver grants {allowed}"
    if state.allowed + (library.oomguard_others(0) if library else 0) >= state.limit:
        return f"it needs at least {needed} of host memory, and host_memory allows {allowed}"
    return f"it needs at least {needed} of host memory, and only {allowed} can safely be taken"


set_limit(None)
