"""On CUDA, backward runs on another thread. On the CPU it does once 60 backwards are nested."""

import threading

import pytest
import torch
from torch import nn

from harness import squeezed
from parts import Step, assert_same, mlp


class Nest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, depth, work):
        ctx.depth, ctx.work = depth, work
        return anchor.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            nested(ctx.depth - 1, ctx.work)
        return None, None, None


def nested(depth, work):
    if depth == 0:
        work()
    else:
        Nest.apply(torch.ones((), requires_grad=True), depth, work).backward()


@pytest.mark.parametrize("share", [0.97, 0.5, 0.25])
@pytest.mark.parametrize(
    "extra", [None, lambda n: nn.Sequential(nn.BatchNorm1d(n), nn.Dropout(0.1))]
)
def test_backward_recovers_on_another_thread(extra, share):
    def make():
        model, x, threads = mlp(depth=12, extra=extra), torch.randn(256, 8), []
        model[0].weight.register_hook(lambda _: threads.append(threading.get_ident()))

        def body():
            nested(61, model(x).square().mean().backward)
            return [thread == threading.get_ident() for thread in threads]

        return Step([model], body)

    found, expected = squeezed(make, share, exact=True)
    assert found.outcome["returned"] == [False]
    assert_same(found.outcome, expected.outcome)
