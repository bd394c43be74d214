"""Decide whether two runs gave the same result, up to rounding."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._errors import guard_error

# Relative error allowed in values and in gradients. One ReLU that rounding tips over moves a
# gradient far more than it moves a value.
_TOLERANCES = {
    torch.bfloat16: (5e-2, 2e-1),
    torch.float16: (1e-2, 1e-1),  # TF32 has the same ten bits
    torch.float32: (1e-4, 1e-2),
    torch.complex64: (1e-4, 1e-2),
}
_FLOAT64 = (1e-9, 1e-8)
_SAMPLED = 64
_MASKED = 1e30  # larger values, like NaN, would hide every difference beside them


def tolerances(dtypes: Iterable[torch.dtype]) -> tuple[float, float]:
    """Return the tolerance for values and for gradients, by the coarsest of ``dtypes``."""
    return max((_TOLERANCES.get(dtype, _FLOAT64) for dtype in dtypes), default=_FLOAT64)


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
    """A few values of a result, by which to check that running it again gave the same."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        plain = [t for t in tensors if type(t) is Tensor and t.layout is torch.strided]
        plain = [t.detach() for t in plain if not t.is_nested and t.is_floating_point()]
        self._dtypes = {tensor.dtype for tensor in plain}
        self._samples = [_sample(tensor) for tensor in plain if tensor.numel()]

    def check(self, again: "Fingerprint", name: str, coarsest: Iterable[torch.dtype]) -> None:
        tolerance = tolerances((*coarsest, *self._dtypes))[0]
        if [*map(len, self._samples)] != [*map(len, again._samples)] or any(
            math.dist(old, new) > tolerance * math.hypot(*old)
            for old, new in zip(self._samples, again._samples, strict=True)
        ):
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


def _sample(tensor: Tensor) -> list[float]:
    """Return evenly spread values and the typical size, without a temporary as large as it."""
    per_side = math.ceil(_SAMPLED ** (1 / max(sum(size > 1 for size in tensor.shape), 1)))
    spread = tensor[tuple(slice(None, None, -(-size // per_side)) for size in tensor.shape)]
    typical = float(torch.linalg.vector_norm(tensor)) / math.sqrt(tensor.numel())
    values = (*spread.flatten().tolist(), typical)
    return [value if abs(value) < _MASKED else 0.0 for value in values]
