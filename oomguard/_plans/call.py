"""One call of a model, or of the loss function of `accumulate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_private as private
from .._device.accelerator import first_card
from .._patches import intercept
from .._tree import Tree

Forward = Callable[..., Any]  # it takes the arguments as a tuple and a dict, and perhaps a watch


@dataclass
class Traits:
    """What running it has shown of one model, on one kind of input."""

    is_watched: bool = False  # a forward has been, from end to end
    runs_once: str | None = None  # what it does that must not happen twice
    never_split: str | None = None
    takes_hooks: bool = True  # saved-tensor hooks, which recompute and offload need
    draws_on_cpu: bool = False
    convolves: bool = False  # with cuDNN, whose engine depends on the free memory
    droppable: float = 1.0  # the share of what it saves that recomputing can spare
    unsafe_blocks: set[int] = field(default_factory=set)  # by id
    layers: tuple[int, dict[int, int]] = (0, {})  # of which modules, and those in each block
    largest: float = 0.0  # bytes in one result, for each element of the input
    keeps_much: bool = False  # it replaces large tensors, which a snapshot would keep alive
    reads_outputs: bool = False  # a gradient has come in elsewhere than at the model's own loss
    loss_scale: Tensor | None = None  # the one that came in there, for each sample or token


class Call:
    """A ``target`` that is a function has no modules until `use` is told of those that it names."""

    def __init__(
        self, target: Any, args: Any, kwargs: Any, tree: Tree, traits: Traits, weigh: Any = None
    ) -> None:
        """``weigh`` gives, for the arguments of pieces, what the loss of each is a mean over."""
        self.target, self.args, self.kwargs, self.weigh = target, args, kwargs, weigh
        self.tree, self.traits, self.name = tree, traits, name_of(target)
        self.inputs = list(tree.tensors().values())
        self.use(private.modules_of(target) if isinstance(target, nn.Module) else [])

    def use(self, modules: list[nn.Module]) -> None:
        self.modules, self.weights = modules, Weights(modules)
        self.devices = {tensor.device for tensor in (*self.inputs, *self.weights.all)}
        needs_grad = self.weights.trainable or any(each.requires_grad for each in self.inputs)
        self.has_graph = torch.is_grad_enabled() and bool(needs_grad)
        self.card = first_card(self.devices)

    @cached_property
    def batch_norms(self) -> list[Any]:
        """The BatchNorm layers that use the batch's own statistics."""
        norms = (each for each in self.modules if isinstance(each, private.BatchNorm))
        return [norm for norm in norms if norm.training or norm.running_mean is None]


def forward_of(target: Any) -> Forward:
    if isinstance(target, nn.Module):
        return lambda args, kwargs, *_: intercept.call_plainly(target, args, kwargs)
    return lambda args, kwargs, *_: target(*args, **kwargs)


def name_of(target: object) -> str:
    return ascii(type(target).__name__).strip("'") if isinstance(target, nn.Module) else "loss_fn"


class Weights:
    """The parameters of some modules, and the means to put others in their place.

    ``functional_call`` does that for one forward. Here they must stay for its backward too, in
    which the model's own checkpoints run again, and it does not take TorchScript.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._rnns = [each for each in modules if isinstance(each, nn.RNNBase)]
        tables = map(private.parameters, modules)
        self._slots = [(t, name, w) for t in tables for name, w in t.items() if w is not None]
        self.all: list[Tensor] = list({id(weight): weight for *_, weight in self._slots}.values())
        self.trainable = [weight for weight in self.all if weight.requires_grad]

    def stand_ins(self) -> list[Tensor]:
        """Return a new leaf for each trainable parameter: same data, no gradient, no hooks."""
        made: list[Tensor] = [nn.Parameter(each) for each in private.aliases(self.trainable)]
        for stand_in, weight in zip(made, self.trainable, strict=True):
            vars(stand_in).update(vars(weight))
        return made

    @contextmanager
    def swapped(self, stand_ins: list[Tensor]) -> Iterator[None]:
        chosen = dict(zip(map(id, self.trainable), stand_ins, strict=False))
        slots = [(t, name, t[name], chosen[id(w)]) for t, name, w in self._slots if id(w) in chosen]
        try:
            for table, name, _, stand_in in slots:
                table[name] = stand_in
            private.refresh_rnns(self._rnns)
            yield
        finally:
            for table, name, before, _ in slots:
                table[name] = before
            private.refresh_rnns(self._rnns)
