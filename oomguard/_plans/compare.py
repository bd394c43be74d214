"""Decide whether two runs gave the same result, up to rounding."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._errors import guard_error

# Relative error allowed in values and in gradients. One ReLU that rounding tips over moves a
# gradient far more than it moves a value.
_TOLERANCES = {
    torch.bfloat16: (5e-2, 2e-1),
    torch.float16: (1e-2, 1e-1),  # TF32 has the same ten bits
    torch.float32: (1e-4, 1e-2),
    torch.complex64: (1e-4, 1e-2),
}
FINE = _TOLERANCES[torch.float32][0]
_FLOAT64 = (1e-9, 1e-8)
_SAMPLED = 64
_MASKED = 1e30  # larger values, like NaN, would hide every difference beside them
_Sample = Tensor | list[float]


def tolerances(dtypes: Iterable[torch.dtype]) -> tuple[float, float]:
    """Return the tolerance for values and for gradients, by the coarsest of ``dtypes``."""
    return max((_TOLERANCES.get(dtype, _FLOAT64) for dtype in dtypes), default=_FLOAT64)


def tolerance_for(dtype: torch.dtype, coarsest: Iterable[torch.dtype]) -> float:
    """Return the tolerance for a repeat. Autocast and TF32 leave float64 alone."""
    return tolerances((dtype, *coarsest) if dtype in _TOLERANCES else (dtype,))[0]


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def norm(tensor: Tensor) -> float:
    wide = torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else None
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=wide))


def close(first: Any, second: Any, tolerance: float = 0.0, floor: float = 0.0) -> bool:
    """Compare two leaves. ``floor`` is added to the size against which the error is measured."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        if first is second or type(first) is not type(second):
            return first is second
        same = first == second
        return bool(same.all() if hasattr(same, "all") else same)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = first.detach(), second.detach()
    if not is_inexact(first):
        return torch.equal(first, second)
    scale = norm(second)
    if not math.isfinite(scale):  # masked logits, mostly
        finite = second.isfinite() & (second.abs() < torch.finfo(second.dtype).max ** 0.25)
        if not torch.allclose(first[~finite], second[~finite], tolerance, 0, equal_nan=True):
            return False
        first, second = first[finite], second[finite]
        scale = norm(second)
    return norm(first - second) <= tolerance * (scale + floor)


class Fingerprint:
    """A few values of a result. They stay on its device, so that taking them does not wait."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        plain = [t for t in tensors if type(t) is Tensor and t.layout is torch.strided]
        plain = [t.detach() for t in plain if not t.is_nested and t.is_floating_point()]
        self.dtypes = {tensor.dtype for tensor in plain}
        self.shapes = [tensor.shape for tensor in plain]
        with torch.no_grad(), private.without_autocast():
            self.samples = [_sample(tensor) for tensor in plain if tensor.numel()]


class Repeats:
    """Collects second runs, and compares them with the first ones in one wait for the device."""

    def __init__(self) -> None:
        self._pairs: list[tuple[_Sample, _Sample, float, str]] = []

    def add(
        self, first: Fingerprint, again: Fingerprint, name: str, coarsest: list[torch.dtype]
    ) -> None:
        if first.shapes != again.shapes:
            raise unrepeatable(name)
        tolerance = max((tolerance_for(dtype, coarsest) for dtype in first.dtypes), default=0.0)
        pairs = zip(first.samples, again.samples, strict=True)
        self._pairs += [(old, new, tolerance, name) for old, new in pairs]

    def check(self) -> None:
        for old, new, tolerance, name in self._pairs:
            before, now = _read(old), _read(new)
            if math.dist(before, now) > tolerance * math.hypot(*before):
                raise unrepeatable(name)


def unrepeatable(name: str) -> Exception:
    return guard_error(
        None,
        f"{name} gave another result when it was run again for backward, so its gradient would "
        "have been wrong.",
        "It draws from a random source that oomguard cannot rewind, or something that it reads "
        "was changed between forward and backward.",
        "The gradients are incomplete: zero them. Use a smaller batch for this model.",
    )


def _sample(tensor: Tensor) -> _Sample:
    """Return evenly spread values and the typical size, without a temporary as large as it."""
    per_side = math.ceil(_SAMPLED ** (1 / max(sum(size > 1 for size in tensor.shape), 1)))
    spread = tensor[tuple(slice(None, None, -(-size // per_side)) for size in tensor.shape)]
    wide = torch.float32 if tensor.dtype is torch.float16 else None  # its norm would overflow
    typical = torch.linalg.vector_norm(tensor, dtype=wide).div_(math.sqrt(tensor.numel()))
    values = torch.cat([spread.flatten(), typical[None]])
    return values.tolist() if values.is_cpu else values


def _read(sample: _Sample) -> list[float]:
    values = sample.tolist() if isinstance(sample, Tensor) else sample
    return [value if abs(value) < _MASKED else 0.0 for value in values]
