"""Windows and WSL, whose drivers hand out system memory when the card is full."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import events, oomguard
from oomguard._device import spilling as driver
from oomguard.testing import memory_limit

from cards import (
    capacity,
    error,
    flat,
    held_and,
    only_soft,
    peak_of,
    plans,
    refusals,
    softcard,
    workspaces,
)
from parts import build, mlp, without_fallback

pytestmark = only_soft
MiB = 2**20


@pytest.fixture(autouse=True, params=["WSL", "Windows"])
def spilling_driver(request, monkeypatch):
    """Windows has no fallback of ours."""
    monkeypatch.setenv("WSL_DISTRO_NAME", "Ubuntu")
    driver.driver_spills.cache_clear()
    driver.cap.forget()
    softcard.card.spills = 1
    with without_fallback() if request.param == "Windows" else nullcontext():
        yield
    softcard.card.spills = 0
    driver.driver_spills.cache_clear()
    driver.cap.forget()
    assert torch.cuda.get_per_process_memory_fraction() == 1


def train(guard=nullcontext, make=lambda: mlp(width=64, depth=24), shape=(32, 512, 8), steps=3):
    """Return the weights, and for each step whether the driver spilled in it."""
    model, spilled = build(make), []
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for _ in range(steps):
        with guard():
            before = softcard.card.refusals
            optimizer.zero_grad()
            model(torch.randn(shape)).square().mean().backward()
            optimizer.step()
        spilled.append(softcard.card.refusals > before)
    return flat(model.parameters()), spilled


def said(words):
    return sum(words in event.message for event in events())


@pytest.mark.parametrize("extra", [None, lambda width: nn.BatchNorm1d(512)], ids=["split", "norm"])
def test_the_process_is_held_to_the_card_and_is_told_once(extra):
    def make():
        return mlp(width=64, depth=24, extra=extra)

    (expected, _), peak = peak_of(lambda: train(make=make))
    with capacity(0.6 * peak):
        assert any(train(make=make, steps=1)[1])
        torch.cuda.empty_cache()
        before = refusals()
        found, spilled = train(lambda: oomguard(exact=True), make)
    assert refusals() > before and not spilled[-1] and error(found, expected) < 1e-5
    assert said("holds each forward") == 1 and plans() & {"split", "recompute"}


def test_a_run_that_fits_hears_nothing():
    assert torch.equal(train(oomguard, steps=1)[0], train(steps=1)[0]) and events() == []


def test_the_users_own_limit_stands():
    with memory_limit(80 * MiB + workspaces()[0]):
        limit = torch.cuda.get_per_process_memory_fraction()
        train(oomguard, steps=1)
        assert torch.cuda.get_per_process_memory_fraction() == limit
    assert plans() & {"split", "recompute"} and not said("holds each forward")


@pytest.mark.parametrize(
    ("width", "shape"),
    [(2048, (4, 8)), (64, (1, 1, 2**18, 8))],
    ids=["the optimizer does not fit", "one operation does not fit"],
)
@pytest.mark.parametrize("host_memory", [None, 0])
def test_what_cannot_fit_spills_to_its_end_and_the_user_is_told(width, shape, host_memory):
    options = {"make": lambda: mlp(width=width, depth=1), "shape": shape}
    expected, _ = train(**options)
    with capacity(44 * MiB):
        found, spilled = train(lambda: oomguard(host_memory=host_memory), **options)
    assert error(found, expected) < 1e-6 and said("holds each forward") == 1
    assert any(spilled) and any("overflow" in plan for plan in plans())


def test_code_that_cannot_be_taken_back_is_never_capped():
    model = nn.Linear(8, 8)
    with capacity(44 * MiB), oomguard():
        model(torch.ones(2, 8))
        assert torch.UntypedStorage(100 * MiB, device="cuda").nbytes()
        assert torch.cuda.get_per_process_memory_fraction() == 1


def test_the_cap_is_back_after_one_outsized_batch():
    model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1))
    with capacity(held_and(44 * MiB)), torch.no_grad(), oomguard(host_memory=0):
        model(torch.ones(1, 1, 2**15, 8))
        assert "overflow" in plans()
        model(torch.randn(2**15, 8))  # only the cap can make it fail, and only its trial spills
        assert "split" in plans()
        before = softcard.card.refusals
        model(torch.randn(2**15, 8))
    assert softcard.card.refusals == before


def test_a_spill_after_the_forward_is_read_from_the_counters_and_the_next_step_avoids_it():
    def run(guard):
        model, spilled = build(lambda: mlp(width=64, depth=24)), []
        for _ in range(6):
            with guard():
                before, out = softcard.card.refusals, model(torch.randn(32, 512, 8))
                out.repeat(1, 1, 64).square().mean().backward()
            spilled.append(softcard.card.refusals > before)
        return flat(each.grad for each in model.parameters()), spilled

    (expected, _), peak = peak_of(lambda: run(nullcontext))
    with capacity(0.85 * peak):
        found, spilled = run(oomguard)
    assert spilled[0] and not any(spilled[-3:]) and error(found, expected) < 1e-5
    assert events()[1].plan == "overflow" and "split" in plans()


def test_an_allocator_that_could_not_be_uncapped_is_left_alone_with_advice(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with capacity(42 * MiB):
        before = refusals()
        assert any(train(oomguard)[1]) and refusals() == before
    assert said("PyTorch 2.11") == 1 == len(events())
