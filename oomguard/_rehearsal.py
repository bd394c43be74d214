"""A small card in pure Python, for machines without CUDA."""

import os
import weakref
from typing import Any

import torch

from . import _torch_private as private
from ._sizes import format_size
from ._tree import tensors_in

_ID = int  # of a storage
active: list["Card"] = []


class Card(private.DispatchMode):
    """Counts the tensors made while it is active, and refuses the one that passes ``limit``.

    It sees an operation's results, not the scratch space that the operation uses inside.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        self.live = 0
        self.peak = 0
        self._pid = os.getpid()
        self._storages: dict[_ID, tuple[weakref.ref[Any], int]] = {}

    def __enter__(self) -> "Card":
        active.append(self)
        super().__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        active.remove(self)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if os.getpid() != self._pid:  # a forked DataLoader worker has no share in the card
            return result
        made = {
            key: tensor.untyped_storage()
            for tensor in tensors_in(result)
            if not tensor.is_meta
            and (key := private.storage_id(tensor)) is not None
            and key not in self._storages
        }
        if made and func is not torch.ops.aten.lift_fresh.default:
            for tensor in tensors_in((args, kwargs)):
                made.pop(private.storage_id(tensor) or 0, None)
        wanted = sum(storage.nbytes() for storage in made.values())
        # Like a real card's, the smallest allocations come out of a pool that is already there.
        if wanted > 16 and self.live + wanted > self.limit:
            del result, made
            raise torch.OutOfMemoryError(self._message(wanted))
        for key, storage in made.items():
            self._count(key, storage)
        return result

    def _count(self, key: _ID, storage: torch.UntypedStorage) -> None:
        def release(_: object) -> None:
            self.live -= self._storages.pop(key)[1]

        self._storages[key] = weakref.ref(storage, release), storage.nbytes()
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _message(self, wanted: int) -> str:
        return (
            f"CUDA out of memory. Tried to allocate {format_size(wanted)}. The card rehearsed by "
            f"oomguard has a total capacity of {format_size(self.limit)} of which "
            f"{format_size(max(self.limit - self.live, 0))} is free."
        )
