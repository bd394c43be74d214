"""Fail the allocations of the steps in the zoo, one at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import OOMGuardError, events, oomguard
from oomguard.testing import memory_limit

import smallcard
from harness import measure, room
from parts import Step, assert_same, build, mlp, without_fallback
from sampling import sample
from zoo import ZOO, some


@pytest.mark.parametrize("name", some(40, "one"))
def test_one_failed_allocation_leaves_the_step_exact(name):
    expected = measure(ZOO[name])
    for nth in sample(range(measure(ZOO[name], oomguard).allocations), 5, name):
        found = measure(ZOO[name], oomguard, lambda nth=nth: smallcard.fail_once(after=nth))
        assert found.refusals == 1, f"allocation {nth} was never refused"
        assert_same(found.outcome, expected.outcome, expected.tolerance)


@pytest.mark.parametrize("name", some(25, "all"))
def test_with_no_fallback_a_card_that_stays_full_ends_in_our_error(name):
    for nth in sample(range(measure(ZOO[name], oomguard).allocations), 2, name):
        step, refusals = build(ZOO[name]), smallcard.card.refusals
        with pytest.raises(OOMGuardError), smallcard.fail_always(after=nth):  # noqa: SIM117
            with without_fallback(), oomguard():
                step.body()
        assert 0 < smallcard.card.refusals - refusals < 100


@pytest.mark.parametrize("name", some(12, "spilled"))
def test_a_card_that_stays_full_leaves_the_step_exact_in_host_memory(name):
    expected = measure(ZOO[name])
    for nth in sample(range(measure(ZOO[name], oomguard).allocations), 1, name):
        found = measure(ZOO[name], oomguard, lambda nth=nth: smallcard.fail_always(after=nth))
        assert found.refusals > 0 and any("overflow" in event.plan for event in events())
        assert_same(found.outcome, expected.outcome, expected.tolerance)


class _Forces(nn.Module):
    """Its own backward has two branches, so one is still queued when the other fails."""

    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(depth=2), mlp(depth=2)

    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((self.left(x) * self.right(x)).sum(), x, create_graph=True)[0]


def test_a_backward_that_fails_inside_the_forward_leaves_nothing_in_the_way():
    def make():
        model, x = _Forces(), torch.randn(192, 8)
        return Step([model], lambda: model(x).square().mean().backward())

    expected = measure(make)
    for nth in range(0, measure(make, oomguard).allocations // 2, 3):
        found = measure(make, oomguard, lambda nth=nth: smallcard.fail_once(after=nth))
        assert found.refusals == 1
        assert_same(found.outcome, expected.outcome)


class _Normalises(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.out = norm, nn.Linear(8, 8)

    def forward(self, x, *statistics):
        return self.out(self.norm(x, *statistics)).sin()


_NORMS = {
    "batch_norm": lambda *given: F.batch_norm(*given, training=True),
    "instance_norm": F.instance_norm,
    "operator": lambda x, *both: torch.batch_norm(x, None, None, *both, True, 0.1, 1e-5, False),
}


@pytest.mark.parametrize("name", [*_NORMS, "buffers too large to copy"])
def test_statistics_that_no_snapshot_holds_are_updated_once(name):
    def make():
        if name in _NORMS:
            model, given = _Normalises(_NORMS[name]), [torch.zeros(6), torch.ones(6)]
        else:
            model, given = _Normalises(nn.BatchNorm1d(2**15)), []
        x = torch.randn(4, 6 if given else 2**15, 8)

        def body():
            model(x, *given).sum().backward()
            return given

        return Step([model], body)

    expected = measure(make)
    for nth in sample(range(measure(make, oomguard).allocations), 12, name):
        found = measure(make, oomguard, lambda nth=nth: smallcard.fail_once(after=nth))
        assert found.refusals == 1
        assert_same(found.outcome, expected.outcome)


class _ObjectsLate(nn.Module):
    """Only a plan that fits gets as far as ``late``, which rules out some of the plans."""

    def __init__(self, late, norm):
        super().__init__()
        self.layers, self.late = mlp(depth=12, extra=norm), late

    def forward(self, x):
        return self.late(self.layers(x))


def _takes_no_hooks(hidden):
    return hidden + torch.func.grad(lambda rows: rows.sin().sum())(hidden)


def _compares_samples_if_there_are_many(hidden):
    """Its temporaries are so large that even a plan that spills is cut."""
    hidden = hidden[..., None].repeat(1, 1, 2048).sin().mean(-1)
    return hidden - hidden.mean(0) if len(hidden) > 16 else hidden


@pytest.mark.parametrize("norm", [None, nn.BatchNorm1d])
@pytest.mark.parametrize("late", [_takes_no_hooks, _compares_samples_if_there_are_many])
def test_a_late_objection_to_a_plan_leaves_the_exact_way_through_host_memory(late, norm):
    def make():
        model, x = _ObjectsLate(late, norm), torch.randn(192, 8)
        return Step([model], lambda: model(x).logsumexp(0).square().mean().backward())

    expected = measure(make)
    found = measure(make, oomguard, lambda: memory_limit(2**15))
    assert any("overflow" in event.plan for event in events())
    assert all(event.exact for event in events())
    assert_same(found.outcome, expected.outcome)


@pytest.mark.parametrize(("name", "share"), [("plain", 0.4), ("batch_norm", 0.5)])
def test_a_second_failure_during_recovery_leaves_the_step_exact(name, share):
    expected = measure(ZOO[name])
    size = expected.room(share)
    count = measure(ZOO[name], lambda: oomguard(exact=True), lambda: room(size)).allocations
    for nth in sample(range(count), 10, name):
        step, requests = build(ZOO[name]), smallcard.card.requests
        with room(size), smallcard.fail_once(after=nth), oomguard(exact=True):
            returned = step.body()
        assert smallcard.card.requests > requests + nth, f"allocation {nth} was never asked for"
        assert_same(step.outcome(returned), expected.outcome)
