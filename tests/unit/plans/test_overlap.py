"""How much is offloaded because the bus can carry it while the card computes."""

from types import SimpleNamespace

import pytest

from oomguard._plans.overlap import Overlap


def _shares(seconds_with, rate=250):
    """Run forwards that save 1,000 bytes. One takes a second, unless it offloads."""
    overlap, shares = Overlap(), [0.0]
    for step in range(12):
        seconds = seconds_with(step) if shares[-1] else 1.0
        overlap.note(SimpleNamespace(size=1000, seconds=lambda took=seconds: took), shares[-1])
        shares.append(overlap.share(lambda: rate, 1.0))
    return shares[1:]


@pytest.mark.parametrize(("rate", "share"), [(0, 0), (250, 2 / 16), (10**6, 5 / 16)])
def test_the_share_follows_the_bus(rate, share):
    assert set(_shares(lambda step: 1.0, rate)) == {share}


def test_it_ends_for_good_when_it_holds_the_forward_up():
    assert _shares(lambda step: 1.5) == [2 / 16] * 4 + [0] * 8


def test_a_slow_step_now_and_then_does_not_end_it():
    assert all(_shares(lambda step: 3.0 if step % 2 else 1.05))
