"""Count what a forward saves for backward, and keep part of it in host memory.

This is a pair of saved-tensor hooks, like PyTorch's ``save_on_cpu``. That one moves every tensor,
weights included, once for each time that it was saved, and the card waits for each. Here a storage
leaves only when nothing but saved tensors uses it, so leaving always frees memory and nobody can
edit what has left.
"""

import heapq
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node

from .. import _fallback as fallback
from .. import _torch_private as private
from .._fallback import HostIsFull
from .._weak import WeakMap
from .host import HostCopy, finish_copies

_SMALLEST, _SMALLEST_ON_A_CARD = 2**8, 2**16  # bytes that are worth a copy
_REST = 16  # tensors for which nothing is fetched ahead, after the card has had no room
_IN_BACKWARD = 0.7  # of the budget: gradients need room too


def is_plain(tensor: Tensor) -> bool:
    """Say whether a storage, a shape and strides are all that a kernel sees of ``tensor``."""
    kind = type(tensor)
    return (
        (kind is Tensor or not (private.has_kernels(kind) or nn.parameter.is_lazy(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and private.has_storage(tensor)
    )


def is_activation(tensor: Tensor) -> bool:
    return is_plain(tensor) and not private.is_parameter_or_view(tensor)


def walk(roots: Iterable[Tensor]) -> Iterator[Node]:
    """Yield each node of the graph behind ``roots`` once."""
    pending = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        try:
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
        except RuntimeError:  # a custom Function's node can outlive its graph
            pass


def saved_bytes(roots: Iterable[Tensor], before: Iterable[Tensor]) -> int:
    """Return the bytes of the activations that a graph holds, back to the tensors ``before`` it."""
    with private.unobserved():
        earlier = set(walk(before))
        saved = (t for node in walk(roots) if node not in earlier for t in private.saved_by(node))
        sizes = {private.storage_id(t): len(t.untyped_storage()) for t in saved if is_activation(t)}
    return sum(sizes.values())


class Source(Protocol):
    """Where a storage comes back from."""

    def load(self) -> UntypedStorage: ...


sources: WeakMap[UntypedStorage, Source] = WeakMap()  # of copies that need not be kept


class Saved:
    """A tensor kept for backward, on the device or off it."""

    __slots__ = ("__weakref__", "_source", "_tensor", "_version", "_view")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = private.aliases([tensor])[0], private.version(tensor)
        self._source: Source | None = None
        if sources and is_plain(tensor):
            with private.unobserved():
                if (source := sources.get(tensor.untyped_storage())) is not None:
                    self.move_to(source)

    @property
    def is_edited(self) -> bool:
        return private.version(self._tensor) != self._version

    def get(self) -> Tensor:
        """Hooks switch autograd's check for edits off, so this makes it."""
        if self.is_edited:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {private.version(self._tensor)}; expected "
                f"version {self._version} instead."
            )
        return self.unchecked()

    def unchecked(self) -> Tensor:
        if self._source is None:
            return self._tensor
        storage = self._source.load()
        with private.unobserved():
            return self._tensor.new_empty(0).set_(storage, *self._view)

    def move_to(self, source: Source) -> None:
        whole, self._source = self._tensor, source
        self._view: Any = whole.storage_offset(), whole.shape, whole.stride()
        self._tensor = private.aliases([whole])[0]  # emptied, it still shares the version counter
        self._tensor.data = whole.new_empty(0)


class Offload:
    """The hooks of one forward, which may have ``budget`` bytes of what it saves on the card.

    The earliest tensors leave, since backward needs them last. So their copies have the whole
    forward to get out and most of backward to come back. A tensor's *place* is the bytes that were
    saved up to it, and ``expected`` is a guess at the last place.
    """

    def __init__(self, budget: float | None, expected: float, under_way: float) -> None:
        self._budget, self._expected, self._under_way = budget, expected, under_way
        self.total = self.largest = self._away = self._packs = self._rest = 0
        self.replayed = 0  # bytes that a recomputed segment will need beside what is fetched
        self.no_room: str | None = None
        self.users: WeakMap[UntypedStorage, list[weakref.ref[Saved]]] = WeakMap()
        self._waiting: list[tuple[int, int, int, int, weakref.ref[UntypedStorage]]] = []
        self._sent: list[tuple[int, int, weakref.ref[_Sent]]] = []  # a heap, the latest on top

    def pack(self, tensor: Tensor) -> tuple[Saved, int]:
        saved = Saved(tensor)
        with private.unobserved():
            if is_activation(tensor) and (storage := tensor.untyped_storage()) not in sources:
                self._add(storage, saved)
        return saved, self.total

    def unpack(self, packed: tuple[Saved, int], *, checks: bool = True) -> Tensor:
        saved, place = packed
        tensor = saved.get() if checks else saved.unchecked()
        room = max(_IN_BACKWARD * (self._budget or 0) - self.replayed, self._under_way / 2)
        self._rest -= 1
        while self._sent and (-self._sent[0][0] >= place or place - self._away < room):
            if self._rest > 0 and -self._sent[0][0] < place:
                break
            before, size, reference = heapq.heappop(self._sent)
            self._away -= size
            if -before < place and (sent := reference()) and not sent.prefetch():
                self._rest = _REST
        return tensor

    def _add(self, storage: UntypedStorage, saved: Saved) -> None:
        self._packs += 1
        if (users := self.users.get(storage)) is None:
            users, size = self.users.setdefault(storage, []), len(storage)
            self.total, self.largest = self.total + size, max(self.largest, size)
            least = _SMALLEST if storage.device.type == "cpu" else _SMALLEST_ON_A_CARD
            if self._budget is not None and size >= max(least, self._budget / 1000):
                stream, reference = private.stream_of(storage.device), weakref.ref(storage)
                heapq.heappush(self._waiting, (self._packs + 1, self.total, 1, stream, reference))
        users.append(weakref.ref(saved))
        self._send_some(self._packs)

    def finish(self) -> None:
        """Call it when the forward has let go of its temporaries."""
        with private.unobserved():
            self._expected = 0
            self._send_some(None)
        self._waiting.clear()

    def _send_some(self, now: int | None) -> None:
        if self._budget is None:
            return
        wanted = max(self.total, self._expected) - self._budget
        while self._away < wanted and self._waiting and self._waiting[0][0] <= (now or 2**62):
            _, place, wait, stream, reference = heapq.heappop(self._waiting)
            storage = reference()
            if storage is not None and not self._send(storage, place, stream) and now:
                heapq.heappush(self._waiting, (now + wait, place, 2 * wait, stream, reference))
        finish_copies(max(self._budget - (self.total - self._away), self._under_way))

    def _send(self, storage: UntypedStorage, place: int, stream: int) -> bool:
        """Return False if the forward still uses it."""
        private.revive(storage)
        users = [saved for each in self.users[storage] if (saved := each())]
        if private.tensors_on(storage) > len(users):
            return False
        if users and not fallback.holds(storage):
            try:
                sent = _Sent(HostCopy(storage, stream), len(users))
            except HostIsFull as reason:
                self._budget, self.no_room = 2.0**62, str(reason)
                self._waiting.clear()
                return True
            for saved in users:
                saved.move_to(sent)
            heapq.heappush(self._sent, (-place, len(storage), weakref.ref(sent)))
        self._away += len(storage)
        return True


class _Sent:
    """A storage that crosses the bus only once each way, although several ``users`` saved it."""

    def __init__(self, copy: HostCopy, users: int) -> None:
        self._copy, self._users, self._loads = copy, users, 0
        self._held: UntypedStorage | None = None

    def prefetch(self) -> bool:
        return bool(self._loads) or self._copy.prefetch()

    def load(self) -> UntypedStorage:
        storage = self._copy.fetch() if self._held is None else self._held
        self._loads += 1
        self._held = storage if self._loads % self._users else None
        return storage
