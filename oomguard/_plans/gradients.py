"""Compare the gradient of a few samples with the sum of their pieces', in little memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._batches import Layout
from .._tree import Path
from .compare import close, norm
from .join import Joiner, Joining, Reduced


class Gradients:
    """Takes the whole run first, then each piece in order."""

    def __init__(self, layout: Layout, joining: Joining, joiner: Joiner) -> None:
        self._dims, self._joining, self._joiner = dict(layout.dims), joining, joiner
        self._upstream: dict[Path, Tensor] = {}
        self._whole: dict[Any, Tensor] = {}
        self._pieces: dict[Any, Tensor] = {}
        self._piece = -1

    def add(
        self, outputs: dict[Path, Tensor], weights: list[Tensor], inputs: dict[Path, Tensor]
    ) -> None:
        found = self._whole if self._piece < 0 else self._pieces
        for key, weight in enumerate(weights):
            weight.register_post_accumulate_grad_hook(_sketcher(found, key))
        shares = {path: self._share(path, output) for path, output in outputs.items()}
        paths = [path for path, share in shares.items() if share is not None]
        roots: Any = [outputs[path] for path in paths], [shares[path] for path in paths]
        torch.autograd.backward(*roots)
        for path, leaf in inputs.items():
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            if path in found and path in self._dims:
                gradient = torch.cat([found[path], gradient], self._dims[path])
            elif path in found:
                gradient = found[path] + gradient
            found[path] = gradient
        self._piece += 1

    def agree(self, tolerance: float) -> bool:
        whole, pieces = self._whole, self._pieces
        # A gradient that is zero in theory is all rounding error, so judge it by the others.
        floor = 1e-3 * max(map(norm, whole.values()), default=0.0)
        for key, either in (whole | pieces).items():
            zeros = torch.zeros_like(either)
            if not close(pieces.get(key, zeros), whole.get(key, zeros), tolerance, floor):
                return False
        return True

    def _share(self, path: Path, output: Tensor) -> Tensor | None:
        if path in self._joiner.twins or self._joining.rules.get(path) == Reduced(None):
            return None
        if self._piece < 0:
            self._upstream[path] = _pattern(output, len(self._upstream))
            return self._upstream[path]
        return self._joiner.share(path, self._piece, self._upstream[path])


def _pattern(like: Tensor, seed: int) -> Tensor:
    """Return irregular values that use up no random numbers."""
    values = torch.arange(like.numel(), device=like.device, dtype=torch.float32)
    values.mul_(0.7390851).add_(seed).sin_().mul_(437.5).cos_()
    return values.to(like.dtype).view(like.shape)


def _sketcher(sketches: dict[Any, Tensor], key: int) -> Callable[[Tensor], None]:
    """Return a hook that boils a gradient down to a number per row, and lets the rest go."""

    def sketch(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is None:
            return
        gradient = gradient.to_dense()
        if gradient.dim() > 1 and gradient.numel():
            rows = gradient.flatten(1)
            with torch.autocast(rows.device.type, enabled=False):
                gradient = rows @ _pattern(rows[0], key)
        sketches[key] = sketches[key] + gradient if key in sketches else gradient

    return sketch
