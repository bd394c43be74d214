"""See whether a forward does anything that could not be undone."""

import weakref
from typing import Any

import torch

from .. import _device
from .. import _torch_private as private
from .._tree import tensors_in
from .effects import effects_of, written_by

EDITS = "edits its input, a weight or a large buffer in place"


class Watch(private.DispatchMode):
    """Notices collectives, writes to tensors from outside, and tensors that outlive the call.

    ``restorable`` are the storages that may be written, and ``inputs`` the call's arguments.
    """

    is_quiet = True

    def __init__(self, restorable: set[int | None], inputs: Any) -> None:
        super().__init__()
        self.objection: str | None = None
        self._own = set(restorable)
        with private.without_function_modes():
            self._from_inputs = {private.storage_id(tensor) for tensor in tensors_in(inputs)}
        self._made: list[weakref.ref[torch.UntypedStorage]] = []

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if effects_of(func).collective:
            self.object("talks to other ranks")
        elif any(private.storage_id(t) not in self._own for t in written_by(func, args, kwargs)):
            self.object(EDITS)
        result = self.execute(func, args, kwargs)
        read = {private.storage_id(tensor) for tensor in tensors_in((args, kwargs))}
        name = func.overloadpacket.__name__
        takes_values = not name.startswith("new_") and not name.endswith("_like")
        tainted = takes_values and not read.isdisjoint(self._from_inputs)
        for tensor in tensors_in(result):
            key = private.storage_id(tensor)
            if key is not None and (key not in read or func is torch.ops.aten.lift_fresh.default):
                self._own.add(key)
                self._from_inputs.discard(key)  # an address can be used again
                if tainted:
                    self._made.append(weakref.ref(tensor.untyped_storage()))
            if tainted and key in self._own:
                self._from_inputs.add(key)
        return result

    def execute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def object(self, reason: str) -> None:
        self.objection = self.objection or reason

    def depends_on_inputs(self, tensor: torch.Tensor) -> bool:
        return private.storage_id(tensor) in self._from_inputs

    def leaked(self) -> bool:
        """Say whether somebody still holds a tensor that was computed from the inputs."""
        if self._has_survivors():
            _device.free_cache(collect=True)
        return self._has_survivors()

    def _has_survivors(self) -> bool:
        return any(reference() is not None for reference in self._made)
