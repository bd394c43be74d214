"""The process-wide switches that choose a kernel, such as ``sdpa_kernel`` and ``cudnn.flags``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .modes import FunctionMode, function_modes, set_function_modes

_C: Any = torch._C
_NAMES = [
    *((f"_get_{n}_sdp_enabled", f"_set_sdp_use_{n}") for n in ("flash", "mem_efficient", "math")),
    *((f"_get_{n}_sdp_enabled", f"_set_sdp_use_{n}") for n in ("cudnn", "overrideable", "fa3")),
    *(
        (f"_get_{name}", f"_set_{name}")
        for name in (
            *("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"),
            *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel"),
            *("mkldnn_enabled", "mkldnn_deterministic", "cublas_allow_fp16_accumulation"),
            *("cudnn_allow_tf32", "float32_matmul_precision"),
        )
    ),
]
# A switch comes before those that it also sets, or that inherit from it.
_PRECISIONS = [("generic", "all")]
_PRECISIONS += [(b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
_HAS_PRECISIONS = hasattr(_C, "_get_fp32_precision_getter")
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    *((getattr(_C, read), getattr(_C, write)) for read, write in _NAMES if hasattr(_C, read)),
    *(
        (partial(_C._get_fp32_precision_getter, *k), partial(_C._set_fp32_precision_setter, *k))
        for k in _PRECISIONS * _HAS_PRECISIONS
    ),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
]


class Settings:
    """What else a forward's kernels depend on, kept so that backward can run it again."""

    def __init__(self) -> None:
        self._switches = [_read(read) for read, _ in _SWITCHES]
        self._dtype = torch.get_default_dtype()  # Lightning sets it around the forward alone
        # The default device is a function mode, and backward drops it.
        self._modes = [mode for mode in function_modes() if not isinstance(mode, FunctionMode)]

    def _apply(self, modes: list[Any]) -> None:
        torch.set_default_dtype(self._dtype)
        set_function_modes(modes)
        for (read, write), value in zip(_SWITCHES, self._switches, strict=True):
            if value is not None and _read(read) != value:
                write(value)

    @contextmanager
    def again(self) -> Iterator[None]:
        present, modes = Settings(), function_modes()
        try:
            self._apply(self._modes)
            with _C._EnableTorchFunction():  # which a tensor subclass's backward turns off
                yield
        finally:
            present._apply(modes)


def allows_tf32() -> bool:
    """Say whether CUDA may use TF32 for matrix products."""
    if _HAS_PRECISIONS:
        return bool(_C._get_fp32_precision_getter("cuda", "matmul") == "tf32")
    return bool(_C._get_cublas_allow_tf32())


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # an old TF32 flag, which the newer ones contradict
        return None
