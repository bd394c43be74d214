"""With room, what works without the guard works under it, and looking changes nothing."""

import dataclasses
import itertools
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from oomguard import events, oomguard
from oomguard.testing import memory_limit

from harness import measure, squeezed
from parts import Step, assert_same, mlp

TOUCHED = []


def _complain(self, *details):
    TOUCHED.append((type(self).__name__, *details))
    raise OSError("this was not for the guard to call")


def _touchy(base, *names):
    return type(f"Touchy{base.__name__}", (base,), dict.fromkeys(names, _complain))


_EVERYTHING = (
    "__getattribute__",
    "__len__",
    "__iter__",
    "__eq__",
    "__hash__",
    "__bool__",
    "__repr__",
)
_ACCESS = "__getitem__", "__getattr__", "__iter__", "__len__", "items", "values", "keys", "copy"


class _Lazy:
    __dict__ = property(_complain)
    __class__ = property(_complain)


class _Watched(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        TOUCHED.append(func)
        return super().__torch_function__(func, types, args, kwargs)


@dataclasses.dataclass(eq=False)
class _Node:
    neighbours: list


def _graph():
    nodes = [_Node([]) for _ in range(40)]
    for node in nodes:
        node.neighbours += nodes
    return nodes


def _nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


OBJECTS = {
    "an object": _touchy(object, *_EVERYTHING),
    "a lazy proxy": _Lazy,
    "a dict": lambda: _touchy(dict, *_ACCESS)(x=torch.ones(2)),
    "a list": lambda: _touchy(list, *_ACCESS)([torch.ones(2)]),
    "a tuple": lambda: _touchy(tuple, *_ACCESS)([torch.ones(2)]),
    "a tensor subclass": lambda: torch.ones(2).as_subclass(_Watched),
    "a dead proxy": lambda: weakref.proxy(_Node([])),
    "a lock": threading.Lock,
    "a graph": _graph,
    "a deep list": lambda: _nested(5000, 1),
    "a list that repeats itself": lambda: _nested(40, 2),
    "a meta tensor": lambda: torch.ones(2, device="meta"),
    "a sparse tensor": lambda: torch.eye(2).to_sparse(),
}


class Ignores(nn.Linear):
    def forward(self, x, other=None):
        return super().forward(x)


@pytest.mark.parametrize("place", ["argument", "attribute"])
@pytest.mark.parametrize("name", OBJECTS)
def test_an_odd_object_is_never_asked_anything(name, place):
    model, x, odd = Ignores(2, 2), torch.ones(4, 2), OBJECTS[name]()
    vars(model)["odd"] = odd if place == "attribute" else None
    TOUCHED.clear()
    for _ in range(2):
        with oomguard():
            out = model(x, odd if place == "argument" else None)
            out.sum().backward()
    assert TOUCHED == [] and events() == [] and torch.equal(out, model(x))


def test_a_model_that_cannot_be_put_back_runs_once_and_is_still_recovered():
    def make():
        model, x, calls = mlp(depth=12), torch.randn(256, 8), []
        steps = itertools.count()
        model[0].register_forward_hook(lambda *_: calls.append(next(steps)))
        return Step([model], lambda: model(x).square().mean().backward() or len(calls))

    found, expected = squeezed(make, 0.5)
    assert_same(found.outcome, expected.outcome, 0)


def test_a_module_may_be_its_own_descendant():
    loss = nn.MSELoss()
    loss.parent = nn.Sequential(loss)
    with oomguard():
        assert loss(torch.ones(2), torch.zeros(2)) == 1


def test_models_can_be_built():
    def build():
        torch.manual_seed(0)
        layers = nn.Embedding(10, 4, padding_idx=0), nn.Linear(4, 6), nn.LSTM(2, 2)
        nn.init.orthogonal_(layers[1].weight)
        return nn.Sequential(*layers).state_dict()

    assert_same(oomguard()(build)(), build(), 0)


def test_weights_can_be_swapped_after_a_forward():
    model, other = nn.Linear(2, 2), nn.Parameter(torch.ones(2, 2))
    with oomguard():
        model(torch.ones(3, 2)).sum().backward()
        model(torch.ones(3, 2))
        torch.utils.swap_tensors(model.weight, other)
    assert model.weight.eq(1).all()


def test_fake_tensors():
    with oomguard(), FakeTensorMode():
        out = nn.Linear(2, 3)(torch.ones(4, 2))
        out.sum().backward()
    assert out.shape == (4, 3)


def test_a_momentum_encoder_that_replaces_its_data_moves_once_despite_micro_batch():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = mlp(depth=1), mlp(depth=1).requires_grad_(False)

        def forward(self, x):
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.data = 0.9 * key.data + 0.1 * query.data
            return self.query(x) - self.key(x)

    def make():
        model, x = Twins(), torch.randn(16, 8)
        return Step([model], lambda: model(x).square().mean().backward())

    assert_same(measure(make, lambda: oomguard(micro_batch=4)).outcome, measure(make).outcome, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("block", [oomguard, lambda: memory_limit("1GiB")])
def test_a_model_can_be_traced(block):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(inplace=True))
    with block():
        traced = torch.jit.trace(model, torch.rand(1, 3, 8, 8))
    x = torch.rand(1, 3, 8, 8)
    assert_same(traced(x), model(x))
