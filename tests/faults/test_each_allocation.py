"""Fail the allocations of every step in the zoo, one at a time.

A seeded sample by default. ``OOMGUARD_ALL_FAULTS=1`` fails every one.
"""

import os
import random

import pytest

from oomguard import OOMGuardError, oomguard

import smallcard
from harness import measure, room
from parts import assert_same, build
from zoo import ZOO


def _chosen(name, count, sample):
    if os.environ.get("OOMGUARD_ALL_FAULTS") or count <= sample:
        return range(count)
    return random.Random(name).sample(range(count), sample)


@pytest.mark.parametrize("name", ZOO)
def test_one_failed_allocation_leaves_the_step_exact(name):
    expected = measure(ZOO[name])
    for nth in _chosen(name, measure(ZOO[name], oomguard).allocations, 8):
        found = measure(ZOO[name], oomguard, lambda nth=nth: smallcard.fail_once(after=nth))
        assert found.refusals == 1, f"allocation {nth} was never refused"
        assert_same(found.outcome, expected.outcome, expected.tolerance)


@pytest.mark.parametrize("name", ZOO)
def test_a_card_that_stays_full_ends_in_our_error(name):
    for nth in _chosen(name, measure(ZOO[name], oomguard).allocations, 3):
        step, refusals = build(ZOO[name]), smallcard.card.refusals
        with pytest.raises(OOMGuardError), smallcard.fail_always(after=nth), oomguard():
            step.body()
        assert 0 < smallcard.card.refusals - refusals < 100


@pytest.mark.parametrize(("name", "share"), [("plain", 0.4), ("batch_norm", 0.5)])
def test_a_second_failure_during_recovery_leaves_the_step_exact(name, share):
    expected = measure(ZOO[name])
    size = expected.room(share)
    count = measure(ZOO[name], lambda: oomguard(exact=True), lambda: room(size)).allocations
    for nth in _chosen(name, count, 25):
        step = build(ZOO[name])
        with room(size), smallcard.fail_once(after=nth), oomguard(exact=True):
            returned = step.body()
        assert_same(step.outcome(returned), expected.outcome)
