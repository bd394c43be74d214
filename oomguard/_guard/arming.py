"""Is a backward worth watching operation by operation? That costs microseconds for each."""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import _device
from .. import _torch_private as private
from .._errors import recognise
from .._plans.call import Call
from .._tree import tensors_in
from .records import Record, remember

_CALM = 50  # steps that a model has to run without a failure first
_MOST_RISES = 16


class Arming:
    """Follows the model calls of one guarded thread."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._route: list[tuple[int, int]] = []  # the calls since the last backward
        self._load = 0
        self._last: tuple[Record, weakref.ref[nn.Module]] | None = None
        self.roomy_for: Record | None = None  # set when the last backward had room to spare

    def add(self, record: Record, call: Call, pieces: int) -> None:
        self._devices |= call.devices
        self._route = [*self._route[-7:], (id(record), pieces)]
        self._load += call.load
        self._last = record, weakref.ref(call.model)

    def is_armed(self, records: list[Record]) -> bool:
        return not _are_calm(records) or _device.is_tight(self._devices)

    @contextmanager
    def backward(self, records: list[Record]) -> Iterator[bool]:
        """Surround a backward through the graphs of ``records``, and say whether to watch it."""
        route, load, last = tuple(self._route), self._load, self._last
        self._route, self._load, self._last, self.roomy_for = [], 0, None, None
        if last is None or not _are_calm(records):
            yield True
        elif _device.is_measured(self._devices):
            self.roomy_for = None if _device.is_tight(self._devices) else last[0]
            yield self.roomy_for is None
        else:
            record, model = last[0], last[1]()
            weights = () if model is None else model.parameters()
            weight = next((each for each in weights if each.requires_grad), None)
            has_gradients = weight is not None and weight.is_leaf and weight.grad is not None
            yield from self._unmeasured(record, (route, has_gradients), load)

    def _unmeasured(self, record: Record, kind: Hashable, load: int) -> Iterator[bool]:
        """With no counters to read, ask the allocator for what this backward is known to add."""
        size, known_for = record.rises.get(kind, (None, 0))
        if load > known_for:
            with _Rise() as rise:
                yield True
            size = None if rise.hides_scratch else rise.peak
            remember(record.rises, kind, (size, load), _MOST_RISES)
        else:
            self.roomy_for = record if size is None or _can_have(size) else None
            yield size is None or self.roomy_for is None


def _are_calm(records: list[Record]) -> bool:
    return bool(records) and all(record.history.calm >= _CALM for record in records)


def _can_have(size: int) -> bool:
    try:
        torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        if recognise(error) is None:
            raise
        return False
    return True


class _Rise(private.DispatchMode):
    """Measures how far the memory in tensors climbs above where it was at the start."""

    is_quiet = True

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._now = 0
        self.hides_scratch = False  # some operation needs much more than its result
        self._followed: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.hides_scratch |= "conv" in func.__name__ or "rnn" in func.__name__
        self._follow((args, kwargs))
        result = func(*args, **kwargs)
        added = self._follow(result)
        self._now += added
        self.peak = max(self.peak, self._now)
        return result

    def _follow(self, value: Any) -> int:
        """Count the storages in ``value`` off when they go. Return the size of the unknown ones."""
        total = 0
        for tensor in tensors_in(value):
            key = private.storage_id(tensor)
            if key is not None and key not in self._followed:
                total += self._follow_storage(key, tensor.untyped_storage())
        return total

    def _follow_storage(self, key: int, storage: torch.UntypedStorage) -> int:
        size = storage.nbytes()

        def release(_: object) -> None:
            self._now -= size
            self._followed.pop(key, None)

        self._followed[key] = weakref.ref(storage, release)
        return size

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._followed.clear()
