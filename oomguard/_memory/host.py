"""Take host memory, and copy to and from it while the card goes on computing.

The copies run on streams of their own. Three rules keep them safe, and the host never waits:

1. A copy begins after all that the computing stream has been given so far.
2. The computing stream waits for the copy before either end is used or let go. Until then this
   module holds both, so that nothing depends on a finalizer.
3. Host memory is used again at once only by a copy for the same computing stream, which by the
   other two rules comes after all earlier uses.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage

from .. import _device
from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.accelerator import Accelerator, first_card
from .._device.spilling import cap
from .._errors import recognise
from .._fallback import HostIsFull, budget
from .._report.pace import Span

_R = TypeVar("_R")
_TIMED = 2**23  # bytes


def allow(size: int) -> None:
    """Let this thread spill ``size`` more bytes, be it by the fallback or by the driver."""
    fallback.allow(size)
    cap.hold(size == fallback.CARD_ONLY)


def why_no_spill(devices: Iterable[torch.device]) -> str | None:
    """Say why an allocation that these devices refuse would fail, if it would."""
    if cap.stands_in_on(card := first_card(devices)):
        return None
    if fallback.state.limit == 0:
        return "host_memory=0 forbids it"
    device = card.device if card else torch.device("cpu")
    if fallback.covers(device) or _device.is_rehearsing():
        return None
    return (device.type == "cuda" and fallback.why_not_on_cuda()) or "it needs an NVIDIA card"


def if_it_fits(make: Callable[[], _R]) -> _R | None:
    """Return what ``make`` does, or None if the card has no room for that as things are."""
    was_held = cap.hold(True)
    try:
        with private.unobserved():
            return fallback.allowing(fallback.CARD_ONLY, make)
    except RuntimeError as error:
        if recognise(error) is None:
            raise
        return None
    finally:
        cap.hold(was_held)


def as_bytes(storage: UntypedStorage) -> Tensor:
    with private.unobserved():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def pinned(device: torch.device, size: int, queue: int = fallback.UNORDERED) -> Tensor | None:
    """Return bytes in host memory that kernels on ``device`` can use, if the fallback has any."""
    if device.type == "cuda" and fallback.covers(device):
        with suppress(HostIsFull):  # the driver may pin less than the host has
            return as_bytes(fallback.on_host(partial(UntypedStorage, size, device=device), queue))
    return None


class Copy:
    """A copy between the card and `pinned` memory, which is under way until `finish`."""

    def __init__(self, target: Tensor, source: Tensor, *, leaves: bool) -> None:
        self.size, self.computing = source.nbytes, torch.cuda.current_stream(source.device)
        self._ends: tuple[Tensor, ...] = target, source
        side = _streams(source.device)[leaves]
        side.wait_stream(self.computing)  # rule 1
        with torch.cuda.device(source.device), private.unobserved():
            if leaves and not fallback.holds(source.untyped_storage()):
                source.record_stream(self.computing)  # it may have been allocated on another
            try:
                torch.cuda.set_stream(side)
                target.copy_(source)
                self.done = side.record_event()
                _under_way[self] = self.size
            except BaseException:  # a signal, after which nobody would wait for the copy
                side.synchronize()
                raise
            finally:
                torch.cuda.set_stream(self.computing)

    def finish(self) -> None:
        if self._ends:
            self.computing.wait_event(self.done)  # rule 2
            self._ends = ()
            _under_way.pop(self, None)


_under_way: dict[Copy, int] = {}  # their sizes, the oldest first


def finish_copies(most: float = 0) -> None:
    """Finish the oldest copies, until the others hold at most so many bytes of the card."""
    size = sum(_under_way.values())
    for each in list(_under_way) if size > most or not most else ():
        if size > most or not most:
            size -= each.size
            each.finish()


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


@cache
def bus_rate(card: Accelerator) -> float:
    """Return the bytes per second that a `Copy` moves, or 0 if there can be none."""
    target, spans = pinned(card.device, _TIMED), []
    if target is None or (source := if_it_fits(partial(torch.empty_like, target))) is None:
        return 0.0
    for _ in range(3):
        spans.append(Span(card))
        Copy(target, source, leaves=True).finish()
        spans[-1].end()
    return _TIMED / min(each.seconds(wait=True) or math.inf for each in spans)


class HostCopy:
    """One storage's bytes in host memory. Making it raises `HostIsFull`."""

    def __init__(self, storage: UntypedStorage, stream: int) -> None:
        """``stream`` is the one on which the bytes are ready."""
        self._device, self.size = storage.device, len(storage)
        self._sent: Copy | None = None
        self._coming: tuple[Tensor, Copy] | None = None
        if stream != private.stream_of(self._device):
            torch.cuda.synchronize(self._device)
        queue = private.stream_of(self._device) + 1  # rule 3; the default stream's address is 0
        if (held := pinned(self._device, self.size, queue)) is not None:
            self._bytes, self._sent = held, Copy(held, as_bytes(storage), leaves=True)
            return
        budget.require(self.size)
        with private.unobserved():
            try:
                self._bytes = torch.frombuffer(bytearray(self.size), dtype=torch.uint8)
            except MemoryError:
                raise HostIsFull("the host's memory is full") from None
            self._bytes.copy_(as_bytes(storage))
        budget.charge(self, self.size)

    def prefetch(self) -> bool:
        """Begin to copy it back ahead of time. Say whether there is room for that."""
        if self._sent is None or self._coming is not None:
            return True
        computing = torch.cuda.current_stream(self._device)
        computing.wait_event(self._sent.done)
        if computing != self._sent.computing:
            fallback.share(self._bytes.untyped_storage())  # rule 3
        if (target := if_it_fits(partial(torch.empty_like, self._bytes))) is not None:
            self._coming = target, Copy(target, self._bytes, leaves=False)
        return target is not None

    def fetch(self) -> UntypedStorage:
        """Return the bytes on their device, or with no room there, where kernels can read them."""
        if self._sent is None:
            target = torch.empty(self.size, dtype=torch.uint8, device=self._device)
            with private.unobserved():
                return target.copy_(self._bytes).untyped_storage()
        self.prefetch()
        coming, self._coming = self._coming, None
        if coming is None:
            fallback.share(self._bytes.untyped_storage())
            return self._bytes.untyped_storage()
        coming[1].finish()
        if coming[1].computing != torch.cuda.current_stream(self._device):
            return self.fetch()  # it was begun for another stream
        return coming[0].untyped_storage()
