"""The ways in that need no framework: ``with oomguard():``, and `install` for a whole program."""

import atexit
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .. import _fallback as fallback
from .._options import Options, checked, with_environment
from .._report.events import Event
from .failure import explained, log_failure
from .scope import Scope

_P = ParamSpec("_P")
_R = TypeVar("_R")


class oomguard:
    """Carry the code in a block, or in a decorated function, through out-of-memory errors.

    No line of it runs twice: only model calls are redone. What is learned
    about a model outlives the block, so it is cheap to enter one for every step.

    An option that is not given is taken from the environment, as in ``OOMGUARD_MICRO_BATCH=8``.

    Args:
        exact: Never use a plan that changes the result, such as BatchNorm on part of the batch.
        micro_batch: Split batches into pieces of at most this size, even when they would fit.
        min_micro_batch: Make no piece smaller than this.
        batch_dim: The dimension that holds the samples. By default 0 and 1 are tried.
        wait: Seconds to wait, when nothing fits, for memory that another process holds.
        on_event: Called with each new entry of `events`.
        host_memory: The most that may be kept in the host's memory, in bytes or as ``"16GiB"``.
            By default a safe share of what is available. 0 forbids offload and overflow.
    """

    @with_environment
    def __init__(
        self,
        *,
        exact: bool = False,
        micro_batch: int | None = None,
        min_micro_batch: int = 1,
        batch_dim: int | None = None,
        wait: float = 60.0,
        on_event: Callable[[Event], object] | None = None,
        host_memory: int | str | None = None,
    ) -> None:
        given = exact, micro_batch, min_micro_batch, batch_dim, wait, on_event, host_memory
        self._options = Options(*given)
        self._open: dict[int, list[Scope]] = {}

    def __enter__(self) -> None:
        self._open.setdefault(threading.get_ident(), []).append(Scope(self._options))

    def __exit__(
        self, kind: type | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        scope = self._open[threading.get_ident()].pop()
        try:
            step = scope.step
            if error is not None:
                step.note_spills(step.place)
                if ours := explained(step, error, step.place):
                    raise ours from error
        finally:
            scope.close()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{function.__name__} would run only after the guard has ended. "
                "Put 'with oomguard():' around the step inside it."
            )

        @functools.wraps(function)
        def guarded_function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self:
                return function(*args, **kwargs)

        return guarded_function


class _Installed(threading.local):
    scope: Scope | None = None


_installed = _Installed()


def install(**options: Any) -> None:
    """Guard all that runs from now on. Only this thread's model calls get plans.

    The options are those of `oomguard`.

    Calling it again replaces the options.
    """
    scope = Scope(checked(options))
    uninstall()
    _installed.scope = scope


def install_beneath(options: dict[str, Any]) -> None:
    """Like `install`, but any guard that the program has set itself keeps its options."""
    if _installed.scope is None or _installed.scope.pid != os.getpid():
        _installed.scope = Scope(checked(options), beneath=True)


def explain_uncaught(error: BaseException | None) -> None:
    """Under `install`, log our explanation of an error that has ended a program or a cell."""
    if _installed.scope is not None:
        log_failure(_installed.scope.step, error)


@atexit.register
def end() -> None:
    """The last step has yet to reach the log."""
    if not hasattr(sys, "ps1"):  # a console's last error may be an old one
        explain_uncaught(getattr(sys, "last_value", None))
    uninstall()


def uninstall() -> None:
    """Undo `install`. Does nothing if this thread has not called it."""
    scope, _installed.scope = _installed.scope, None
    if scope is not None:
        scope.close()
        fallback.release()
