"""What PyTorch keeps for each thread, and our ``with`` blocks change."""

from typing import Any

import torch

from .modes import function_modes, set_function_modes

_C: Any = torch._C


def saved_hooks_are_free() -> bool:
    """Say whether saved-tensor hooks may be set without displacing someone else's."""
    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return False
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        return innermost_saved_hook() is None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return True
    except RuntimeError:
        return False


def innermost_saved_hook() -> object:
    """Return the pack hook that is in force, or None, as also where PyTorch is too old to tell."""
    look = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return look and (look(False) or [None])[0]


class ThreadState:
    def __init__(self) -> None:
        self._modes, self._dispatch_modes = function_modes(), _C._len_torch_dispatch_stack()
        self._had_no_hooks = saved_hooks_are_free()
        self._switches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._excluded = _C._dispatch_tls_local_exclude_set()
        with (functions := _C.DisableTorchFunction()):  # whose end puts back what it has found
            self._functions = functions

    def restore(self) -> None:
        self._functions.__exit__(None, None, None)
        set_function_modes(self._modes)
        while _C._len_torch_dispatch_stack() > self._dispatch_modes:
            _C._pop_torch_dispatch_stack(None)
        while self._had_no_hooks and not saved_hooks_are_free():
            _C._autograd._saved_tensors_hooks_enable()
            if not saved_hooks_are_free():
                _C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(self._switches[0])
        torch.set_autocast_cache_enabled(self._switches[1])
        for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
            _C._dispatch_tls_set_dispatch_key_excluded(key, self._excluded.has(key))
