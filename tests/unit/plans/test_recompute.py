"""Recomputing gives the bits of the plain step, whatever the forward does."""

import ctypes
import random
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard import OOMGuardError, events, oomguard, summary

from harness import measure, room, squeezed
from parts import Step, assert_same, build, mlp
from sampling import sample
from smallcard import card, fail_once
from zoo import ZOO

WHOLE_BATCH = {"min_micro_batch": 10**6, "wait": 0}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", sample(sorted(ZOO), 30, "recomputed"))
def test_every_step_of_the_zoo_keeps_its_values(name):
    expected = measure(ZOO[name])
    found = measure(ZOO[name], lambda: oomguard(**WHOLE_BATCH), lambda: room(expected.room(0.5)))
    assert found.refusals and not any("split" in event.plan for event in events())
    assert_same(found.outcome, expected.outcome, 1e-13)


def _convolutions():
    units = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(True)) for _ in range(12)]
    model = nn.Sequential(*(layer for unit in units for layer in unit))
    x = torch.randn(8, 8, 16, 16)
    return Step([model], lambda: model(x).square().mean().backward())


@pytest.mark.parametrize(("share", "most"), [(0.85, 6), (0.6, 9), (0.4, 12)])
def test_only_what_is_needed_runs_again(share, most, either_fallback):
    expected, step = measure(_convolutions), build(_convolutions)
    with room(expected.room(share)), oomguard():
        for _ in range(48):  # after a spill, roomier plans are tried from step 25 on
            step.modules[0].zero_grad()
            with Operations() as seen:
                step.body()
    # In 40%, a replay and a convolution's scratch space fit together only by offloading too.
    plan = "recompute" if either_fallback or share > 0.4 else "offload"
    assert 12 + (plan == "recompute") <= seen.count["convolution"] <= 12 + most
    others = {"overflow", "recompute+offload"} if share == 0.4 else {"overflow"}
    assert {event.plan for event in events()} - others == {plan}


class _Doubles(torch.autograd.Function):
    """Writes where the dispatcher cannot see it, as an extension's kernel does."""

    @staticmethod
    def forward(ctx, x, in_place):
        out = x if in_place else x + 0
        with torch._C._DisableTorchDispatch():
            out.data[0, :1].mul_(2)
        if in_place:
            ctx.mark_dirty(x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[0, :1] *= 2
        return gradient, None


def _through_numpy(x):
    out = x + 1
    out.detach().numpy()[3, 1] = 7
    return out


def _clamps_what_was_saved(x):
    saved = x.tanh()
    others = [(saved * factor).sin() for factor in (2, 3)]
    saved.data.clamp_(-0.3, 0.3)
    return saved + sum(others)


def _gates(x):
    first, second = (x + 1).unsafe_chunk(2, 1)
    first = first.sigmoid_()
    return torch.cat([first.cos(), second.tanh_() * first], 1)


def _reads_its_own_clone(x):
    first = x + 1
    return first.clone().add_(first.flip(0)).mul_(first).sin()


def _writes_a_part(x):
    out = x * 2
    before = out.sin() * 3
    out = out.clone()
    out[:, ::2] += before[:, 1::2]
    out[0] = 0
    return out.cos()


def _written_by_a_foreign_kernel(x):
    x = x * 2
    ctypes.memset(x.data_ptr(), 0, x.nbytes // 4)
    return (x + 1).sin() * x.cos()


def _asks_for_a_gradient(x):
    energy = (x * 2).sin().square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0].tanh()


TRICKS = [
    lambda x: _Doubles.apply(x + 1, True).sin(),
    lambda x: _Doubles.apply(x, False).sin(),
    lambda x: _through_numpy(x).sin(),
    _clamps_what_was_saved,
    _written_by_a_foreign_kernel,
    _gates,
    _reads_its_own_clone,
    _writes_a_part,
    _asks_for_a_gradient,
    lambda x: F.dropout(x.tanh(), 0.3).sin(),
    lambda x: (x + torch.randn_like(x)).sin(),
    lambda x: F.silu(x * 2, inplace=True).sin(),
    lambda x: (x * 2).t_().sin().t(),
    lambda x: (x.float() * 2).sin().double(),
    lambda x: torch.view_as_real((x * 1j).conj().exp()).sum(-1),
    lambda x: x * (x > 0) + (torch.arange(16) / 7).sin() * x.sin(),
    lambda x: [x.exp().sin(), x.cos().cos()][1],
    lambda x: F.max_pool2d(x[None], 3, 1, 1)[0].sin() + F.avg_pool2d(x[None], [3], 1, 1)[0].cos(),
    lambda x: F.layer_norm(x, (16,)).softmax(1) + x,
]


class _Trick(nn.Module):
    def __init__(self, trick):
        super().__init__()
        self.linear, self.trick = nn.Linear(16, 16), trick

    def forward(self, x):
        return self.trick(self.linear(x))


def _step_of(tricks, retain=False):
    def make():
        model, x = nn.Sequential(*map(_Trick, tricks)), torch.randn(256, 16)

        def body():
            loss = model(x).square().mean()
            for _ in range(1 + retain):
                loss.backward(retain_graph=retain)
            return loss.detach(), torch.rand(1)

        return Step([model], body)

    return make


@pytest.mark.parametrize("index", range(len(TRICKS)))
def test_a_forward_that_plays_tricks_keeps_its_values(index):
    found, expected = squeezed(_step_of([TRICKS[index]] * 8), 0.6, **WHOLE_BATCH)
    assert_same(found.outcome, expected.outcome, 0)


@pytest.mark.parametrize("seed", sample(range(1000), 25, "tricks"))
def test_any_mix_of_tricks_keeps_its_values(seed):
    draw = random.Random(seed)
    make = _step_of(draw.choices(TRICKS, k=12), retain=draw.random() < 0.3)
    found, expected = squeezed(make, draw.uniform(0.3, 0.7), **WHOLE_BATCH)
    assert_same(found.outcome, expected.outcome, 0)


def _normalised():
    model, x = mlp(depth=12, extra=nn.BatchNorm1d), torch.randn(256, 8)
    return Step([model], lambda: model(x).square().mean().backward())


def test_any_failed_allocation_leaves_it_exact():
    def second_step(guard, first_state, card_state=nullcontext):
        step = build(_normalised)
        with first_state(), guard():
            step.body()
        return measure(lambda: step, guard, card_state)

    half = partial(room, measure(_normalised).room(0.5))
    expected = second_step(nullcontext, nullcontext)
    for nth in sample(range(second_step(oomguard, half).allocations), 15):
        found = second_step(oomguard, half, partial(fail_once, after=nth))
        assert found.refusals == 1
        assert_same(found.outcome, expected.outcome, 0)
    assert "recompute" in {event.plan for event in events()}


def test_a_buffer_that_changes_before_backward_is_replayed_as_it_was():
    def make():
        model, x = mlp(extra=nn.BatchNorm1d), torch.randn(256, 8)
        model.register_buffer("shift", torch.ones(32))
        model[1].register_forward_hook(lambda _, args, out: (out + model.shift).sin())

        def body():
            first = model(x)
            model.shift.add_(1)
            (first * model(2 * x)).mean().backward()

        return Step([model], body)

    found, expected = squeezed(make, 0.4)
    assert_same(found.outcome, expected.outcome, 0)
    assert "recompute" in {event.plan for event in events()}


def test_a_replay_that_differs_is_refused_and_later_steps_run_it_once():
    size, (model,) = measure(_normalised).room(0.5), _normalised().modules
    x = torch.randn(256, 8)
    with room(size), oomguard():
        with pytest.raises(OOMGuardError, match="another result"):
            out = model(x)
            for norm in model[2::3]:
                ctypes.memset(norm.weight.data_ptr(), 0, 64)
            out.square().sum().backward()
        model(x).sum().backward()
    assert events()[0].plan == "recompute" and summary().plan == "offload"


def test_nothing_outlives_backward():
    size, step = measure(_convolutions).room(0.5), build(_convolutions)
    step.body()
    before = card.live
    with room(size), oomguard():
        loss = step.modules[0](torch.randn(8, 8, 16, 16)).sum()
        loss.backward()
    assert card.live - before <= 64 and events()[0].plan == "recompute"
