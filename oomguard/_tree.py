"""Take nested arguments and results apart, and put them together again."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Iterator
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Path = tuple[Hashable, ...]
Leaves = dict[Path, Any]

_CONSTANTS = (
    *(type(None), str, bytes, Number, Enum, PurePath, slice, range, type, type(...), frozenset),
    *(FunctionType, BuiltinFunctionType, torch.Size, torch.dtype, torch.device),
)
_HOLDERS = (list, tuple, dict)

# Their objects ride along in batches, as a BatchEncoding's encodings do, and models only read them.
_DATA_LIBRARIES = ("numpy", "tokenizers", "PIL", "datetime", "uuid")


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """The key of an object's attribute, which must not collide with the keys of its items."""

    name: str


@dataclasses.dataclass
class Node:
    """A container without its contents. A child that is None stands for a leaf."""

    make: Callable[[dict[Any, Any]], Any]
    children: dict[Any, "Node | None"]
    is_list: bool = False


@dataclasses.dataclass
class Tree:
    """A value as its containers and its leaves. Only ``leaves`` holds tensors."""

    root: Node | None
    leaves: Leaves

    def build(self, leaves: Leaves | None = None) -> Any:
        """Return a copy of the value, in fresh containers, with other leaves if they are given."""
        return _build(self.root, (), self.leaves if leaves is None else leaves)

    def tensors(self) -> dict[Path, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def lists(self) -> dict[Path, Node]:
        """Return the lists and plain tuples, outermost first."""
        return dict(_lists(self.root, ()))

    def opaque(self) -> str | None:
        """Name the type of a leaf that could change without our seeing it, if there is one."""
        for leaf in self.leaves.values():
            library = type(leaf).__module__.partition(".")[0]
            if not isinstance(leaf, (Tensor, *_CONSTANTS)) and library not in _DATA_LIBRARIES:
                return type(leaf).__name__
        return None


def flatten(
    value: Any, *, objects: bool = False, shifted: Collection[Path] = (), by: int = 0
) -> Tree:
    """Take ``value`` apart.

    ``objects`` also opens any other object through its attributes, which suits results: nobody
    else holds them yet. The items of the lists at ``shifted`` are numbered from ``by``.
    """
    leaves: Leaves = {}
    return Tree(_visit(value, (), (), leaves, objects, dict.fromkeys(shifted, by)), leaves)


def _visit(
    value: Any,
    path: Path,
    parents: tuple[int, ...],
    leaves: Leaves,
    objects: bool,
    shifts: dict[Path, int],
) -> Node | None:
    opened = None if id(value) in parents else _open(value, objects)
    if opened is None:
        leaves[path] = value
        return None
    make, items = opened
    node = Node(make, {}, is_list=type(value) in (list, tuple))
    for key, item in items.items():
        key = key + shifts.get(path, 0) if node.is_list else key
        node.children[key] = _visit(
            item, (*path, key), (*parents, id(value)), leaves, objects, shifts
        )
    return node


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in an operation's arguments or result."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _HOLDERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, _HOLDERS):
                yield from tensors_in(item)


def _open(
    value: Any, objects: bool
) -> tuple[Callable[[dict[Any, Any]], Any], dict[Any, Any]] | None:
    if isinstance(value, (Tensor, torch.nn.Module, *_CONSTANTS)):
        return None
    kind = type(value)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return lambda items: tuple.__new__(kind, items.values()), dict(enumerate(value))
    if kind in (list, tuple) or kind.__module__ == "torch.return_types":
        return lambda items: kind(list(items.values())), dict(enumerate(value))
    if kind is dict:
        return dict, value
    if isinstance(value, dict):
        return _record(value, dict.items(value))
    known = dataclasses.is_dataclass(value) or isinstance(value, UserDict | SimpleNamespace)
    if known or (objects and hasattr(value, "__dict__") and not isinstance(value, list | tuple)):
        return _record(value, ())
    return None


def _record(value: Any, items: Any) -> tuple[Callable[[dict[Any, Any]], Any], dict[Any, Any]]:
    """Open an object by its attributes and items. Rebuilding it runs none of its constructors."""
    kind: Any = type(value)
    names = list(getattr(value, "__dict__", ()))
    if dataclasses.is_dataclass(value) and not names:
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    factory = getattr(value, "default_factory", None) if isinstance(value, dict) else None

    def make(parts: dict[Any, Any]) -> Any:
        made = kind.__new__(kind)
        if factory is not None:
            made.default_factory = factory
        for key, part in parts.items():
            if isinstance(key, _Attribute):
                object.__setattr__(made, key.name, part)
            else:
                made[key] = part
        return made

    own = getattr(value, "__dict__", None) is value  # some attribute dicts are their own __dict__
    if own:
        return lambda parts: _own_dict(kind, parts), dict(items)
    return make, {_Attribute(name): getattr(value, name) for name in names} | dict(items)


def _own_dict(kind: Any, parts: dict[Any, Any]) -> Any:
    made = kind.__new__(kind)
    dict.update(made, parts)
    object.__setattr__(made, "__dict__", made)
    return made


def _build(node: Node | None, path: Path, leaves: Leaves) -> Any:
    if node is None:
        return leaves[path]
    return node.make({k: _build(child, (*path, k), leaves) for k, child in node.children.items()})


def _lists(node: Node | None, path: Path) -> Iterator[tuple[Path, Node]]:
    if node is not None:
        if node.is_list:
            yield path, node
        for key, child in node.children.items():
            yield from _lists(child, (*path, key))


def narrowed(tree: Tree, lists: Collection[Path], window: range) -> Tree:
    """Keep only the items in ``window`` of the lists at ``lists``. Leaves keep their paths."""
    leaves: Leaves = {}
    return Tree(_narrow(tree.root, (), tree.leaves, leaves, lists, window), leaves)


def _narrow(
    node: Node | None, path: Path, old: Leaves, new: Leaves, lists: Collection[Path], window: range
) -> Node | None:
    if node is None:
        new[path] = old[path]
        return None
    node = copy.copy(node)
    keys = window if path in lists else node.children
    node.children = {
        k: _narrow(node.children[k], (*path, k), old, new, lists, window) for k in keys
    }
    return node
