"""Look at the user's own operations between model calls, for the short whiles that need it.

None is caught or tried again. A step that has room, and that leaves nothing behind, is not watched.
"""

from typing import Any

from .. import _torch_private as private
from .._plans.replay import pending
from .._plans.watch import written_by
from .leaks import Pile


class Between(private.FunctionMode):
    """Has a replay's tensors copied before they are overwritten, and shows a pile what is made."""

    def __init__(self) -> None:
        super().__init__()
        self.pile: Pile | None = None
        self._is_on = False

    def update(self) -> None:
        if not (pending or self.pile):
            self.remove()
        elif not self._is_on:
            self._is_on = True
            private.add_mode(self)

    def remove(self) -> None:
        """From inside a call that it has passed on, such as ``backward``, this has to wait."""
        self._is_on = self._is_on and not private.remove_mode(self)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in written_by(func, args, kwargs) if pending else ():
            with private.without_function_modes():
                for replays in pending:
                    replays.before_write(tensor)
        result = func(*args, **kwargs)
        if self.pile is not None:
            self.pile.note(result, (args, kwargs))
        return result
