"""Keep a storage's bytes off the device: in host memory, or in a file if the device is the CPU."""

import ctypes
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO

import torch

from .. import _device, _host
from .. import _torch_private as private
from .._sizes import format_size


class NoRoom(Exception):
    """The host's memory or the disk cannot take a stash. The message says which."""


class Shelf:
    """A temporary file for CPU storages. It is deleted with the last stash that uses it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.size = 0

    def write(self, storage: torch.UntypedStorage) -> int:
        folder = tempfile.gettempdir()
        try:
            free = shutil.disk_usage(folder).free
            if free < storage.nbytes() + _host.SPARE:
                raise NoRoom(f"the disk that holds {folder!a} has only {format_size(free)} free")
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="oomguard-")  # noqa: SIM115
                    weakref.finalize(self, _close, self._file)
                offset = self._file.seek(self.size)
                self._file.write(_buffer(storage))
                self._file.flush()
                self.size += storage.nbytes()
        except OSError as error:
            raise NoRoom(f"writing to {folder!a} failed ({error.strerror!a})") from None
        return offset

    def read(self, offset: int, storage: torch.UntypedStorage) -> None:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(_buffer(storage)) != storage.nbytes():  # type: ignore[attr-defined]
                raise OSError("oomguard's temporary file was cut short")


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # a full disk fails the last flush too
        file.close()


def _buffer(storage: torch.UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(private.address(storage)))


class Stash:
    """A copy of one storage."""

    def __init__(self, storage: torch.UntypedStorage, shelf: Shelf) -> None:
        self._device, self._size = storage.device, storage.nbytes()
        self._loaded: weakref.ref[torch.UntypedStorage] | None = None
        self._host: torch.UntypedStorage | None = None
        if storage.device.type == "cpu":
            self._shelf, self._offset = shelf, shelf.write(storage)
            return
        room = _host.available()
        if room is not None and room < self._size + _host.SPARE:
            raise NoRoom(f"the host has only {format_size(room)} of memory free")
        with private.unobserved():
            try:
                self._host = torch.UntypedStorage(self._size)
            except RuntimeError:
                raise NoRoom("the host's memory is full") from None
            _device.synchronize(storage.device)  # it may have been made on another stream
            self._host.copy_(storage)  # blocking and pageable: pinned memory is scarcer still

    def load(self) -> torch.UntypedStorage:
        """Return the storage on its device. Those who ask while it is in use share it."""
        storage = self._loaded() if self._loaded else None
        if storage is None:
            storage = torch.empty(
                self._size, dtype=torch.uint8, device=self._device
            ).untyped_storage()
            if self._host is None:
                self._shelf.read(self._offset, storage)
            else:
                with private.unobserved():
                    storage.copy_(self._host)
            self._loaded = weakref.ref(storage)
        return storage


def repack(tensors: list[torch.Tensor]) -> None:
    """Take tensors off a fragmented card and put them back, close together.

    Each was cut out of whichever large block was free, and keeps that block from being released.
    Nobody may hold their addresses, and they are lost if this raises.
    """
    with private.unobserved():
        dense = (each for each in tensors if each.is_cuda and each.layout is torch.strided)
        storages = sorted({t.untyped_storage() for t in dense}, key=len, reverse=True)
        room, size = _host.available(), sum(map(len, storages))
        if not size or not _device.is_fragmented() or (room or 0) < size + _host.SPARE:
            return
        for device in {storage.device for storage in storages}:
            _device.synchronize(device)
        copies = [storage.cpu() for storage in storages]
        for storage in storages:
            storage.resize_(0)
        _device.free_cache()
        for storage, copy in zip(storages, copies, strict=True):
            storage.resize_(len(copy))
            storage.copy_(copy)
