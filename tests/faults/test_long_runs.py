"""What the planner learns over hundreds of steps."""

import logging
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import accumulate, events, oomguard

from harness import peak_of, room
from parts import Multiplications, assert_same, build, mlp
from sampling import in_turn
from smallcard import card


class Training:
    def __init__(self, extra=None, guard=oomguard):
        self.model = build(lambda: mlp(width=16, depth=6, extra=extra))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        self.guard, self.data = guard, torch.Generator().manual_seed(0)

    def step(self, *shape):
        x = torch.randn(*shape, 8, generator=self.data)
        with self.guard():
            self.optimizer.zero_grad()
            self.backward(x)
            self.optimizer.step()

    def backward(self, x):
        self.loss(x).backward()

    def loss(self, x):
        return (self.model(x) - x[..., :4]).square().mean()


class Accumulating(Training):
    def backward(self, x):
        accumulate(self.loss, x)


def need(*shape, extra=None):
    training = Training(extra, nullcontext)
    training.step(*shape)
    return peak_of(lambda: training.step(*shape))


@pytest.mark.parametrize(
    ("kind", "extra", "share"),
    [
        pytest.param(Training, None, 0.25, marks=in_turn),
        (Training, None, 0.95),
        (Training, nn.BatchNorm1d, 0.7),
        (Accumulating, None, 0.3),
    ],
)
def test_a_card_that_stays_small_costs_few_failures_and_ends_on_the_same_weights(
    kind, extra, share, caplog
):
    expected, found, size = Training(extra, nullcontext), kind(extra), need(512, extra=extra)
    for _ in range(300):
        expected.step(512)
    refusals = card.refusals
    with room(share * size + 32_000), caplog.at_level(logging.WARNING, "oomguard"):
        for _ in range(300):
            found.step(512)
    assert 0 < card.refusals - refusals <= 15
    assert_same(found.model.state_dict(), expected.model.state_dict())
    assert 1 <= len(caplog.records) <= 4


@pytest.mark.parametrize("kind", [Training, Accumulating])
def test_the_whole_batch_is_back_soon_after_the_memory(kind):
    training, sizes = kind(), []
    with room(need(512) * 0.3 + 32_000):
        for _ in range(100):
            training.step(512)
    assert events()[0].micro_batch < 512
    for _ in range(600):
        training.step(512)
        if events()[-1].plan == "whole":
            break
    training.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    training.step(512)
    assert sizes == [512] and events()[-1].kind == "grew"


def test_a_rare_long_batch_does_not_slow_the_short_ones():
    def work(guard, card_state):
        training = Training(guard=guard)
        with card_state(), Multiplications() as counter:
            for index in range(150):
                training.step(16, 100 if index % 50 == 7 else 20)
        return counter.count, training.model.state_dict()

    size, refusals = 1.5 * need(16, 20) + 32_000, card.refusals
    found, expected = work(oomguard, lambda: room(size)), work(nullcontext, nullcontext)
    assert card.refusals > refusals
    assert found[0] <= 1.15 * expected[0]
    assert_same(found[1], expected[1])


def test_one_block_around_the_whole_loop_learns_and_grows_too(caplog):
    training, size = Training(guard=nullcontext), need(512)
    with oomguard(), caplog.at_level(logging.WARNING, "oomguard"):
        with room(size * 0.6 + 32_000):
            for _ in range(5):
                training.step(512)
        for _ in range(40):
            training.step(512)
    *_, short = (event for event in events() if event.kind == "recovered")
    assert (events()[-1].kind, events()[-1].plan) == ("grew", "whole")
    assert events()[-1].step - short.step > 16 and len(caplog.records) <= 3
