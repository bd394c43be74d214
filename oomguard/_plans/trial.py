"""Run a model on a few samples so that runs can be compared, and so that nothing is harmed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._ops.effects import effects_of, named_arguments
from .._ops.watch import Watch
from .._tree import tensors_in
from .call import Irreversible, Unfit

# What each kind of draw is replaced by. These values keep every unit under dropout.
_FIXED_DRAWS = {
    **dict.fromkeys(("bernoulli", "exponential"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "uniform"), 0.75),
    **dict.fromkeys(("randn", "randn_like", "normal"), 0.5),
    **dict.fromkeys(("randint", "randint_like"), 0.0),
}


class Strict(Watch):
    """Stops the forward before it does what could not be undone."""

    def object(self, reason: str) -> None:
        raise Irreversible(reason)


class Trial(Strict):
    """Also fixes random draws, and checks indices: on CUDA a bad one would end the process."""

    def __init__(self, restorable: set[int | None], inputs: Any) -> None:
        super().__init__(restorable, inputs)
        self.draws = 0
        self.dtypes: set[torch.dtype] = set()
        self.reads_data = False  # a number taken from the samples steers the forward
        self.in_backward = False

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.decomposed(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if not self.in_backward:
            return super().run(func, args, kwargs)
        if effects_of(func).collective:
            raise Unfit("talks to other ranks in backward")
        return self.execute(func, args, kwargs)

    def execute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        given = named_arguments(func, args, kwargs)
        _check_indices(name, given)
        if name == "_local_scalar_dense" and args[0].dtype != torch.bool:
            self.reads_data |= self.depends_on_inputs(args[0])
        if given.get("dropout_p"):
            result = func(**(given | {"dropout_p": 0.0}))
        elif effects_of(func).random and "attention" not in name and given.get("dropout", 1):
            result = self._draw(name, given, func(*args, **kwargs))
        else:
            result = func(*args, **kwargs)
        self.dtypes.update(tensor.dtype for tensor in tensors_in(result))
        return result

    def _draw(self, name: str, given: dict[str, Any], result: Any) -> Any:
        if name == "native_dropout":
            result[0].copy_(given["input"])
            result[1].fill_(True)
        elif name not in _FIXED_DRAWS or (
            name == "normal" and isinstance(given.get("mean"), Tensor)
        ):
            raise Unfit(f"draws random numbers ({name}) in a way that cannot be checked")
        else:
            low, high = given.get("from", given.get("low", 0)), given.get("to", 1)
            result.fill_(low + _FIXED_DRAWS[name] * (high - low))
        if not self.in_backward:
            self.draws += next(tensors_in(result)).numel()
        return result


def _check_indices(name: str, given: dict[str, Any]) -> None:
    source = given.get("self", given.get("weight"))
    if name in ("index", "index_put", "_index_put_impl"):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < source.dim():  # type: ignore[union-attr]
                _check_range(index, source.shape[dim])  # type: ignore[union-attr]
            dim += index.dim() if is_mask else 1
    elif not isinstance(source, Tensor) or source.dim() == 0:
        return
    elif name == "embedding":
        _check_range(given["indices"], len(source))
    elif name.startswith("nll_loss") and "backward" not in name:
        target = given["target"]
        _check_range(
            target[target != given["ignore_index"]], source.shape[min(source.dim() - 1, 1)]
        )
    elif isinstance(given.get("index"), Tensor):
        _check_range(
            given["index"], source.shape[given["dim"]] if "dim" in given else source.numel()
        )


def _check_range(index: Tensor, size: int) -> None:
    if index.numel() and not -size <= int(index.min()) <= int(index.max()) < size:
        raise IndexError("an index points outside the piece")


@contextmanager
def frozen(norms: list[Any]) -> Iterator[None]:
    """Make BatchNorm layers use fixed statistics, to see whether anything else mixes samples."""
    before = [(norm, norm.training, dict(private.buffers(norm))) for norm in norms]
    try:
        for norm in norms:
            norm.training = False
            if norm.running_mean is None:
                like = norm.weight if norm.affine else torch.empty(norm.num_features)
                private.buffers(norm).update(
                    running_mean=torch.zeros_like(like), running_var=torch.ones_like(like)
                )
        yield
    finally:
        for norm, training, buffers in before:
            norm.training = training
            private.buffers(norm).update(buffers)
