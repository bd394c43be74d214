"""Under lasting pressure a step pays only for the memory that is missing."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import events, oomguard, summary
from oomguard.testing import memory_limit

from harness import peak_of, room
from parts import Multiplications, assert_same, build, mlp
from sampling import in_turn
from smallcard import card


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        normed = self.norm(x)
        return x + (self.query(normed) @ normed.mT).softmax(-1) @ normed


def attention():
    return nn.Sequential(*(Attention() for _ in range(3)))


def batch_norm():
    return mlp(width=16, depth=16, extra=nn.BatchNorm1d)


def _train(model, batches, guard=oomguard):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in batches:
        with guard():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def _products(work):
    with Multiplications() as counter:
        work()
    return counter.count


@pytest.mark.parametrize("small_card", [room, lambda size: memory_limit(int(size))])
@pytest.mark.parametrize(("share", "most"), [(0.85, 0.35), (0.5, 0.75)])
@pytest.mark.parametrize("make", [lambda: mlp(width=16, depth=32), batch_norm])
def test_the_extra_work_follows_the_shortage(make, share, most, small_card, either_fallback):
    expected, found, x = build(make), build(make), torch.randn(512, 8)
    spare = build(make)
    peak = peak_of(lambda: _train(spare, [x], nullcontext))
    # Where memory can be read, the plan is predicted, and a roomier one is tried after 25 steps.
    steps = 30 if make is batch_norm and small_card is not room else 12
    _train(expected, [x] * steps, nullcontext)
    plain = _products(lambda: _train(expected, [x], nullcontext))
    with small_card(share * peak):
        _train(found, [x] * steps)
        recoveries = len(events())
        guarded = _products(lambda: _train(found, [x]))
    assert events()[0].kind == "recovered" and len(events()) == recoveries
    is_split = make is not batch_norm and (share == 0.5 or not either_fallback)
    assert summary().plan == ("split" if is_split else "recompute")
    most = max(most, 0.5 * is_split)  # of two equal pieces, one runs twice
    if make is batch_norm and share == 0.5 and not either_fallback:
        most = 0.85  # a backward that cannot spill is left room for a whole block's replay
    assert (guarded - plain) / _products(lambda: spare(x)) <= most
    assert_same(found.state_dict(), expected.state_dict())


@in_turn
def test_random_lengths_seldom_fail_and_end_on_the_same_weights():
    draw, longest = random.Random(0), torch.randn(8, 64, 8)
    batches = [longest[:, : draw.randint(8, 64)] for _ in range(1000)]
    expected, found = build(attention), build(attention)
    peak = peak_of(lambda: _train(build(attention), [longest], nullcontext))
    _train(expected, batches, nullcontext)
    refusals = card.refusals
    with room(0.5 * peak):
        _train(found, batches)
    assert 0 < card.refusals - refusals <= 20
    assert_same(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("micro_batch", [None, 64])
def test_a_roomy_step_still_recovers_when_memory_drops(micro_batch):
    expected, found, x = build(mlp), build(mlp), torch.randn(256, 8)

    def guard():
        return oomguard(micro_batch=micro_batch)

    _train(expected, [x] * 62, nullcontext)
    _train(found, [x] * 60, guard)
    peak, refusals = peak_of(lambda: _train(found, [x], guard)), card.refusals
    with room(0.97 * peak):
        _train(found, [x], guard)
    assert card.refusals > refusals and events()[-1].kind == "recovered"
    assert_same(found.state_dict(), expected.state_dict())
