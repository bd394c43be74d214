"""Rule 11: the same program in the same memory gives the same bits, however long things take."""

import itertools
import random
import time

import pytest
import torch
from torch import nn

from oomguard import events, oomguard

from harness import measure, room
from parts import Step, assert_same, mlp


@pytest.mark.parametrize("layer", [nn.Identity, nn.BatchNorm1d], ids=["split", "recompute"])
def test_plans_and_dropout_do_not_depend_on_the_clock(layer, monkeypatch):
    def make():
        model = mlp(depth=12, extra=lambda width: nn.Sequential(layer(width), nn.Dropout(0.2)))
        x = torch.randn(256, 8)

        def body():
            for _ in range(30):
                model(x).square().mean().backward()

        return Step([model], body)

    def run(seed):
        draw, seen = random.Random(seed), len(events())
        ticks = itertools.accumulate(iter(lambda: 10 ** draw.uniform(-4, 0), None))
        for name in ("perf_counter", "monotonic"):
            monkeypatch.setattr(time, name, ticks.__next__)
        found = measure(make, oomguard, lambda: room(size))
        assert found.refusals
        return found.outcome, [(event.plan, event.micro_batch) for event in events()[seen:]]

    size = measure(make).room(0.5)
    (first, plans), (second, other_plans) = run(0), run(1)
    assert plans == other_plans
    assert_same(first, second, 0)
