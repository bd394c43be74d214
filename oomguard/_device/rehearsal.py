"""A small card in pure Python, for machines without CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _fallback as fallback
from .. import _torch_private as private
from .._sizes import format_size
from .interface import Memory
from .meter import Meter


class Rehearsal(Meter):
    """Counts the tensors made while it is active, and refuses the one that passes its limit.

    Where a card's would spill, it is counted as spilled instead.

    A whole program also makes tensors that would stay on the host, such as its data set. So
    ``from_first_model`` leaves out all that comes before the first model call, except what
    models are seen to use.
    """

    active: list["Rehearsal"] = []
    _limit = _pid = 0

    def __init__(self, *, from_first_model: bool = False) -> None:
        super().__init__()
        self._adopts = self._is_waiting = from_first_model
        self._host = Meter()

    @property
    def spilled(self) -> int:
        return self._host.live

    def adopt(self, tensors: list[Tensor]) -> None:
        """Count the weights of a model that is being called."""
        if self._adopts:
            self._is_waiting = False
            with private.unobserved():
                self.follow(
                    self.unknown([each for each in tensors if not self._host.follows(each)])
                )

    def memory(self) -> Memory:
        return Memory(self._limit, self._limit, self.live, self.live, self.peak)

    def allocated(self) -> int:
        return self.live

    def counts(self, tensor: Tensor) -> bool:
        return not self.unknown(tensor) or self._host.follows(tensor)

    @contextmanager
    def limited(self, size: int) -> Iterator[None]:
        self._limit, self._pid = size, os.getpid()
        self.active.append(self)
        try:
            with self:
                yield
        finally:
            self.active.remove(self)

    @contextmanager
    def measured(self, peaks: list[int]) -> Iterator[None]:
        self.peak = self.live
        yield
        peaks.append(self.peak)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        # A forked DataLoader worker has no share in the card.
        if self._is_waiting or os.getpid() != self._pid:
            return result
        # What cannot be resized is borrowed from a NumPy array or a file, and is on no card.
        made = {
            k: v for k, v in self.made_by(func, (args, kwargs), result).items() if v.resizable()
        }
        wanted = sum(map(len, made.values()))
        # Like a real card's, the smallest allocations come out of a pool that is already there.
        if wanted <= 16 or self.live + wanted <= self._limit:
            self.follow(made)
        elif fallback.rehearse_spill(wanted, self.spilled):
            self._host.follow(made)
        else:
            del result, made
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {format_size(wanted)}. The card rehearsed "
                f"by oomguard has a total capacity of {format_size(self._limit)} of which "
                f"{format_size(max(self._limit - self.live, 0))} is free."
            )
        return result
