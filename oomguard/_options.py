"""The guard's options, checked once for every way in."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, wraps
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from ._report.events import Event
from ._sizes import parse_size

_F = TypeVar("_F", bound=Callable[..., None])
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)
_READERS: dict[str, tuple[Callable[[str], Any], str]] = {  # each with what it takes
    "exact": (lambda text: _SWITCH[text.lower()], "1 or 0"),
    "micro_batch": (int, "a whole number, 1 or more"),
    "min_micro_batch": (int, "a whole number, 1 or more"),
    "batch_dim": (int, "a whole number, 0 or more"),
    "wait": (float, "a number of seconds, 0 or more"),
    "on_event": (pkgutil.resolve_name, "a function that can be imported, as module:function"),
    "host_memory": (str, "a number of bytes or text such as 16GiB"),
}


@dataclass(frozen=True)
class Options:
    exact: bool = False
    micro_batch: int | None = None
    min_micro_batch: int = 1
    batch_dim: int | None = None
    wait: float = 60.0
    on_event: Callable[[Event], object] | None = None
    host_memory: int | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact must be True or False, not {self.exact!a}")
        _check_number("min_micro_batch", self.min_micro_batch, Integral, least=1)
        _check_number("wait", self.wait, Real, least=0)
        if self.batch_dim is not None:
            _check_number("batch_dim", self.batch_dim, Integral, least=0)
        if self.micro_batch is not None:
            _check_number("micro_batch", self.micro_batch, Integral, least=1)
            if self.micro_batch < self.min_micro_batch:
                raise ValueError(
                    f"micro_batch ({self.micro_batch}) must not be below "
                    f"min_micro_batch ({self.min_micro_batch})"
                )
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError(f"on_event must be a function of one event, not {self.on_event!a}")
        self.host_bytes  # noqa: B018

    @cached_property
    def host_bytes(self) -> int | None:
        size = self.host_memory
        return None if size is None else parse_size(size, "host_memory", least=0)


NAMES = [each.name for each in fields(Options)]


def checked(options: dict[str, Any]) -> Options:
    """Return the options that were passed on by name, and the others from the environment."""
    for name in options.keys() - NAMES:
        raise TypeError(f"there is no option {name!a}. The options are: {', '.join(NAMES)}")
    return Options(**_completed(options))


def with_environment(method: _F) -> _F:
    """Have the environment, and only then the signature, supply the options that are not given."""

    @wraps(method)
    def completing(self: object, **given: Any) -> None:
        method(self, **_completed(given))

    return cast(_F, completing)


def from_environment(name: str) -> tuple[str, str]:
    """Return the variable for an option, and its text. cmd.exe leaves quotes and spaces on that."""
    variable = f"OOMGUARD_{name.upper()}"
    return variable, os.environ.get(variable, "").strip(" \t\r\n\"'")


def _completed(given: dict[str, Any]) -> dict[str, Any]:
    found = dict(given)
    for name in _READERS.keys() - given.keys():
        variable, text = from_environment(name)
        if text:
            read, takes = _READERS[name]
            try:
                found[name] = read(text)
                Options(**{name: found[name]})
            except (AttributeError, ImportError, KeyError, TypeError, ValueError):
                raise ValueError(f"{variable} must be {takes}, not {text!a}") from None
    return found


def _check_number(name: str, value: float, kind: type, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        what = "a whole number" if kind is Integral else "a number"
        raise TypeError(f"{name} must be {what}, not {value!a}")
    if not value >= least:
        raise ValueError(f"{name} must be {least} or more, not {value!a}")
