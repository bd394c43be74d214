"""Ctrl-C, an unrelated error or a full host, in the middle of a recovery."""

from collections import namedtuple
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard import OOMGuardError, events, oomguard

from harness import measure, room, squeezed
from parts import Step, assert_same, build, without_fallback
from zoo import ZOO


class Interrupt(TorchDispatchMode):
    """Raises at the given operation, wherever that is: a trial, a piece, a replay, a reload."""

    def __init__(self, at, error):
        super().__init__()
        self.left, self.error = at, error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == 0:
            raise self.error
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize(
    ("name", "share"), [("plain", 0.4), ("batch_norm", 0.5), ("one_sample", 0.25)]
)
def test_nothing_stays_switched_on(name, share, error):
    expected = measure(ZOO[name])
    size = expected.room(share)
    with Interrupt(0, None) as counter:
        measure(ZOO[name], lambda: oomguard(exact=True), lambda: room(size))
    for at in range(1, -counter.left * 9 // 10, -counter.left // 12):
        step = build(ZOO[name])
        model, weights = step.modules[0], list(step.modules[0].parameters())
        with pytest.raises(error), room(size), Interrupt(at, error), oomguard(exact=True):
            step.body()
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
        assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled()
        assert [*map(id, model.parameters())] == [*map(id, weights)]
        assert all(module.training for module in model.modules())
        model.zero_grad()
        with oomguard(exact=True):
            step.body()
        assert_same(step.outcome(None)["grads 0"], expected.outcome["grads 0"])


def _offloaded_step(**options):
    make = ZOO["large_queue_in_a_buffer"]  # which runs only once
    size, step = measure(make).room(0.4), build(make)
    with without_fallback(), room(size):
        with suppress(OOMGuardError), oomguard():  # which shows that it has to
            step.body()
        with oomguard(**options):
            step.body()


@pytest.mark.parametrize(
    ("limit", "words"), [(0, "host_memory=0 forbids it"), ("4KiB", "host_memory allows 4.00 KiB")]
)
def test_host_memory_bounds_what_is_offloaded(limit, words):
    with pytest.raises(OOMGuardError, match=words):
        _offloaded_step(host_memory=limit)


def test_a_full_host_is_noticed_before_copying(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: namedtuple("ram", "available")(1000))
    with pytest.raises(OOMGuardError, match="could not be offloaded: .* only 0 bytes"):
        _offloaded_step()


@pytest.mark.parametrize("name", ["full_optimizer_step", "heavy_loss", "batch_norm"])
def test_memory_that_drops_after_200_roomy_steps(name):
    def train(guard, size):
        step = build(ZOO[name])
        for index in range(201):
            step.modules[0].zero_grad()
            last = measure(lambda: step, guard, lambda: room(size)) if index == 200 else None
            if last is None:
                with guard():
                    step.body()
        return last

    expected = train(torch.enable_grad, 10**9)
    found = train(oomguard, int(0.98 * expected.peak))
    assert found.refusals > 0
    assert_same(found.outcome, expected.outcome)


def test_a_split_adds_to_earlier_gradients_when_a_second_copy_does_not_fit(either_fallback):
    def make():
        layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh())]
        model, x, hooked = nn.Sequential(*layers), torch.randn(64, 64), []
        model(x).sum().backward()
        model[0].weight.register_post_accumulate_grad_hook(lambda w: hooked.append(w.grad.sum()))
        return Step([model], lambda: (model(x).square().sum().backward(), hooked))

    found, expected = squeezed(make, 0.5)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan == "split"
