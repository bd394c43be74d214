"""The guard for a whole program, with no block."""

import atexit
import threading
from typing import Any

from ._guard.threads import Hold
from ._options import checked


class _Installed(threading.local):
    hold: Hold | None = None


_installed = _Installed()


def install(**options: Any) -> None:
    """Guard all that this thread runs from now on. The options are those of `oomguard`.

    Calling it again replaces the options.
    """
    hold = Hold(checked(options))
    uninstall()
    _installed.hold = hold


@atexit.register  # so that the last step reaches the log
def uninstall() -> None:
    """Undo `install`. Does nothing if this thread has not called it."""
    hold, _installed.hold = _installed.hold, None
    if hold is not None:
        hold.close()
