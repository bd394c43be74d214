"""What one failure teaches the loop, and for how long."""

import queue

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard

from harness import room
from parts import assert_same, build, mlp


def _report(free, idle):
    return torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 26.00 MiB (GPU 0; 10.00 GiB total capacity; "
        f"2.00 GiB already allocated; {free} free; {idle} cached)"
    )


def _raising(errors):
    """Return a model that raises each of ``errors`` once."""

    def fail(*_):
        if not errors.empty():
            raise errors.get()

    model = mlp()
    model.register_forward_pre_hook(fail)
    return model


def test_a_host_that_was_short_is_given_nothing_more_in_that_call():
    errors, x = queue.SimpleQueue(), torch.randn(1, 1, 8)
    for _ in range(50):
        errors.put(_report("7.00 GiB", "1.00 MiB"))
    with pytest.raises(OOMGuardError, match="host's memory") as caught, oomguard():
        _raising(errors)(x)
    assert "offloading" not in str(caught.value) and "overflow" not in str(caught.value)


@pytest.mark.parametrize(("extra", "plan"), [(None, "split"), (nn.BatchNorm1d, "recompute")])
def test_after_a_backward_that_was_given_up_the_next_step_takes_a_smaller_plan(
    extra, plan, no_fallback
):
    model, twin = (build(lambda: mlp(extra=extra)) for _ in range(2))
    x = torch.randn(64, 8)
    with pytest.raises(OOMGuardError, match="in backward"), room(2**22), oomguard():
        loss = model(x).square().mean()
        with model[0].weight.register_hook(lambda _: torch.empty(2**20)):
            loss.backward()
    model.zero_grad()
    with oomguard():
        model(x).square().mean().backward()
    twin(x).square().mean().backward()
    assert (events()[-1].kind, events()[-1].plan) == ("planned", plan)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
