"""Copy the values of small tensors, and notice edits of the ones too large to copy."""

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from . import _torch_private as private


class Contents:
    """The values of one tensor's storage: as bytes, or as a stretch of a tensor on its device."""

    __slots__ = ("_alias", "_copy", "tensor")

    def __init__(self, tensor: Tensor, alias: Tensor, copy: bytes | tuple[Tensor, slice]) -> None:
        self.tensor, self._alias, self._copy = tensor, alias, copy

    def changed(self) -> bool:
        storage = self.tensor.untyped_storage()
        if storage is not self._alias.untyped_storage() or self.tensor.requires_grad:
            return True
        if isinstance(self._copy, bytes):
            return _bytes_of(storage) != self._copy
        joined, stretch = self._copy
        return not torch.equal(_as_bytes(self._alias), _as_bytes(joined)[stretch])

    def restore(self) -> None:
        """Write the values back, underneath autograd's count of edits."""
        storage = self._alias.untyped_storage()
        if self.tensor.grad_fn is not None:
            self.tensor.detach_()
        if self.tensor.untyped_storage() is not storage:
            self.tensor.data = self._alias
        if not isinstance(self._copy, bytes):
            joined, stretch = self._copy
            _as_bytes(self._alias)[: stretch.stop - stretch.start] = _as_bytes(joined)[stretch]
        elif storage.nbytes() >= len(self._copy) and _bytes_of(storage) != self._copy:
            ctypes.memmove(storage.data_ptr(), self._copy, len(self._copy))


def copy_all(tensors: list[Tensor]) -> list[Contents]:
    found: list[Contents] = []
    groups: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for tensor, alias in zip(tensors, private.aliases(tensors) if tensors else (), strict=True):
        if alias.is_cpu:
            found.append(Contents(tensor, alias, _bytes_of(alias.untyped_storage())))
        else:
            groups.setdefault((alias.device, alias.dtype), []).append((tensor, alias))
    return found + [each for group in groups.values() for each in copy_together(group)]


def copy_together(group: list[tuple[Tensor, Tensor]]) -> list[Contents]:
    """Copy tensors of one dtype, each given with its alias, in a single operation."""
    with private.unobserved():
        flat = [_whole_storage(alias) for _, alias in group]
    joined, found, start = torch.cat(flat), [], 0  # in the open, where a failure can be retried
    for (tensor, alias), each in zip(group, flat, strict=True):
        found.append(Contents(tensor, alias, (joined, slice(start, start + each.nbytes))))
        start += each.nbytes
    return found


def _whole_storage(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    is_all = tensor.stride() == (1,) and tensor.nbytes == storage.nbytes() and not tensor.is_conj()
    return tensor if is_all else tensor.new_empty(0).set_(storage)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _bytes_of(storage: torch.UntypedStorage) -> bytes:
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def any_lazy(tensors: Iterable[Tensor]) -> bool:
    lazy = nn.parameter.UninitializedParameter, nn.parameter.UninitializedBuffer
    return any(issubclass(kind, lazy) for kind in set(map(type, tensors)))


class Edits:
    """Notices in-place edits of tensors, and swaps of their data. It cannot undo them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        if any_lazy(self._tensors):
            self._tensors = [each for each in self._tensors if not nn.parameter.is_lazy(each)]
        self._before = private.edit_marks(self._tensors)

    def seen(self) -> bool:
        return private.edit_marks(self._tensors) != self._before
