import dataclasses
import pickle
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from oomguard import ApproximateStepWarning, accumulate, events, oomguard, summary
from oomguard._report.summary import ledger
from oomguard.testing import memory_limit

from parts import Spy, build, measured, mlp
from zoo import ZOO, exact_or_refused, some

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="rehearses on the CPU")


def train(guard=oomguard, extra=None, steps=3, in_one_pass=False):
    model = mlp(width=64, extra=extra)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        with guard():
            optimizer.zero_grad()
            if in_one_pass and guard is oomguard:
                accumulate(lambda x: model(x).square().mean(), torch.randn(1024, 8))
            else:
                model(torch.randn(1024, 8)).square().mean().backward()
            optimizer.step()
    return sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("plan", "how"),
    [("split", {}), ("split", {"in_one_pass": True}), ("recompute", {"extra": nn.BatchNorm1d})],
)
def test_it_gives_the_cost_and_a_card_that_really_needs_no_help(plan, how):
    with measured() as peak:
        weights = train(nullcontext, **how)
    with memory_limit(peak[0] // 2):
        train(**how)
    found = summary()
    assert (found.steps, found.affected_steps, found.exact, found.plan) == (3, 3, True, plan)
    assert found.recoveries == sum(event.kind == "recovered" for event in events()) > 0
    assert (found.gradients_bytes, found.optimizer_state_bytes) == (weights, 2 * weights)
    assert found.weights_bytes == pytest.approx(weights, rel=0.05)
    assert found.peak_bytes == pytest.approx(peak[0], rel=0.15) and found.room_bytes == peak[0] // 2
    assert found.seconds > 0 and found.slowdown is None and "none has run with room" in str(found)
    with memory_limit(found.needed_bytes):
        train(nullcontext, **how)


def test_it_is_frozen_plain_data():
    with pytest.warns(ApproximateStepWarning):
        train(lambda: oomguard(micro_batch=256), nn.BatchNorm1d)
    found = summary()
    assert pickle.loads(pickle.dumps(found)) == found and str(found).isascii()
    assert (found.exact, found.approximate_steps, found.micro_batch) == (False, 3, 256)
    assert "APPROXIMATE" in str(found) and "1024 samples in pieces of up to 256" in str(found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.steps = 0


@pytest.mark.parametrize(
    ("limit", "options", "lines"),
    [("9MiB", {}, 0), ("9MiB", {"micro_batch": 99}, 0), ("3MiB", {}, 1)],
)
def test_only_a_run_that_was_recovered_is_summed_up_at_exit(caplog, limit, options, lines):
    with memory_limit(limit):
        train(lambda: oomguard(**options))
    caplog.clear()
    ledger.close()
    assert caplog.messages == [str(summary())] * lines


def test_validation_does_not_hide_the_plan_of_training(no_fallback):
    model = mlp()
    with memory_limit("400KiB"), oomguard():
        model(torch.randn(256, 8)).sum().backward()
        with torch.no_grad():
            model(torch.randn(4, 8))
    assert (summary().plan, summary().batch) == ("split", 256)


@pytest.mark.parametrize(("samples", "slowdown"), [(100, 1.5), (120, 1.25), (400, None)])
def test_a_step_is_compared_only_with_one_of_its_size(monkeypatch, samples, slowdown):
    model, now = mlp(), 0.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    # The first step warms up, and two later ones look for a plan or load data.
    laps = [(0.5, False), (2, False), (5, False), (9, True), (3, True), (3, True), (0, True)]
    for seconds, is_helped in laps:
        with oomguard(micro_batch=50 if is_helped else None):
            model(torch.randn(samples if is_helped else 100, 8)).sum().backward()
        now += seconds
    assert (summary().seconds, summary().slowdown) == (3, pytest.approx(slowdown))


@pytest.mark.parametrize("update", ["optimizer", "set to none", "zeroed"])
def test_steps_and_their_time_follow_the_users_own_accumulation(monkeypatch, update):
    model, now = mlp(), 0.0
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    with oomguard():
        for _ in range(5):
            for _ in range(3):
                model(torch.randn(4, 8)).sum().backward()
                now += 1
            if update == "optimizer":
                optimizer.step()
            model.zero_grad(set_to_none=update != "zeroed")
    assert (summary().steps, summary().seconds) == (5, 3)


def test_the_share_of_the_help_is_that_of_the_second_runs(monkeypatch):
    model, runs = mlp(), Spy()
    model.register_forward_hook(lambda *_: runs.note(0))
    monkeypatch.setattr(time, "perf_counter", lambda: float(runs.count()))
    for _ in range(100):
        with oomguard(micro_batch=2):
            model(torch.randn(4, 8)).sum().backward()
    assert summary().help_share == pytest.approx(1 / 3, abs=0.01) and "34% of" in str(summary())


def test_only_gradients_that_exist_are_counted():
    with memory_limit("1MiB"), oomguard():
        model = mlp()
        size = sum(weight.nbytes for weight in model.parameters())
        model[0].average = mlp()
        model(torch.randn(512, 8)).sum().backward()
    assert (summary().weights_bytes, summary().gradients_bytes) == (2 * size, size)


def test_memory_outside_the_model_is_counted():
    def run():
        model, bank = nn.Linear(8, 16), torch.randn(100, 16)
        with torch.no_grad():
            (model(torch.randn(100, 8))[:, None] - bank).square().sum(2).min(1)

    with measured() as peak:
        run()
    with memory_limit(peak[0] // 3), oomguard():
        run()
    assert summary().peak_bytes == pytest.approx(peak[0], rel=0.05)


OFF = {  # the card over the need, where it is known to miss. docs/figures.md counts them.
    **dict.fromkeys(("list_of_samples", "packed_sequences", "torchscript"), (0.85, 4 / 3)),
    **dict.fromkeys(("full_optimizer_step", "gradient_inside_the_forward"), (1, 1.5)),
    "hidden_state_on_the_module": (1, 1.75),
}


@pytest.mark.parametrize("name", some(30, "summary"))
def test_the_card_that_it_names_needs_no_help_and_one_a_quarter_smaller_does(name):
    def run(limit, guard=oomguard):
        step = build(ZOO[name])
        with measured(limit) as peak, guard():
            step.body()
        return peak[0]

    peak = run(2**62, nullcontext)
    with exact_or_refused(name):
        run(peak // 2)
        least, most = OFF.get(name, (1, 4 / 3))
        assert least <= summary().needed_bytes / peak < most
