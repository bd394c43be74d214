from contextlib import nullcontext

import pytest
import torch

from oomguard import _device, events, oomguard
from oomguard._sizes import parse_size
from oomguard.testing import memory_limit

from harness import measure
from parts import assert_same, build, measured
from zoo import ZOO, exact_or_refused, some

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA gets the real limit")


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2**31), (" 1.5 mb", 1_500_000), ("4k", 4096), ("777777", 777777), (1e3, 1000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("size", ["", "lots", "2 GiBs", "-1MB", 0, None, True, float("nan")])
def test_a_bad_size_fails_at_once(size):
    with pytest.raises(ValueError, match="size must be"):
        memory_limit(size)


def test_it_counts_live_tensors_made_inside_and_not_their_views():
    outside = torch.zeros(1000)
    with memory_limit(8000):
        first = outside[:600].add_(1).clone()
        views = [first.view(2, -1), first.detach()]
        with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory"):
            torch.zeros(600)
        del first, views
        with torch.inference_mode():
            second = torch.zeros(600)
        assert _device.allocated([second.device]) == 4800
    assert len(torch.zeros(10_000)) == 10_000


@pytest.mark.parametrize("name", some(30, "limit"))
def test_the_guard_recovers_under_it(name):
    step = build(ZOO[name])
    with measured() as peak:
        step.body()
    step = build(ZOO[name])
    with exact_or_refused(name):
        with memory_limit(int(0.7 * peak[0])), oomguard():
            returned = step.body()
        assert_same(step.outcome(returned), measure(ZOO[name]).outcome, step.tolerance)
    assert events()


@pytest.mark.parametrize("share", [0.99, 0.93])
def test_a_roomy_run_is_covered_again_when_the_headroom_shrinks(share):
    def train(guard, limit):
        step = build(ZOO["full_optimizer_step"])
        with memory_limit(2**30):
            for _ in range(60):
                with guard():
                    step.body()
        with measured(limit) as peak, guard():
            returned = step.body()
        return step.outcome(returned), peak[0]

    expected, peak = train(nullcontext, 2**30)
    assert_same(train(oomguard, int(share * peak))[0], expected)
    assert events()[0].where == "backward"
