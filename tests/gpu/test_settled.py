"""What makes a settled step quick: one pass, no waits, and copies beside the computing."""

import ctypes
import itertools
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import OOMGuardError, _fallback, events, oomguard, summary
from oomguard._memory import host

from cards import (
    convolutions,
    error,
    flat,
    group_norm,
    only_soft,
    peak_of,
    refusals,
    refusing,
    softcard,
    workspaces,
)
from parts import build, sizes_seen_by

guard = partial(oomguard, exact=True, wait=0, batch_dim=0)


class Language(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(words, 32), nn.Linear(32, 32), nn.Tanh())
        self.head = nn.Linear(32, words)

    def forward(self, text, labels):
        logits = self.head(self.body(text))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()), logits


def texts(words, length=64):
    text = torch.randint(words, (16, length))
    labels = text.where(torch.rand(text.shape) < 0.7, -100)
    labels[4:8] = -100
    return text, labels


@contextmanager
def never_waiting():
    before = softcard and softcard.card.syncs
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not softcard or softcard.card.syncs == before


def test_one_pass_in_float16_follows_the_scale_and_falls_back_when_that_jumps():
    def train(guard):
        model, found, passes = build(lambda: Language(64)), [], []
        spy = sizes_seen_by(model.head)
        for scale in (
            2.0**12,
            2.0**12,
            2.0**12,
            2.0**12,
            2.0**13,
            2.0**40,
            2.0**12,
            2.0**-8,
            2.0**12,
        ):
            model.zero_grad()
            with guard():
                with torch.autocast("cuda", torch.float16):
                    loss = model(*texts(64))[0]
                spy.take()
                (loss * scale).backward()
            passes.append(1 + bool(spy.take()))
            found.append(flat(weight.grad for weight in model.parameters()) / scale)
        return found, passes

    expected, _ = train(nullcontext)
    found, passes = train(partial(guard, micro_batch=4))
    assert passes[:5] == [2, 1, 1, 1, 1] and passes[5] == passes[8] == 2
    assert [bool(each.isfinite().all()) for each in found] == [i != 5 for i in range(9)]
    assert all(error(found[i], expected[i]) < 2e-3 for i in (0, 1, 2, 3, 4, 6, 8))


def test_outputs_that_nobody_reads_take_none_of_the_card_and_can_still_be_read():
    def step(model):
        model.zero_grad()
        loss, logits = model(text, labels)
        loss.backward()
        return logits

    def results(model, logits):
        return flat([logits, *(weight.grad for weight in model.parameters())])

    (text, labels), model = texts(8192, 128), build(lambda: Language(8192))
    expected, peak = peak_of(lambda: results(model, step(model)))
    with refusing(0.35 * peak):
        for _ in range(6):
            told = len(events())
            with guard():
                logits = step(model)
        assert torch.cuda.memory_allocated() - workspaces()[1] < logits.nbytes and logits.is_cuda
    assert error(results(model, logits), expected) < 1e-5
    assert events()[0].plan == "split" and len(events()) == told


class Training:
    def __init__(self, norm, shape=(32, 3, 64, 64), runs_once=False):
        self.model, self.x = build(lambda: convolutions(norm)), torch.randn(shape)
        if runs_once:
            counter = itertools.count()
            self.model.register_forward_pre_hook(lambda _, args: next(counter) * args[:0] + args)

    def step(self, guard=guard):
        self.model.zero_grad()
        with guard():
            self.model(self.x).square().mean().backward()

    def gradients(self):
        return flat(weight.grad for weight in self.model.parameters())

    def peak(self):
        return peak_of(partial(self.step, nullcontext))[1]


def settle(training, steps=14):
    for _ in range(steps):
        training.step()
        torch.cuda.synchronize()
    return [event.plan for event in events() if event.model][-1]


@pytest.mark.parametrize(
    ("plan", "norm"),
    [("split", group_norm), ("recompute", nn.BatchNorm2d), ("offload", nn.BatchNorm2d)],
)
def test_a_settled_step_waits_only_to_check_a_repeat(plan, norm, hollow):
    training = Training(norm, (64, 3, 128, 128), runs_once=plan == "offload")
    with refusing(0.5 * training.peak()):
        assert settle(training) in (plan, f"{plan}+offload")
        before = softcard and softcard.card.syncs
        with never_waiting() if plan == "offload" else nullcontext():
            for _ in range(3):
                training.step()
        assert not softcard or softcard.card.syncs - before <= 3


@pytest.mark.parametrize(("plan", "norm"), [("split", nn.Identity), ("recompute", nn.BatchNorm1d)])
def test_a_repeat_that_differs_is_refused_in_any_step_before_the_optimizer(plan, norm):
    class Gained(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() * gain.value

    def step(late_gain, guard=guard):
        gain.value = 1
        with guard():
            loss = model(torch.randn(4096, 256)).square().mean()
            gain.value = late_gain
            loss.backward()

    gain = ctypes.c_double()  # which no snapshot can look into
    model = nn.Sequential(*(nn.Sequential(Gained(256, 256), norm(256)) for _ in range(12)))
    with refusing(0.6 * peak_of(partial(step, 1, nullcontext))[1]):
        for _ in range(7):
            step(1)
        with pytest.raises(OOMGuardError, match="another result"):
            step(3)
    assert any(plan in event.plan for event in events())


@only_soft
@pytest.mark.parametrize(("rate", "offloads"), [(22e9, True), (1e6, False)])
def test_the_bus_chooses_between_offloading_and_recomputing_and_not_the_bits(
    rate, offloads, monkeypatch
):
    monkeypatch.setattr(softcard.card, "pinned_rate", rate)
    host.bus_rate.cache_clear()
    training = Training(nn.BatchNorm2d, (16, 3, 64, 64))
    peak, expected = training.peak(), training.gradients()
    with refusing(0.7 * peak):
        for _ in range(4):
            training.step()
            torch.cuda.synchronize()
    host.bus_rate.cache_clear()
    assert ("offload" in summary().plan) == offloads and torch.equal(training.gradients(), expected)


def test_new_sizes_seldom_fail(hollow):
    training, short = Training(nn.BatchNorm2d, (64, 3, 128, 128)), []
    with refusing(0.5 * training.peak()):
        for side in (128, 128, 112, 120, 104, 136, 96):
            before, training.x = refusals(), torch.randn(64, 3, side, side)
            training.step()
            short.append(refusals() > before)
    assert short[0] and sum(short[2:]) <= 1  # changing sizes leave the card in fragments


def test_one_pass_never_waits():
    model, batch = build(lambda: Language(64)), texts(64)
    for step in range(7):
        with never_waiting() if step > 4 else nullcontext(), guard(micro_batch=4):
            model(*batch)[0].backward()


def test_offloading_a_share_gives_the_same_bits_although_the_copies_lag(monkeypatch):
    """On a real card a missing wait would show in the result. Any card shows it in the marks."""

    def mark(stream):
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def lagging(copy, target, source, *, leaves):
        side, computing = host._streams(source.device)[leaves], torch.cuda.current_stream()
        stream = side if len(orders) % 3 else computing
        with torch.cuda.stream(stream), softcard.hollow() if softcard else nullcontext():
            torch.mm(busy, busy, out=scratches[stream == side and 1 + leaves])
        ready = mark(computing)
        start(copy, target, source, leaves=leaves)
        ends[copy] = mark(side)
        orders.append((ready, ends[copy]))
        assert side != computing

    def finishing(copy):
        finish(copy)
        orders.append((ends[copy], mark(copy.computing)))

    training = Training(nn.BatchNorm2d, runs_once=True)
    busy, scratches = torch.zeros(1024, 1024), [torch.empty(1024, 1024) for _ in range(3)]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        peak, expected = training.peak(), training.gradients()
        with refusing(0.6 * peak):
            assert settle(training) == "offload"
            start, finish, orders, ends = host.Copy.__init__, host.Copy.finish, [], {}
            monkeypatch.setattr(host.Copy, "__init__", lagging)
            monkeypatch.setattr(host.Copy, "finish", finishing)
            training.step()
    assert torch.equal(training.gradients(), expected) and not _fallback.state.overflowed
    assert len(ends) > 20 and len(orders) >= 2 * len(ends)
    assert min(first.elapsed_time(second) for first, second in orders) >= 0
