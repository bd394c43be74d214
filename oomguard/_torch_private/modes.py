"""Seeing single operators and functions, and hiding ours from others.

PyTorch notices a dispatch mode, and under one swaps some formulas for others that round differently
or need more temporaries. A function mode changes nothing but the transformer layers' fast path. So
a call that may well fit is watched only by function modes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._errors import note_in_passing

_C: Any = torch._C
_TRACER = _C._parse_dispatch_key("Tracer")
_NUMBERS = (bool, int, float, complex)

count_function_modes: Callable[[], int] = _C._len_torch_function_stack


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled and tensor subclasses to themselves."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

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
            note_in_passing(error)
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


class FunctionMode(TorchFunctionMode):
    """A function mode of ours. Compiled code does not meet it, and `without_our_modes` lifts it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class unobserved:
    """Hide our own bookkeeping from every mode, a rehearsed memory limit included."""

    __slots__ = ("_dispatch", "_functions")

    def __enter__(self) -> None:
        self._functions, self._dispatch = _C.DisableTorchFunction(), _C._DisableTorchDispatch()
        self._functions.__enter__()
        self._dispatch.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._dispatch.__exit__(*details)
        self._functions.__exit__(*details)


def function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(count_function_modes()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def add_mode(mode: TorchFunctionMode) -> None:
    """Put a function mode under the others, which may then be left before or after it.

    Only the mode of ``set_default_device`` stays lower: it insists on the bottom.
    """
    stack = function_modes()
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    devices = sum(other is default for other in stack[:1])
    set_function_modes([*stack[:devices], mode, *stack[devices:]])


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take a function mode off the stack, wherever it is. Say whether it was there."""
    stack = function_modes()
    others = [other for other in stack if other is not mode]
    set_function_modes(others)
    return len(others) < len(stack)


@contextmanager
def without_our_modes() -> Iterator[None]:
    stack = function_modes()
    try:
        set_function_modes([mode for mode in stack if not isinstance(mode, FunctionMode)])
        yield
    finally:
        set_function_modes(stack)


def has_dispatch_mode(attribute: str) -> bool:
    """Say whether one that has this ``attribute`` is on."""
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return any(hasattr(mode, attribute) for mode in modes)


def is_symbolic() -> bool:
    """Say whether operators are being recorded or faked, as they are for a compiler."""
    return has_dispatch_mode("_mode_key")


@cache
def _has_kernel(name: str, key: str) -> bool:
    with suppress(RuntimeError):  # TorchScript's own operators are unknown to the dispatcher
        return bool(_C._dispatch_has_kernel_for_dispatch_key(name, getattr(_C.DispatchKey, key)))
    return False
