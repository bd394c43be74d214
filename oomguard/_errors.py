"""Our exceptions, and the reading of other people's."""

import os
import signal
import sys
import traceback
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from types import TracebackType

import torch

from ._diagnosis.causes import diagnose
from ._diagnosis.reading import Reading, read
from ._diagnosis.wordings import Kind, classify

_SCRIPT = "The following operation failed in the TorchScript interpreter"
_REARRANGED = "The step was rearranged after an out of memory error."
HOME, TORCH = (os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
_read = lru_cache(maxsize=64)(read)  # the same shortage may come in every step
_COMMANDS = os.path.join(HOME, "cli", "")  # they use the guard as any program would
_passing: list["Failure | None"] = [None]


@dataclass(frozen=True)
class Failure:
    """What is kept of an out-of-memory error. The exception would pin its frames' tensors."""

    kind: Kind
    first_line: str
    reading: Reading

    @property
    def cause(self) -> str | None:
        return diagnose(self.reading).cause


class OOMGuardError(torch.OutOfMemoryError):
    """Memory ran out and the guard could not carry on without changing the result.

    The message starts with the first line of the original error, so handlers that look for
    "out of memory" still match.
    """

    __module__ = "oomguard"


class ApproximateStepWarning(UserWarning):
    """A step differs from the one a bigger device would have given. ``exact=True`` forbids it."""

    __module__ = "oomguard"


class Unfit(Exception):
    """A plan does not suit this model. The message completes "The model ..."."""


def note_in_passing(error: BaseException) -> None:
    """TorchScript passes on, without its text, an error that comes out of a dispatch mode."""
    _passing[:] = [recognise(error)]


def recognise(error: BaseException) -> Failure | None:
    """Describe ``error`` if freeing memory might cure it. None means: let it through untouched."""
    if isinstance(error, OOMGuardError) or not isinstance(error, RuntimeError | MemoryError):
        return None
    inner = getattr(error, "inner_exception", None)  # torch.compile keeps its cause here
    if isinstance(inner, BaseException):
        return recognise(inner)
    message = str(error).strip()
    if message.startswith(_SCRIPT) and message.endswith("RuntimeError:"):
        return _passing[0]
    typed = isinstance(error, torch.OutOfMemoryError)
    kind = classify(message, default=Kind.DEVICE_OOM if typed else Kind.OTHER)
    # Of the host's shortages, only that of PyTorch's own allocator is about our tensors.
    ours = kind is Kind.HOST_OOM and "DefaultCPUAllocator" in message
    if kind not in (Kind.DEVICE_OOM, Kind.MAYBE_OOM) and not ours:
        return None
    lines = message.splitlines() or ["out of memory"]
    # DataParallel and TorchScript put a line of their own ahead of the original's.
    first_line = next((line for line in lines if classify(line) is kind), lines[0])
    return Failure(kind, first_line, replace(_read(message), kind=kind, program=None))


def may_be_the_cut(error: Exception) -> bool:
    """Say whether a model may have raised ``error`` just because it got part of a batch."""
    if isinstance(error, OSError | MemoryError) or is_from_a_signal(error):
        return False
    return classify(str(error)) is not Kind.FATAL


def is_from_a_signal(error: BaseException) -> bool:
    """Say whether a signal's handler has raised ``error``, which may then be of any type."""
    handlers = (getattr(h, "func", h) for h in map(signal.getsignal, signal.valid_signals()))
    codes = [getattr(each, "__code__", None) for each in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def guard_error(failure: Failure | None, verdict: str, *details: str) -> OOMGuardError:
    """Build our error: the original's first line, our verdict, then evidence and advice."""
    first = failure.first_line if failure else _REARRANGED
    return OOMGuardError("\n".join([first, f"oomguard: {verdict}", *(f"  {d}" for d in details)]))


def user_frame(unwound: TracebackType | None = None) -> tuple[int, str]:
    """Return the nearest line outside oomguard and PyTorch: the caller's stacklevel, and a name."""
    frames = chain([*traceback.walk_tb(unwound)][::-1], traceback.walk_stack(sys._getframe(1)))
    for level, (frame, line) in enumerate(frames, start=1):
        file = frame.f_code.co_filename
        is_library = file.startswith((HOME, TORCH)) and not file.startswith(_COMMANDS)
        if not is_library and os.path.basename(file) != "contextlib.py":
            return level, f"{ascii(os.path.basename(file))[1:-1]}:{line}"
    return 1, ""
