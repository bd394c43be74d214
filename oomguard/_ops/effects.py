"""What an operation does besides returning a result: that decides whether it may run twice."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._ambient import TorchRandom, generator_saver
from .._contents import copy_all
from .._tree import tensors_in

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp")
# These overwrite their workspace as they go, though their schemas do not say so.
_SPENDS_ITS_INPUT = ("_cudnn_rnn_backward", "miopen_rnn_backward")
_RANDOM = ("dropout", "rand", "bernoulli", "multinomial", "normal", "gumbel", "rrelu", "attention")


@dataclass(frozen=True)
class Effects:
    collective: bool = False
    once: bool = False  # a failure may leave it half done
    random: bool = False
    statistics: bool = False  # it moves running statistics before it allocates its result
    in_place: bool = False

    @cached_property
    def plain(self) -> bool:
        return self == Effects()


@lru_cache(maxsize=4096)
def effects_of(func: Any) -> Effects:
    """Classify an operator, or a function as a ``TorchFunctionMode`` meets it."""
    name = getattr(func, "__name__", "").split(".")[0]
    home = getattr(func, "__module__", None) or ""
    if home.startswith("torch.distributed") or home.rpartition(".")[2] in _COLLECTIVES:
        return Effects(collective=True, once=True)
    if hasattr(func, "overloadpacket"):
        in_place = any(written for _, written in private.arguments_of(func))
        random = torch.Tag.nondeterministic_seeded in func.tags
    else:
        in_place = name.endswith("_") and (name.startswith("__i") or not name.endswith("__"))
        random = any(part in name for part in _RANDOM)
    statistics = ("batch_norm" in name or "instance_norm" in name) and "backward" not in name
    many = in_place and ("foreach" in name or name.startswith("_fused_"))
    foreign = in_place and home.startswith("torch._ops.") and not home.endswith(".aten")
    return Effects(
        False, many or foreign or name in _SPENDS_ITS_INPUT, random, statistics, in_place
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


def prepare_undo(effects: Effects, args: Any, kwargs: dict[str, Any]) -> Callable[[], bool]:
    """Return a function that undoes a failed operation, and says whether it could."""
    if effects.once:
        return lambda: False
    if args and isinstance(args[0], Tensor) and not effects.random and not effects.statistics:
        first, edits = args[0], private.version(args[0])
        return lambda: private.version(first) == edits
    tensors = list(tensors_in((args, kwargs)))
    steps: list[Callable[[], object]] = []
    if effects.random:
        devices = {tensor.device for tensor in tensors}
        if kwargs.get("device") is not None:
            devices.add(torch.device(kwargs["device"]))
        steps.append(generator_saver(kwargs.get("generator")) or TorchRandom(devices).restore)
    if effects.statistics:
        vectors = [t for t in tensors[1:] if t.dim() == 1 and not t.requires_grad]
        steps += [each.restore for each in copy_all(vectors)]
    target = tensors[0] if tensors else None
    version = target is not None and private.version(target)

    def undo() -> bool:
        with private.unobserved():
            for step in steps:
                step()
        return target is None or private.version(target) == version

    return undo
