"""Remember the state that a forward can change, so that it can run again from the same start."""

import copy
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, compress, islice
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .. import _device
from .. import _torch_private as private
from .._device.generators import Random, generator_state, is_generator, set_generator_state
from .._errors import Unfit, is_from_a_signal
from .._memory.offload import is_plain
from .._tree import dict_type_of
from .call import Call
from .reach import Reach
from .watch import EDITS, Watch

MISSING: Any = object()
_LARGEST_COPY = 2**16  # bytes. Larger tensors are only checked for edits.
_SHARDED = "torch.distributed.fsdp", "torch.distributed._composable.fsdp", "deepspeed"
Changes = dict[Any, Any]  # the new value of each place


class Snapshot:
    """All that is in ``reach``, at one moment."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        with private.unobserved():
            self.small = [each for each in reach.tensors if _is_small(each)]
        copied = set(map(id, self.small))
        self.large = [each for each in reach.tensors if id(each) not in copied]
        self._take()

    def _take(self) -> None:
        self._tables = _flattened(self.reach.tables)
        self._entries = [_entry(*each) for each in self.reach.entries]
        self._others = list(map(_contents, self.reach.others))
        self._values = Values(self.small)

    def _differences(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """Yield the owner, the name, the old value and the new one of each place that differs."""
        (lengths, *parts), (now, *others) = self._tables, _flattened(self.reach.tables)
        if lengths != now or not all(map(_is_same_list, parts, others)):
            items = zip(*parts, strict=True)
            for table, length in zip(self.reach.tables, lengths, strict=True):
                before = dict(islice(items, length))
                for name in (
                    {**before, **dict(dict.items(table))} if dict.__len__(table) + length else ()
                ):
                    old, new = before.get(name, MISSING), dict.get(table, name, MISSING)
                    if new is not old:
                        yield table, name, old, new
        for (owner, name), old in zip(self.reach.entries, self._entries, strict=True):
            if (new := _entry(owner, name)) is not old:
                yield owner, name, old, new
        for owner, old in zip(self.reach.others, self._others, strict=True):
            new = _contents(owner)
            if not _is_same_list(new, old) if type(old) is list else new != old:
                yield owner, MISSING, old, new

    def changes(self) -> Changes:
        """Return what has changed since, apart from the values of tensors."""
        return {
            (id(owner), name): _news(owner, old, new) if name is MISSING else new
            for owner, name, old, new in self._differences()
            if name not in private.RNN_CACHES
        }

    def put(self, key: Hashable, value: Any) -> None:
        """Set one of the attributes that `changes` has found."""
        for owner, name, *_ in list(self._differences()):
            if (id(owner), name) == key:
                _put(owner, name, value)

    def restore(self) -> None:
        for owner, name, old, _ in list(self._differences()):
            _put(owner, name, old)
        self._values.restore()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Go back to this moment for a while. Whatever changes meanwhile is forgotten."""
        present = copy.copy(self)
        present._take()
        try:
            self.restore()
            yield
        finally:
            present.restore()


class Values:
    """A copy of some dense tensors, in one operation for each dtype, and on ``device`` if given."""

    def __init__(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        groups: dict[object, list[Tensor]] = defaultdict(list)
        with private.unobserved():
            # Writing to ``data`` goes underneath autograd's count of edits.
            self._tensors = [(each, each.data, each.is_leaf) for each in tensors]
            for _, data, _ in self._tensors:
                groups[data.device, data.dtype].append(data)
            self._copies = [(each, private.joined(each, device)) for each in groups.values()]

    def restore(self) -> None:
        with private.unobserved(), torch.inference_mode():
            for tensor, data, was_leaf in self._tensors:
                if was_leaf and not tensor.is_leaf:
                    tensor.detach_()
                if not tensor.is_set_to(data):  # it was given other data, or was resized
                    tensor.data = data
            for group, joined in self._copies:
                private.copy_from_joined(group, joined)


def _is_small(tensor: Tensor) -> bool:
    is_bare = type(tensor) is Tensor and is_plain(tensor) and not tensor.requires_grad
    return is_bare and tensor.nbytes <= _LARGEST_COPY and tensor.is_contiguous()


def _flattened(tables: list[dict[Any, Any]]) -> list[list[Any]]:
    """Return the lengths, the keys and the values of many dicts, with no Python for each."""
    lengths = [*map(dict.__len__, tables)]
    filled, views = [*compress(tables, lengths)], (dict.keys, dict.values)
    return [lengths, *([*chain.from_iterable(map(view, filled))] for view in views)]  # type: ignore[arg-type]


def _is_same_list(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _entry(owner: Any, name: str) -> Any:
    if type(owner) is dict or issubclass(type(owner), type):
        return (owner if type(owner) is dict else vars(owner)).get(name, MISSING)
    with suppress(AttributeError, ValueError):  # a slot or a cell that is not set
        return object.__getattribute__(owner, name)
    return MISSING


def _sequence_type(owner: Any) -> Any:
    return next((kind for kind in (list, deque, set) if issubclass(type(owner), kind)), None)


def _contents(owner: Any) -> Any:
    if kind := _sequence_type(owner):
        return list(kind.__iter__(owner))
    if is_generator(owner):
        return generator_state(owner)
    return owner.tobytes() if hasattr(owner, "tobytes") else bytes(owner)


def _news(owner: Any, old: Any, new: Any) -> Any:
    """Leave out what a list had already. A generator that has moved stands for itself."""
    if type(new) is list:
        return {at: each for at, each in enumerate(new) if at >= len(old) or each is not old[at]}
    return owner if is_generator(owner) else new


def _put(owner: Any, name: Any, value: Any) -> None:
    if name is MISSING:
        _refill(owner, value)
    elif issubclass(type(owner), dict):
        kind = dict_type_of(owner)
        kind.pop(owner, name, None) if value is MISSING else kind.__setitem__(owner, name, value)
    else:
        kind = type if issubclass(type(owner), type) else object
        kind.__delattr__(owner, name) if value is MISSING else kind.__setattr__(owner, name, value)


def _refill(owner: Any, contents: Any) -> None:
    if kind := _sequence_type(owner):
        kind.clear(owner)
        (kind.update if kind is set else kind.extend)(owner, contents)
    elif is_generator(owner):
        set_generator_state(owner, contents)
    elif hasattr(owner, "ndim"):
        owner[...] = type(owner)(owner.shape, owner.dtype, contents)
    else:
        owner[:] = type(owner)(*filter(None, [getattr(owner, "typecode", None)]), contents)


class Start:
    """Raises `Unfit` for a call that can be made only once.

    ``extra`` is what a framework changes when the forward calls into it.
    """

    def __init__(self, call: Call, extra: list[Any]) -> None:
        if opaque := call.tree.opaque():
            raise Unfit(f"is given an object that it could change ({opaque})")
        if private.inside_function_forward() or not private.saved_hooks_are_free():
            raise Unfit("runs under checkpointing or other saved-tensor hooks")
        try:
            with private.without_function_modes():
                self._take(call, extra)
        except (Unfit, torch.OutOfMemoryError):
            raise
        except Exception as error:  # whatever it is, the model may well run without our looking
            if is_from_a_signal(error):
                raise
            raise Unfit(f"holds something that cannot be copied ({type(error).__name__})") from None

    def _take(self, call: Call, extra: list[Any]) -> None:
        reach = Reach([call.target], extra)
        if not call.modules:
            call.use(reach.modules)
        if any(map(torch.nn.parameter.is_lazy, (*call.weights.all, *reach.tensors))):
            raise Unfit("has yet to create its weights")
        kinds = {base for kind in set(map(type, call.modules)) for base in kind.__mro__}
        if any(kind.__module__.startswith(_SHARDED) for kind in kinds):
            raise Unfit("is sharded")
        if any(kind.__name__.endswith("DataParallel") for kind in kinds):
            raise Unfit("talks to other ranks")
        reach.add_arguments(call.tree)
        self.snapshot = Snapshot(reach)
        self.random = Random(call.devices, call.traits, reach.names)
        # These are not copied, so an edit cannot be undone.
        self.uncopied = [*call.weights.all, *self.snapshot.large, *call.inputs]
        self._devices = call.devices
        self._marks = private.edit_marks(self.uncopied)

    def restore(self) -> None:
        self.snapshot.restore()
        self.random.restore()

    def has_lost(self) -> bool:
        return private.edit_marks(self.uncopied) != self._marks

    def why_not_back(self, watch: Watch | None) -> str | None:
        """Undo a failed attempt, or say what it has done for good."""
        if watch is not None and watch.lasting:
            return watch.lasting
        if self.has_lost():
            return EDITS
        self.restore()
        _device.free_cache()
        if watch is not None and watch.has_survivors():
            for device in self._devices:  # a forward may run a backward of its own
                private.drop_failed_backward(device)
            _device.free_cache(collect=True)
            if watch.has_survivors():
                return "keeps tensors from its forward where oomguard cannot take them back"
        return None
