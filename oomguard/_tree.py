"""Take a user's nested values apart and put them together again, without running their code.

PyTorch's pytrees leave dataclasses, ``UserDict`` and subclasses of ``dict`` shut, and batches come
in all three. ``getattr``, ``len`` and even ``isinstance`` call hooks of an object's class, which
may raise, load something or count the call. So this asks about types alone.
"""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")
Path = tuple[Hashable, ...]
Leaves = dict[Path, Any]
_Make = Callable[[dict[Any, Any]], Any]  # builds a container from its parts

_VALUES = (
    *(Tensor, type(None), str, bytes, Number, Enum, PurePath, slice, range, type, type(...)),
    *(frozenset, FunctionType, BuiltinFunctionType, torch.Size, torch.dtype, torch.device),
)
_HOLDERS = (list, tuple, dict)
# A container past these limits is left shut, which makes it opaque. So is a cycle.
_DEEPEST, _MOST_ITEMS = 32, 2**16
# Their objects ride along in batches, as a BatchEncoding's encodings do, and models only read them.
_DATA_LIBRARIES = ("numpy", "tokenizers", "PIL", "datetime", "uuid")


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """The key of an object's attribute, which must not collide with the keys of its items."""

    name: str


class Tree:
    """A value as its containers and its leaves, each by its path.

    ``objects`` opens any other object through its attributes, which suits results: nobody else
    holds them yet. What has its id in ``shut`` stays a leaf.
    """

    def __init__(self, value: Any, *, objects: bool = False, shut: Container[int] = ()) -> None:
        self.leaves: Leaves = {}
        self.containers: Leaves = {}
        self._makers: dict[Path, tuple[_Make, list[Any]]] = {}
        self._items_left = _MOST_ITEMS
        self._add(value, (), objects, shut)

    def _add(self, value: Any, path: Path, objects: bool, shut: Container[int]) -> None:
        is_leaf = issubclass(type(value), _VALUES) or id(value) in shut
        if len(path) >= _DEEPEST:
            self._items_left = 0
        opened = None if is_leaf else parts_of(value, objects, self._items_left)
        if opened is None:
            self.leaves[path] = value
            return
        self._items_left -= len(opened[1])
        self.containers[path], self._makers[path] = value, (opened[0], [*opened[1]])
        for key, part in opened[1].items():
            self._add(part, (*path, key), objects, shut)

    def build(self, leaves: Leaves, path: Path = ()) -> Any:
        """Return a copy of the value in fresh containers, with ``leaves`` in place of its own."""
        if path not in self._makers:
            return leaves[path] if path in leaves else self.leaves[path]
        make, keys = self._makers[path]
        return make({key: self.build(leaves, (*path, key)) for key in keys})

    def tensors(self) -> dict[Path, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if issubclass(type(leaf), Tensor)}

    def take_tensors(self) -> dict[Path, Tensor]:
        """Like `tensors`, and keep none of them alive from now on."""
        found = self.tensors()
        self.leaves, self.containers = self.leaves | dict.fromkeys(found), {}
        return found

    def opaque(self) -> str | None:
        """Name the type of a leaf that could change without our seeing it, if there is one."""
        for kind in map(type, self.leaves.values()):
            if not issubclass(kind, _VALUES) and library_of(kind) not in _DATA_LIBRARIES:
                return kind.__name__
        return None


def parts_of(
    value: Any, objects: bool = False, most: int = _MOST_ITEMS
) -> tuple[_Make, dict[Any, Any]] | None:
    """Return how to rebuild a container, and its parts. None: it is none, or has too many."""
    kind: Any = type(value)
    holder: Any = next((each for each in _HOLDERS if issubclass(kind, each)), None)
    if most <= 0 or (holder and holder.__len__(value) > most):
        return None
    if kind is dict:
        return dict, value.copy()
    if kind in (list, tuple) or kind.__module__ == "torch.return_types":
        return lambda parts: kind([*parts.values()]), dict(enumerate(value))
    if holder is tuple and hasattr(kind, "_fields"):
        items = dict(enumerate(tuple.__iter__(value)))
        return lambda parts: tuple.__new__(kind, parts.values()), items
    if holder in (list, tuple) or issubclass(kind, torch.nn.Module):
        return None
    attributes = attributes_of(value)
    is_known = issubclass(kind, dict | UserDict | SimpleNamespace) or dataclasses.is_dataclass(kind)
    if not is_known and not (objects and attributes is not None):
        return None
    items = dict(dict.items(value)) if holder else {}
    if attributes is value:  # some attribute dicts are their own __dict__
        return partial(_rebuilt, kind, True), items
    named = dict(dict.items(attributes or {}))
    slots = [] if named else [*getattr(kind, "__dataclass_fields__", ())]
    for name in slots + ["default_factory"] * issubclass(kind, defaultdict):
        with suppress(AttributeError):  # it is not set
            named[name] = object.__getattribute__(value, name)
    return partial(_rebuilt, kind, False), {_Attribute(k): v for k, v in named.items()} | items


def _rebuilt(kind: Any, is_own_dict: bool, parts: dict[Any, Any]) -> Any:
    """It runs no constructor, and no method of a subclass, which may forbid writing."""
    made = kind.__new__(kind)
    for key, part in parts.items():
        if isinstance(key, _Attribute):
            object.__setattr__(made, key.name, part)
        else:
            dict_type_of(made).__setitem__(made, key, part)
    if is_own_dict:
        object.__setattr__(made, "__dict__", made)
    return made


def dict_type_of(table: Any) -> Any:
    """Return the built-in type whose methods may write to a dict of any subclass."""
    return OrderedDict if issubclass(type(table), OrderedDict) else dict


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return an object's own attributes, or None if it has no plain table of them."""
    slot = _attribute_slot(type(value))  # type: ignore[arg-type]
    found = None if slot is None else slot.__get__(value)
    return found if issubclass(type(found), dict) else None


@lru_cache(maxsize=1024)
def _attribute_slot(kind: Any) -> Any:
    slot = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    return slot if issubclass(type(slot), GetSetDescriptorType | MemberDescriptorType) else None


def library_of(thing: Any) -> str:
    """Name the top-level package that a class or a function comes from."""
    return str(thing.__module__).partition(".")[0]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in an operation's arguments or result."""
    kind = type(value)
    if issubclass(kind, Tensor):
        yield value
    elif issubclass(kind, _HOLDERS):
        for item in dict.values(value) if issubclass(kind, dict) else value:
            if issubclass(type(item), Tensor):
                yield item
            elif issubclass(type(item), _HOLDERS):
                yield from tensors_in(item)


def bytes_in(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.itemsize for t in tensors if not torch.nn.parameter.is_lazy(t))


def remember(table: dict[Any, _T], key: Any, value: _T, most: int) -> _T:
    """Store ``value`` as the newest entry, and forget the oldest if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value
