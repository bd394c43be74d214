"""Carry PyTorch training through out-of-memory errors with the same effective batch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from ._errors import ApproximateStepWarning as ApproximateStepWarning
    from ._errors import OOMGuardError as OOMGuardError
    from ._guard.accumulate import accumulate as accumulate
    from ._guard.block import install as install
    from ._guard.block import oomguard as oomguard
    from ._guard.block import uninstall as uninstall
    from ._guard.in_pieces import in_pieces as in_pieces
    from ._guard.scope import suspended as suspended
    from ._report.events import events as events
    from ._report.summary import summary as summary

# Names load on first use, so that the command line starts without importing torch.
_HOMES = {
    "ApproximateStepWarning": "._errors",
    "OOMGuardError": "._errors",
    "accumulate": "._guard.accumulate",
    "events": "._report.events",
    "in_pieces": "._guard.in_pieces",
    "install": "._guard.block",
    "oomguard": "._guard.block",
    "summary": "._report.summary",
    "suspended": "._guard.scope",
    "uninstall": "._guard.block",
}
__all__ = list(_HOMES)


def load_ipython_extension(shell: Any) -> None:
    """``%load_ext oomguard`` guards every later cell."""
    _import_module("._guard.block", __name__).install()
    shell.events.register("post_run_cell", _after_cell)


def unload_ipython_extension(shell: Any) -> None:
    shell.events.unregister("post_run_cell", _after_cell)
    _import_module("._guard.block", __name__).uninstall()


def _after_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    _import_module("._guard.block", __name__).explain_uncaught(error)


def __getattr__(name: str) -> object:
    if name in ("lightning", "testing", "yolov5"):
        return _import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'oomguard' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
