"""Leave a thread as it was found, wherever a signal has cut our own work short.

Python raises a handler's error between any two instructions, so it can skip the end of a ``with``
block. A mode, a saved-tensor hook or a stand-in for a weight would then stay for good.
"""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .. import _fallback as fallback
from .. import _torch_private as private
from .._errors import HOME, is_from_a_signal
from .._memory.host import allow
from .._patches import intercept

_R = TypeVar("_R")


def interruptibly(work: Callable[..., _R], *args: Any) -> _R:
    handler, thread = intercept.current(), private.ThreadState()
    try:
        return work(*args)
    except BaseException as error:
        if not isinstance(error, Exception) or is_from_a_signal(error):
            _close_blocks(error)
            thread.restore()
            intercept.swap(handler)
            allow(fallback.ANY)
        raise


def _close_blocks(error: BaseException) -> None:
    """A generator's block ends when it is dropped: now, and not whenever the traceback is."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if file.startswith(HOME) or frame.f_code.co_name in ("__enter__", "__exit__"):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
