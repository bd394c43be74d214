"""The process-wide switches that choose a kernel, such as ``sdpa_kernel`` and ``cudnn.flags``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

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


def kernel_switches() -> list[Any]:
    return [_read(read) for read, _ in _SWITCHES]


@contextmanager
def switched_to(values: list[Any]) -> Iterator[None]:
    """Set the switches for a while as `kernel_switches` once found them."""
    before = kernel_switches()
    if before == values:
        yield
        return
    try:
        _write(values)
        yield
    finally:
        _write(before)


def allows_tf32(operation: str) -> bool:
    """Say whether CUDA may use TF32 for ``operation``: "matmul", "conv" or "rnn"."""
    if _HAS_PRECISIONS:
        return bool(_C._get_fp32_precision_getter("cuda", operation) == "tf32")
    return bool(
        _C._get_cublas_allow_tf32() if operation == "matmul" else _C._get_cudnn_allow_tf32()
    )


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # an old TF32 flag, which the newer ones contradict
        return None


def _write(values: list[Any]) -> None:
    for (read, write), value in zip(_SWITCHES, values, strict=True):
        if value is not None and _read(read) != value:
            write(value)
