"""Look into a user's object without running any of its code.

``getattr``, ``len`` and even ``isinstance`` call hooks of the object's class, which may raise, load
something or count the call. So ask about its type, and use the built-in types' own methods.
"""

import threading
import weakref
from contextlib import suppress
from functools import lru_cache
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_BUILT_IN = (GetSetDescriptorType, MemberDescriptorType)


class Opaque(Exception):
    """An object cannot be looked into safely. The message names its type."""


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return an object's own attributes, or None if it has no table of them."""
    kind: Any = type(value)
    if kind is threading.local:
        return vars(value)  # type: ignore[no-any-return]
    slot = _attribute_slot(kind)
    if slot is None:
        return None
    if not issubclass(type(slot), _BUILT_IN):
        raise Opaque(kind.__name__)
    found = slot.__get__(value)
    return found if issubclass(type(found), dict) else None


def behind_proxy(value: Any) -> Any:
    """Return what a ``weakref.proxy`` stands for, or None if that is gone. Others pass through."""
    if type(value) not in weakref.ProxyTypes:
        return value
    with suppress(ReferenceError, AttributeError):
        return value.__sizeof__.__self__
    return None


@lru_cache(maxsize=1024)
def _attribute_slot(kind: Any) -> Any:
    return next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
