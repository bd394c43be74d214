"""``with oomguard():``"""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from .._events import Event
from .._options import Options
from .threads import Hold

_P = ParamSpec("_P")
_R = TypeVar("_R")


class oomguard:
    """Carry the code in a block, or in a decorated function, through out-of-memory errors.

    No line of it runs twice: only model calls and single operations are redone. What is learned
    about a model outlives the block, so it is cheap to enter one for every step.

    Args:
        exact: Never use a plan that changes the result, such as BatchNorm on part of the batch.
        micro_batch: Split batches into pieces of at most this size, even when they would fit.
        min_micro_batch: Make no piece smaller than this.
        batch_dim: The dimension that holds the samples. By default 0 and 1 are tried.
        wait: Seconds to wait, when nothing fits, for memory that another process holds.
        on_event: Called with each new entry of `events`.
    """

    def __init__(
        self,
        *,
        exact: bool = False,
        micro_batch: int | None = None,
        min_micro_batch: int = 1,
        batch_dim: int | None = None,
        wait: float = 60.0,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        self._options = Options(
            exact=exact,
            micro_batch=micro_batch,
            min_micro_batch=min_micro_batch,
            batch_dim=batch_dim,
            wait=wait,
            on_event=on_event,
        )
        self._open: dict[int, list[Hold]] = {}
        self._decorated = 0  # tells decorated functions apart, which all enter from one place

    def __enter__(self) -> None:
        caller = sys._getframe(1)
        site = id(caller.f_code), caller.f_lasti, self._decorated
        self._open.setdefault(threading.get_ident(), []).append(Hold(self._options, site))

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        hold = self._open[threading.get_ident()].pop()
        try:
            if error is not None and (failure := hold.step.unhandled(error)):
                traceback.clear_frames(frames)
                verdict = "memory ran out in code that the guard cannot retry."
                raise hold.step.give_up(failure, verdict) from error
        finally:
            hold.close()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{function.__name__} would run only after the guard has ended. "
                "Put 'with oomguard():' around the step inside it."
            )

        self._decorated = id(function)

        @functools.wraps(function)
        def guarded_function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self:
                return function(*args, **kwargs)

        return guarded_function
