"""Which operators may be run again by themselves, and what that costs."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._tree import tensors_in

# Besides the pointwise operators. Each fills all of its results, from its arguments alone.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_POOLS = {"max_pool2d_with_indices", "avg_pool2d"}
_OTHERS = {
    *BATCH_NORMS,
    *_POOLS,
    *("native_layer_norm", "native_group_norm", "_softmax", "_safe_softmax", "_log_softmax"),
    *("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "hardtanh"),
    *("softplus", "glu", "_prelu_kernel", "threshold", "mean", "sum", "linalg_vector_norm"),
    *("clone", "_to_copy", "cat", "stack", "constant_pad_nd", "reflection_pad2d", "roll", "flip"),
    *("_adaptive_avg_pool2d", "pixel_shuffle", "upsample_nearest2d", "upsample_bilinear2d"),
    *("embedding", "masked_fill"),
}
_PASSES = 3  # a product packs its operands, so even a narrow one costs more than a norm
_MULTIPLICATIONS_PER_BYTE = 10  # that a device makes in the time it takes to move a byte


@lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


@lru_cache(maxsize=4096)
def is_replayable(func: Any) -> bool:
    if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    return torch.Tag.pointwise in func.tags or name_of(func) in _PRODUCTS | _OTHERS


def is_product(func: Any) -> bool:
    return name_of(func) in _PRODUCTS


def cost_of(func: Any, args: tuple[Any, ...], results: list[Tensor]) -> int:
    """Estimate an operation's time, as the bytes that could be moved meanwhile."""
    moved = sum(t.numel() * t.itemsize for t in (*tensors_in(args), *results))
    if name_of(func) in _POOLS:  # each result reads a window
        return int(moved + results[0].nbytes * args[1][0] * args[1][-1])
    if not is_product(func):
        return moved
    if name_of(func) == "convolution":
        weight, transposed = args[1], args[6]
        count = (args[0] if transposed else results[0]).numel() * weight.shape[1:].numel()
    else:
        count = results[0].numel() * args[-1].shape[-2]
    return int(_PASSES * moved + count // _MULTIPLICATIONS_PER_BYTE)
