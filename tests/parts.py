"""What steps are made of. Unlike the harness, it needs no compiler."""

import ast
import io
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard import _fallback
from oomguard._device.rehearsal import Rehearsal


@dataclass
class Step:
    """``body`` is the user's code. It may return small tensors, which are compared too."""

    modules: list[nn.Module]
    body: Callable[[], object]
    leaves: list[torch.Tensor] = field(default_factory=list)
    tolerance: float = 1e-9

    def outcome(self, returned):
        found = {"returned": returned, "leaves": [leaf.grad for leaf in self.leaves]}
        for index, module in enumerate(self.modules):
            found[f"state {index}"] = module.state_dict()
            found[f"grads {index}"] = {name: p.grad for name, p in module.named_parameters()}
        return found


@contextmanager
def without_fallback():
    """As in an install with no compiler. Enter it before the guard."""
    _fallback.why_not_on_cuda()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fallback.native, "calls", {})
        patch.setattr(_fallback, "why_not_on_cuda", lambda: _fallback.native.NOT_BUILT)
        patch.setattr(_fallback, "rehearse_spill", lambda size, already: False)
        patch.setattr("oomguard._device.is_rehearsing", lambda: False)
        patch.setattr("oomguard._device.is_unlimited", lambda devices: False)
        yield


@contextmanager
def measured(limit=2**62):
    """Rehearse a card of ``limit`` bytes. The block's peak goes into the yielded list."""
    card, peak = Rehearsal(), []
    with card.limited(limit):
        yield peak
    peak.append(card.peak())


def build(make):
    torch.manual_seed(0)
    step = make()
    torch.manual_seed(1)
    return step


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 100)


def mlp(width=32, depth=8, inputs=8, outputs=4, extra=None):
    layers = [nn.Linear(inputs, width)]
    for _ in range(depth):
        layers += [nn.Linear(width, width), *([extra(width)] if extra else []), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class Multiplications(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


class Spy:
    """Collects values where no snapshot reaches, as native code would. So it sees every run."""

    def __init__(self):
        self._lines = io.StringIO()

    def note(self, value):
        print(repr(value), file=self._lines)

    def count(self):
        return self._lines.getvalue().count("\n")

    def take(self):
        found = self._lines.getvalue()
        self._lines.truncate(self._lines.seek(0))
        return [ast.literal_eval(line) for line in found.splitlines()]


def sizes_seen_by(module):
    """Return a spy on the samples in each run of ``module``, those of trials included."""
    spy = Spy()
    module.register_forward_hook(lambda _, args, out: spy.note(len(args[0])))
    return spy
