"""What an operation does besides returning a result: that decides whether it may run twice."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._tree import tensors_in

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp")
# These overwrite their reserve space as they go, though their schemas do not say so.
_SPENDS_ITS_RESERVE = ("_cudnn_rnn_backward", "miopen_rnn_backward")
# Besides the pointwise and the random ones, these may write in place and still be tried again:
# they allocate before they write, or give the same when they run twice.
_ALL_OR_NOTHING = {
    *("copy", "fill", "zero", "fill_diagonal", "masked_fill", "masked_scatter", "tril", "triu"),
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "put"),
    *("scatter", "scatter_add", "addmm", "addmv", "baddbmm", "cumsum", "cumprod"),
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "threshold"),
    *("hardswish", "hardsigmoid", "hardtanh", "floor_divide", "multiply", "divide", "subtract"),
    *("resize", "resize_as", "set", "embedding_renorm", "rrelu_with_noise", "_amp_update_scale"),
}
_IN_STAGES = {"mvlgamma"}  # pointwise, and yet it allocates between two writes


@dataclass(frozen=True)
class Effects:
    collective: bool = False
    once: bool = False  # a failure may leave it half done
    random: bool = False
    statistics: bool = False  # it moves running statistics before it allocates its result
    in_place: bool = False
    resizes: bool = False  # it takes on the new shape before it allocates
    spends: bool = False
    pointwise: bool = False

    @cached_property
    def plain(self) -> bool:
        return self == Effects(pointwise=self.pointwise)

    @cached_property
    def only_writes(self) -> bool:
        return self == Effects(in_place=True, pointwise=self.pointwise)


@lru_cache(maxsize=4096)
def effects_of(func: Any) -> Effects:
    """Classify an operator, or a function as a ``TorchFunctionMode`` meets it."""
    name = getattr(func, "__name__", "").split(".")[0]
    home = getattr(func, "__module__", None) or ""
    if home.startswith("torch.distributed") or home.rpartition(".")[2] in _COLLECTIVES:
        return Effects(collective=True, once=True)
    if name == "record_stream":  # its schema calls that a write
        return Effects()
    operators = private.operators_behind(func)
    tags = {tag for operator in operators for tag in operator.tags}
    random = torch.Tag.nondeterministic_seeded in tags
    updates = any(map(private.updates_an_argument, operators))
    is_foreign = any(operator.namespace != "aten" for operator in operators)
    stem = name.removesuffix("_")
    is_simple = random or not tags.isdisjoint((torch.Tag.pointwise, torch.Tag.inplace_view))
    is_simple = (is_simple or stem in _ALL_OR_NOTHING or name.startswith("__")) and not is_foreign
    statistics = ("batch_norm" in name or "instance_norm" in name) and "backward" not in name
    is_many = "foreach" in name or name.startswith("_fused_")
    is_atomic = (is_simple or statistics) and not is_many and stem not in _IN_STAGES
    if hasattr(func, "overloadpacket"):
        in_place = any(written for _, written in private.arguments_of(func))
        updates |= in_place and (is_foreign or is_many)
    else:
        in_place = updates or (name.endswith("_") and not name.endswith("__"))
        in_place |= name.startswith("__i")
        # There is no telling what a function in Python calls.
        random |= type(func) is FunctionType and home != "torch._tensor"
    return Effects(
        once=updates and not is_atomic,
        random=random,
        statistics=statistics,
        in_place=in_place,
        resizes=in_place and (not updates or stem in ("resize", "resize_as", "set")),
        spends=name in _SPENDS_ITS_RESERVE,
        pointwise=torch.Tag.pointwise in tags and stem not in _IN_STAGES,
    )


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operator writes to."""
    effects = effects_of(func)
    if not effects.in_place and not effects.statistics:
        return []
    given = named_arguments(func, args, kwargs)
    training = effects.statistics and given.get("training", given.get("use_input_stats", True))
    return [
        tensor
        for name, written in private.arguments_of(func)
        if written or (training and name.startswith("running_") and "no_training" not in str(func))
        for tensor in tensors_in(given.get(name))
    ]


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (name for name, _ in private.arguments_of(func))
    return dict(zip(names, args, strict=False)) | kwargs
