"""Move the tensors that autograd saved for backward off the device.

A storage is moved only when nothing but saved tensors uses it. So moving always frees memory,
nobody can edit what was moved, and parameters and inputs stay where they are.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch_private as private
from .._tree import tensors_in
from .stash import NoRoom, Shelf, Stash

_SMALLEST = 256  # bytes; less is not worth a copy
_SHELF_SIZE = 2**26  # bytes after which a new file is begun, so that old ones can go


def walk(roots: Iterable[Node | None]) -> Iterator[Node]:
    """Yield each node of a graph once."""
    pending = list(dict.fromkeys(root for root in roots if root is not None))
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        with suppress(RuntimeError):  # a custom Function's node can outlive its graph
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)


class Source(Protocol):
    """Where a storage comes back from."""

    def load(self) -> torch.UntypedStorage: ...


class Saved:
    """A tensor kept for backward, on the device or off it."""

    __slots__ = ("__weakref__", "_place", "_stash", "_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = private.alias(tensor)
        self._version = private.version(tensor)
        self._stash: Source | None = None

    @property
    def edited(self) -> bool:
        return private.version(self._tensor) != self._version

    def get(self) -> Tensor:
        if self.edited:  # autograd makes this check itself, except under hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {private.version(self._tensor)}; "
                f"expected version {self._version} instead."
            )
        if self._stash is None:
            return self._tensor
        storage = self._stash.load()
        with private.unobserved():
            return self._tensor.new_empty(0).set_(storage, *self._place)

    def storage(self) -> torch.UntypedStorage:
        return self._tensor.untyped_storage()

    def move_to(self, stash: Source) -> None:
        tensor = self._tensor
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()
        # An emptied alias still shares the version counter.
        emptied = private.alias(tensor)
        emptied.data = tensor.new_empty(0)
        self._tensor, self._stash = emptied, stash


class Graphs:
    """The live autograd graphs of one guarded thread, held weakly."""

    def __init__(self) -> None:
        self._roots: list[weakref.ref[Tensor]] = []
        self._prune_at = 64
        self._resident: dict[int, list[weakref.ref[Saved]]] = {}
        self._shelf: weakref.ref[Shelf] | None = None
        self._accelerated = False
        self.no_room: str | None = None  # why the last sweep stopped early
        self.host_is_short = False  # whatever its free memory seems to be
        self.evictions = 0
        self.accumulating = False  # the running backward adds to every ``.grad`` that it reaches
        self.last_resorts: list[Callable[[], None]] = []  # ways to free more than eviction does

    def note(self, value: Any) -> None:
        """Remember tensors through which graphs can be reached later.

        A leaf is left alone: a weak reference to a weight would stop ``swap_tensors``.
        """
        with private.without_function_modes():
            self.note_results([each for each in tensors_in(value) if _has_graph(each)])

    def note_results(self, value: Any) -> None:
        """Like `note`, from inside an operator, whose results are yet to get their graph."""
        self._roots += map(weakref.ref, tensors_in(value))
        if len(self._roots) > self._prune_at:
            self._roots = [weakref.ref(t) for t in self._live_roots()]
            self._prune_at = 2 * len(self._roots) + 64
            self._resident = {k: v for k, v in self._resident.items() if any(s() for s in v)}

    def save(self, tensor: Tensor) -> Saved:
        """Keep ``tensor`` for backward in a form that can be moved."""
        saved = Saved(tensor)
        with private.unobserved():
            if is_movable(tensor):
                key = private.storage_id(tensor) or 0
                group = self._resident.setdefault(key, [])
                while group and group[-1]() is None:
                    group.pop()
                group.append(weakref.ref(saved))
                self._accelerated |= not tensor.is_cpu
        return saved

    def evict(self) -> int:
        """Move off the device all that can be moved. Return the bytes that this freed."""
        self.evictions += 1
        with private.unobserved():
            for node in walk(
                [tensor.grad_fn for tensor in self._live_roots() if _has_graph(tensor)]
            ):
                for saved in private.saved_without_hooks(node):
                    with suppress(RuntimeError):  # it is undefined, released, or has hooks already
                        saved.register_hooks(self.save, Saved.get)
        return self.sweep()

    def sweep(self) -> int:
        """Like `evict`, for the tensors that went through `save` alone."""
        freed, self.no_room = 0, None
        with private.unobserved():
            for key, references in list(self._resident.items()):
                group = [saved for reference in references if (saved := reference())]
                if group:
                    storage = group[0].storage()
                    if private.tensors_on(storage) > len(group):
                        continue
                    if storage.device.type != "cpu" or not self._accelerated:
                        try:
                            if self.host_is_short and storage.device.type != "cpu":
                                raise NoRoom("the host's memory is what ran out")
                            stash = Stash(storage, self._current_shelf())
                        except NoRoom as reason:
                            self.no_room = str(reason)
                            break
                        for saved in group:
                            saved.move_to(stash)
                        freed += storage.nbytes()
                del self._resident[key]
        return freed

    def hand_over(self, storage: torch.UntypedStorage, source: Source) -> bool:
        """Let go of ``storage``, if only saved tensors use it. They get it back from ``source``."""
        key = private.id_of(storage)
        group = [saved for reference in self._resident.get(key, ()) if (saved := reference())]
        if not group or private.tensors_on(storage) > len(group):
            return False
        with private.unobserved():
            for saved in group:
                saved.move_to(source)
        del self._resident[key]
        return True

    def _live_roots(self) -> list[Tensor]:
        alive = {id(t): t for reference in self._roots if (t := reference()) is not None}
        for tensor in alive.values():
            private.revive(tensor)
        return list(alive.values())

    def _current_shelf(self) -> Shelf:
        shelf = self._shelf() if self._shelf else None
        if shelf is None or shelf.size > _SHELF_SIZE:
            shelf = Shelf()
            self._shelf = weakref.ref(shelf)
        return shelf


def _has_graph(tensor: Tensor) -> bool:
    try:
        return tensor.requires_grad and not tensor.is_leaf
    except RuntimeError:  # a view that was made under no_grad, and whose base was then edited
        return False


def is_movable(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and not private.is_view_of_parameter(tensor)
        and private.storage_id(tensor) is not None
        and tensor.untyped_storage().nbytes() >= _SMALLEST
    )
