"""Find the state that some code can change: what it names, and what that code names in turn.

So a model that merely holds its trainer or its data set does not lead into them. The user's own
functions are followed to any depth, an installed library's a short way, and PyTorch's and Python's
not at all. Like `_tree`, this runs none of the objects' own code.
"""

import sys
import sysconfig
import threading
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_private as private
from .._device.generators import is_generator
from .._errors import HOME, TORCH, Unfit
from .._tree import Tree, attributes_of, library_of

_MOST_ITEMS = 2**20  # in all containers. An array counts one for each 64 bytes.
_LIBRARY_DEPTH = 3  # of calls
_PLAIN = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})
_IMPLIED = (  # methods that run without being named
    *("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__iadd__", "__next__"),
    *("__enter__", "__exit__"),
)
_NAMESPACES = "SimpleNamespace", "Namespace", "UserDict", "UserList", "_local"
_STANDARD = sysconfig.get_path("stdlib"), "<frozen"


class Reach:
    """Raises `Unfit` for state that could not be put back."""

    def __init__(self, roots: Iterable[Any], values: Iterable[Any] = ()) -> None:
        """Each of ``roots`` is called. Of ``values`` all attributes count, named or not."""
        self.modules: list[nn.Module] = []
        self.tables: list[dict[Any, Any]] = []  # taken whole
        self.entries: list[tuple[Any, str]] = []  # of globals, classes, slots and cells
        self.others: list[Any] = []  # lists, sets, arrays and random generators
        self.tensors: list[Tensor] = []
        self.names = set(_IMPLIED)
        self._unnamed: dict[str, list[tuple[Any, Any]]] = defaultdict(list)  # with their owners
        self._seen: set[Any] = set()
        self._pending = deque((each, 0) for each in (*roots, *values, *private.global_hooks()))
        self._items = 0
        for each in values:
            self.names.update(attributes_of(each) or ())
        while self._pending:
            value, depth = self._pending.popleft()
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(value, depth)

    def add_arguments(self, arguments: Tree) -> None:
        """Take the containers and the arrays that a call is given, and not what they lead to."""
        for each in arguments.containers.values():
            self.others += [each] * (type(each) is list)
            tables: Any = each, attributes_of(each)
            self.tables += [t for t in tables if issubclass(type(t), dict)]
            self.entries += [(each, slot) for slot in _slots_of(type(each))]  # type: ignore[arg-type]
        for each in arguments.leaves.values():
            if type(each).__name__ == "ndarray":
                self._add(each, 0)

    def _follow(self, values: Iterable[Any], depth: int) -> None:
        self._pending.extend((each, depth) for each in values if type(each) not in _PLAIN)

    def _add(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, nn.Module):
            self._add_module(value)
        elif kind is FunctionType:
            self._add_function(value, depth)
        elif issubclass(kind, dict | list | tuple | set | deque):
            self._add_container(value, depth)
        elif kind in (bytearray, array) or (kind.__name__ == "ndarray" and value.flags.writeable):
            self._count(
                value, (value if hasattr(kind, "nbytes") else memoryview(value)).nbytes // 64
            )
            self.others.append(value)
        elif is_generator(value):
            self.others.append(value)
        elif issubclass(kind, type):
            self._add_class(value, depth)
        elif kind is ModuleType:
            if _origin(vars(value).get("__file__")) == "user":
                self._add_named(vars(value), vars(value), depth)
        elif kind in (MethodType, staticmethod, classmethod):
            self._follow((value.__func__, getattr(value, "__self__", None)), depth)
        elif kind in (property, cached_property):
            self._follow([value.fget if kind is property else value.func], depth)
        elif issubclass(kind, partial):
            state: Any = partial.__reduce__(value)[2]
            function, args, kwargs, _ = state
            self._follow((function, *args, *kwargs.values()), depth)
        elif kind in weakref.ProxyTypes:
            with suppress(ReferenceError, AttributeError):  # what it stood for is gone
                self._follow([value.__sizeof__.__self__], depth)
        elif _is_followed(kind) or kind.__name__ in _NAMESPACES or library_of(kind) == "torch":
            self._add_object(value, depth)
        elif hasattr(kind, "__next__") and not hasattr(kind, "write"):
            raise Unfit(f"uses an iterator, which cannot be put back ({kind.__name__})")

    def _add_module(self, module: nn.Module) -> None:
        self.modules.append(module)
        if isinstance(module, torch.jit.ScriptModule):
            if "prim::SetAttr" in str(getattr(module, "inlined_graph", "")):
                raise Unfit("changes attributes inside TorchScript")
            return self._follow((*module.children(), *module.buffers(recurse=False)), 0)
        parameters, *tables = private.tables_of(module)
        self.tables += [vars(module), parameters, *tables]
        for table in filter(None, tables):
            self._follow(table.values(), 0)
        own = vars(module).keys() - private.MODULE_INTERNALS
        self._add_named({name: vars(module)[name] for name in own}, None, 0)
        self._pending.append((type(module), 0))

    def _add_object(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        table = vars(value) if kind is threading.local else attributes_of(value)
        if table is not None and id(table) not in self._seen:
            self._seen.add(id(table))
            self.tables.append(table)
            self._add_named(table, None, depth)
        self.names.update(["data"] * (kind.__name__ in ("UserDict", "UserList")))
        for slot in _slots_of(kind):
            self.entries.append((value, slot))
            with suppress(AttributeError):  # it is not set
                self._add_named({slot: object.__getattribute__(value, slot)}, None, depth)
        self._pending.append((kind, depth))

    def _add_container(self, value: Any, depth: int) -> None:
        base: Any = next(k for k in (dict, list, tuple, set, deque) if issubclass(type(value), k))
        self._count(value, base.__len__(value))
        if base is not tuple:
            (self.tables if base is dict else self.others).append(value)
        self._follow(dict.values(value) if base is dict else base.__iter__(value), depth)
        if _is_followed(type(value)):  # type: ignore[arg-type]
            self._add_object(value, depth)

    def _add_class(self, kind: Any, depth: int) -> None:
        for base in filter(_is_followed, kind.__mro__):
            if (id(base), "members") not in self._seen:
                self._seen.add((id(base), "members"))
                self._add_named(vars(base), base, depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        origin, names = _origin(code.co_filename), _names_in(code)
        depth = 0 if origin == "user" else depth + 1
        if depth > _LIBRARY_DEPTH:
            return
        for cell in function.__closure__ or ():  # where even a trusted decorator has its function
            self.entries.append((cell, "cell_contents"))
            with suppress(ValueError):  # it is empty
                self._follow([cell.cell_contents], depth - (origin is None))
        if origin is None:
            return
        for name in names - self.names:
            self.names.add(name)
            for owner, value in self._unnamed.pop(name, ()):
                self._add_named({name: value}, owner, depth)
        table = function.__globals__
        self._add_named({name: table[name] for name in names & table.keys()}, table, depth)
        self._follow((*(function.__defaults__ or ()), vars(function) or None), depth)

    def _add_named(self, table: Any, owner: Any, depth: int) -> None:
        """Follow the entries that are named, now or later. An ``owner`` is not taken whole."""
        for name, value in table.items():
            if owner is None and type(value) in _PLAIN:
                continue
            if name not in self.names:
                self._unnamed[name].append((owner, value))
                continue
            if owner is not None and type(value) not in (FunctionType, ModuleType, type):
                self.entries.append((owner, name))
            if type(value) not in _PLAIN:
                self._pending.append((value, depth))

    def _count(self, value: Any, items: int) -> None:
        self._items += items
        if self._items > _MOST_ITEMS:
            raise Unfit(f"uses a {type(value).__name__} that is too large to put back")


@lru_cache(maxsize=4096)
def _origin(file: str | None) -> str | None:
    """Say whether a file is the "user"'s or a "library"'s. None: its code is trusted."""
    if not file or file.startswith((HOME, TORCH)):
        return None
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return None if file.startswith(_STANDARD) else "user"


@lru_cache(maxsize=4096)
def _is_followed(kind: type) -> bool:
    home = sys.modules.get(str(kind.__module__))
    if type(home) is not ModuleType or kind.__module__ == "__main__":
        return True
    return _origin(vars(home).get("__file__")) is not None and library_of(kind) != "numpy"


@lru_cache(maxsize=8192)
def _names_in(code: CodeType) -> frozenset[str]:
    """A string counts too, since it may go to ``getattr``."""
    strings = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset((*code.co_names, *strings)).union(*inner)


@lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    members = (item for base in filter(_is_followed, kind.__mro__) for item in vars(base).items())
    return [name for name, each in members if type(each) is MemberDescriptorType]
