"""A small card in pure Python, for machines without CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _fallback as fallback
from .. import _torch_private as private
from .._sizes import format_size
from .._tree import tensors_in
from .._weak import WeakMap
from .accelerator import Memory


class Rehearsal(private.DispatchMode):
    """Counts the tensors made while it is active, and refuses the one that passes its limit.

    Where a card's would spill, it is counted as spilled instead. The scratch space that an
    operation uses inside is not seen.

    A whole program also makes tensors that would stay on the host, such as its data set. So
    ``from_first_model`` leaves out all that comes before the first model call, except what
    models are seen to use.
    """

    active: list["Rehearsal"] = []
    _limit = _pid = _peak = 0

    def __init__(self, *, from_first_model: bool = False) -> None:
        super().__init__()
        self._adopts = self._is_waiting = from_first_model
        self._on_card: WeakMap[UntypedStorage, int] = WeakMap()  # with their sizes
        self._on_host: WeakMap[UntypedStorage, int] = WeakMap()

    def allocated(self) -> int:
        return sum(self._on_card.values())

    def peak(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self.allocated()

    def spilled(self) -> int:
        return sum(self._on_host.values())

    def memory(self) -> Memory:
        return Memory(self._limit, self._limit, held := self.allocated(), held)

    def counts(self, tensor: Tensor) -> bool:
        return not self._unknown(tensor)

    def adopt(self, weights: list[Tensor]) -> None:
        """Count those of a model that is being called."""
        if self._adopts:
            self._is_waiting = False
            with private.unobserved():
                self._follow(self._unknown(weights), self._on_card)

    @contextmanager
    def limited(self, size: int) -> Iterator[None]:
        self._limit, self._pid = size, os.getpid()
        self.active.append(self)
        try:
            with self:
                yield
        finally:
            self.active.remove(self)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        # A forked DataLoader worker has no share in the card.
        if self._is_waiting or os.getpid() != self._pid:
            return result
        # What cannot be resized is borrowed from a NumPy array or a file, and is on no card.
        made = {each for each in self._unknown(result) if each.resizable()}
        if made and func is not torch.ops.aten.lift_fresh.default:  # whose operand is new itself
            made -= self._unknown((args, kwargs))
        # Like a real card's, the smallest allocations come out of a pool that is already there.
        if (wanted := sum(map(len, made))) <= 16 or self.allocated() + wanted <= self._limit:
            self._follow(made, self._on_card)
        elif fallback.rehearse_spill(wanted, self.spilled()):
            self._follow(made, self._on_host)
        else:
            del result, made
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {format_size(wanted)}. The card rehearsed "
                f"by oomguard has a total capacity of {format_size(self._limit)} of which "
                f"{format_size(max(self._limit - self.allocated(), 0))} is free."
            )
        return result

    def _unknown(self, value: Any) -> set[UntypedStorage]:
        found = (t.untyped_storage() for t in tensors_in(value) if private.storage_id(t))
        real = (each for each in found if each.device.type != "meta")
        return {each for each in real if each not in self._on_card and each not in self._on_host}

    def _follow(self, storages: set[UntypedStorage], place: WeakMap[UntypedStorage, int]) -> None:
        for storage in storages:
            place[storage] = len(storage)
        self._peak = max(self._peak, self.allocated() if storages else 0)
