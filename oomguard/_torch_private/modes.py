"""Seeing single operators, and hiding ours from others.

PyTorch notices a dispatch mode. Under one it sums gradients out of place and swaps many formulas
for ones with more temporaries, which can kill a step that would have fitted. So a mode that runs
while there is still room is *quiet*: it stays off PyTorch's stack of modes, and operators reach it
through a dispatch key that PyTorch itself does not use. Both the key and the list of quiet modes
follow backward onto its threads.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from .._errors import passing_note

_C: Any = torch._C
_KEY_NAME = "DeferredInit"  # set aside for torchdistx
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_KEYS = _KEY and _C.DispatchKeySet(_KEY)
_PYTHON = _C.DispatchKey.Python
_TRACER = _C._parse_dispatch_key("Tracer")
_NUMBERS = (bool, int, float, complex)
_SLOT = "oomguard.quiet_modes"
_libraries: dict[str, Any] = {}
_routed: set[str] = set()
_routing = threading.Lock()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled and tensor subclasses to themselves."""

    supports_higher_order_operators = True
    is_quiet = False  # where possible. It is not shown views, and is slower with grad enabled.

    def __init__(self) -> None:
        super().__init__()
        self.note_in_passing = passing_note()
        self._quiet_before: tuple[DispatchMode, ...] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        if not self.is_quiet or not _can_be_quiet():
            return super().__enter__()
        self._quiet_before = _quiet_modes()
        _set_quiet_modes((*self._quiet_before, self))
        return self

    def __exit__(self, *details: Any) -> None:
        before, self._quiet_before = self._quiet_before, None
        if before is None:
            super().__exit__(*details)
        else:
            _set_quiet_modes(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if types and any(k.__torch_dispatch__ is not Tensor.__torch_dispatch__ for k in types):
            if is_symbolic():  # fake tensors leave it to their own mode, which comes after us
                return func(*args, **(kwargs or {}))
            return NotImplemented  # the subclass goes first, and we see the operations it runs
        if args and type(args[0]) in _NUMBERS:
            args = _wrapped_again(func, args)
        try:
            if not _C._is_tracing():
                return self.run(func, args, kwargs or {})
            # torch.jit.trace records a convolution further in, where a mode has switched it off.
            with _C._SetExcludeDispatchKeyGuard(_TRACER, False):
                return self.run(func, args, kwargs or {})
        except RuntimeError as error:
            self.note_in_passing(error)
            raise

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def decomposed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a composite operator's parts through this mode, or return NotImplemented.

        Autograd normally takes composites apart before a mode sees them. Inference mode does not.
        """
        if not _has_kernel(func.name(), "CompositeImplicitAutograd"):
            return NotImplemented
        with self:
            return func._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _wrapped_again(func: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mode is given a trace's constants as numbers, which few operators take for a tensor."""
    if _C._should_allow_numbers_as_tensors(func.overloadpacket.__name__):
        return args
    return tuple(
        torch.tensor(value) if type(value) in _NUMBERS and str(wanted.type) == "Tensor" else value
        for value, wanted in zip(args, func._schema.arguments, strict=False)
    )


class unobserved:
    """Hide our own bookkeeping from every mode, a rehearsed memory limit included."""

    __slots__ = ("_dispatch", "_functions", "_quiet")

    def __enter__(self) -> None:
        self._functions = _C.DisableTorchFunction()
        self._dispatch = _C._DisableTorchDispatch()
        self._quiet = _C._ExcludeDispatchKeyGuard(_KEYS) if _libraries else nullcontext()
        self._functions.__enter__()
        self._dispatch.__enter__()
        self._quiet.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._quiet.__exit__(*details)
        self._dispatch.__exit__(*details)
        self._functions.__exit__(*details)


@contextmanager
def without_dispatch_mode(mode: TorchDispatchMode | None) -> Iterator[None]:
    """Take ``mode`` off for a while, if it is quiet or the innermost."""
    if mode is not None and _python_dispatch._get_current_dispatch_mode() is mode:
        with _python_dispatch._pop_mode_temporarily():
            yield
    elif mode is not None and mode in (quiet := _quiet_modes()):
        _set_quiet_modes(tuple(other for other in quiet if other is not mode))
        try:
            yield
        finally:
            _set_quiet_modes(quiet)
    else:
        yield


@contextmanager
def aloud() -> Iterator[None]:
    """Put the quiet modes on PyTorch's stack for a while. A forward runs quicker that way."""
    quiet, inner = _quiet_modes(), _swap_stack([])
    try:
        _swap_stack([*(mode for mode in quiet if mode not in inner), *inner])
        if quiet:
            _set_quiet_modes(())
        yield
    finally:
        _swap_stack(inner)
        if quiet:
            _set_quiet_modes(quiet)


def is_symbolic() -> bool:
    """Say whether operators are being recorded or faked, as they are for a compiler."""
    count = _C._len_torch_dispatch_stack()
    return bool(count) and any(
        hasattr(_C._get_dispatch_stack_at(i), "_mode_key") for i in range(count)
    )


def route_new_operators() -> None:
    """Show quiet modes the operators that libraries have defined since the last time."""
    if not _libraries:
        return
    names = _C._dispatch_get_all_op_names()
    with _routing:
        for name in set(names) - _routed if len(names) > len(_routed) else ():
            with suppress(RuntimeError):  # a name without a schema, or without a library yet
                _route(name)
                _routed.add(name)


def _route(name: str) -> None:
    space, _, full = name.partition("::")
    packet, _, overload = full.partition(".")
    schema = _C._dispatch_find_schema_or_throw(f"{space}::{packet}", overload).schema()
    aliases = [each.alias_info for each in schema.arguments if each.alias_info]
    is_view = bool(aliases) and not any(alias.is_write for alias in aliases)
    has_own = _has_kernel(name, "CPU") or _has_kernel(name, "CUDA")
    is_composite = _has_kernel(name, "CompositeImplicitAutograd") and not has_own
    if (is_view and packet != "lift_fresh") or is_composite:
        return
    if space not in _libraries:
        _libraries[space] = _C._dispatch_library("IMPL", space, "")
    kernel = partial(_on_operator, (space, packet, overload or "default"))
    _libraries[space].impl(full, _KEY_NAME, kernel, True)


@cache
def _has_kernel(name: str, key: str) -> bool:
    with suppress(RuntimeError):  # TorchScript's own operators are unknown to the dispatcher
        return bool(_C._dispatch_has_kernel_for_dispatch_key(name, getattr(_C.DispatchKey, key)))
    return False


@cache
def _operator(path: tuple[str, ...]) -> Any:
    return reduce(getattr, path, torch.ops)


def _on_operator(path: tuple[str, ...], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    func, modes = _operator(path), _quiet_modes()
    with _C._ExcludeDispatchKeyGuard(_KEYS), _C.DisableTorchFunction():
        is_alone = len(modes) == 1 and not keys.has(_PYTHON)
        if is_alone and not torch.is_grad_enabled() and not _C._are_functorch_transforms_active():
            if _C._dispatch_tls_is_dispatch_key_excluded(_PYTHON):
                return func(*args, **kwargs)
            return modes[0].__torch_dispatch__(func, (), args, kwargs)
        # The key comes before autograd, which must save its tensors once however often the
        # operator is tried. So for this one operator the modes go onto PyTorch's stack after all.
        if is_symbolic():
            return func(*args, **kwargs)
        inner = _swap_stack([])
        _swap_stack([*(mode for mode in modes if mode not in inner), *inner])
        try:
            return func(*args, **kwargs)
        finally:
            _swap_stack(inner)


def _swap_stack(modes: list[Any]) -> list[Any]:
    before = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)
    return before[::-1]


def _quiet_modes() -> tuple[DispatchMode, ...]:
    return tuple(_C._get_obj_in_tls(_SLOT)) if _C._is_key_in_tls(_SLOT) else ()


def _set_quiet_modes(modes: tuple[DispatchMode, ...]) -> None:
    stashed = list(modes)
    references = sys.getrefcount(stashed)
    _C._stash_obj_in_tls(_SLOT, stashed)
    if sys.getrefcount(stashed) == references:  # an older PyTorch releases what it never took
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))
    if not modes and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(_SLOT)  # or the thread's end would need Python to release it
    _C._dispatch_tls_set_dispatch_key_included(_KEY, bool(modes))


def _can_be_quiet() -> bool:
    if _C._len_torch_dispatch_stack() or not _claim_key():  # another mode is noticed anyway
        return False
    # Compiled code is tied to the dispatch keys that it met, and would be compiled again.
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    compiles = any(backend is not None for backend in list(backends.values()))
    return not compiles and not _C._dispatch_tls_is_dispatch_key_excluded(_KEY)


@cache
def _claim_key() -> bool:
    """Take the key, once, unless another library has. Its kernels do nothing until it is set."""
    with _routing:
        if _libraries:
            return True
        # MPS has kernels of its own for operators that are composite elsewhere.
        if _KEY is None or _C._dispatch_has_backend_fallback(_KEY) or torch.backends.mps.is_built():
            return False
        _libraries["_"] = _C._dispatch_library("IMPL", "_", _KEY_NAME)
        _libraries["_"].fallback_fallthrough(_KEY_NAME)
    route_new_operators()
    return True
