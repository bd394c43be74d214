"""Code is repeated only when it is shown to be repeatable."""

import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard

import smallcard
from faults.habits import HABITS, WIDTH, Script
from harness import measure, squeezed
from parts import Spy, Step, assert_same, mlp, sizes_seen_by
from zoo import ZOO
from zoo.awkward import Custom


def with_habit(name):
    script = Script()
    halves = (mlp(WIDTH, 5, WIDTH, WIDTH) for _ in range(2))
    model, x = (
        nn.Sequential(next(halves), HABITS[name](script), *halves),
        torch.randn(16, 24, WIDTH),
    )
    for weight in (each for each in model.parameters() if each.shape == (WIDTH, WIDTH)):
        nn.init.orthogonal_(weight, 1.3)  # or all samples would soon look alike
    return Step([model], lambda: script.run(model, x))


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_leaves_the_step_exact(name):
    found, expected = squeezed(lambda: with_habit(name), 0.6)
    assert_same(found.outcome, expected.outcome)


@pytest.mark.parametrize("name", HABITS)
def test_and_so_it_does_when_a_split_is_asked_for(name):
    found = measure(lambda: with_habit(name), lambda: oomguard(micro_batch=4))
    assert_same(found.outcome, measure(lambda: with_habit(name)).outcome)
    is_harmless = name.startswith(
        ("teacher", "bias", "hook_added", "sub", "temp", "calls_counted_on")
    )
    assert not is_harmless or {event.plan for event in events()} == {"split"}


def test_mixing_is_found_however_faint():
    with oomguard(micro_batch=4, batch_dim=0):
        with_habit("mixing_too_faint_for_a_tolerance").body()
    assert "affect each other" in events()[0].message


def test_and_so_it_is_in_a_model_that_returns_only_its_loss():
    def forward(model, x):
        hidden = model.first(x)
        return model.second(hidden + 1e-10 * hidden.roll(1, 0)).square().mean()

    with oomguard(micro_batch=4):
        Custom(forward)(torch.randn(16, 8)).backward()
    assert "affect each other" in events()[0].message


def test_a_model_that_keeps_its_ways_is_checked_once():
    model = Custom(lambda m, x: m.second(m.first(x) / m.temperature), temperature=2.0)
    spy = sizes_seen_by(model)
    for step in range(30):
        model.temperature *= 1.01
        with oomguard(micro_batch=4):
            model(torch.randn(16, 8)).sum().backward()
        assert (spy.take() == [4] * 7) == (step > 0)


@pytest.mark.parametrize("name", ["gpt2", "t5", "timm_vit", "sequence_first"])
def test_and_so_is_a_published_one(name):
    step, spy = ZOO[name](), Spy()
    step.modules[0].register_forward_hook(lambda *_: spy.note(1))
    for _ in range(6):
        spy.take()
        with oomguard(micro_batch=8):
            step.body()
    pieces = -(-events()[0].batch // 8)
    assert pieces <= len(spy.take()) < 2 * pieces and events()[0].plan == "split"


def test_a_counter_at_any_depth_of_the_users_objects_counts_once():
    deep = counts = SimpleNamespace(calls=0)
    for _ in range(12):
        deep = SimpleNamespace(inner=deep)

    def forward(model, x):
        found = deep
        while hasattr(found, "inner"):
            found = found.inner
        found.calls += 1
        return model.second(model.first(x) * found.calls)

    with oomguard(micro_batch=4):
        Custom(forward)(torch.randn(16, 8)).sum().backward()
    assert counts.calls == 1 and events()[0].plan == "split"


@pytest.mark.parametrize(("entry", "plan"), [(len, "whole"), (lambda x: "ran", "split")])
def test_a_log_in_a_list_gets_the_entries_of_one_run(entry, plan):
    model, log, x = mlp(), [], torch.randn(16, 8)
    model[2].register_forward_hook(lambda _, args, out: log.append(entry(out)))
    with oomguard(micro_batch=4):
        model(x).sum().backward()
    assert log == [entry(x)] and events()[0].plan == plan


def test_a_repeat_with_another_scalar_is_caught_although_its_result_is_the_same(monkeypatch):
    def forward(model, x):
        hidden, slope = model.first(x), float(os.getenv("SLOPE"))
        return model.second(hidden.detach() + slope * (hidden - hidden.detach()))

    def step(late_slope):
        monkeypatch.setenv("SLOPE", "1")
        with oomguard(micro_batch=4):
            loss = model(torch.randn(16, 8)).sum()
            monkeypatch.setenv("SLOPE", late_slope)
            loss.backward()

    model = Custom(forward)
    for _ in range(7):
        step("1")
    model.zero_grad()
    with pytest.raises(OOMGuardError, match="another result"):
        step("2")
    assert all(weight.grad is None for weight in model.parameters())
    step("2")
    assert "micro_batch is ignored" in events()[-1].message


def test_a_shuffle_of_two_samples_is_found():
    model = Custom(lambda m, x: m.second((h := m.first(x)) + h[torch.rand(len(h)).argsort()]))
    with oomguard(micro_batch=1):
        model(torch.randn(2, 8))
    assert "affect each other" in events()[0].message


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()])
def test_another_threads_random_numbers_are_not_rewound(draw):
    asked, answered, drawn = threading.Semaphore(0), threading.Semaphore(0), []

    def load():
        while asked.acquire() and len(drawn) < 1000:
            drawn.append(draw())
            answered.release()

    def let_it_draw(*_):
        asked.release()
        answered.acquire()

    model, thread = mlp(), threading.Thread(target=load)
    model[0].register_forward_hook(let_it_draw)
    x, refusals = torch.randn(16, 8), smallcard.card.refusals
    thread.start()
    try:
        with oomguard(), smallcard.fail_once(after=6):
            model(x).sum().backward()
        found = list(drawn)
    finally:
        drawn += [0] * 1000
        asked.release()
        thread.join()
    assert smallcard.card.refusals > refusals and len(set(found)) == len(found) > 2


class Tagged(torch.Tensor):
    """Like MONAI's tensors, it hands its tag on to every result."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) is cls:
            result.tag = next((each.tag for each in args if hasattr(each, "tag")), None)
        return result


def _tagged(extra=None):
    model, x = mlp(depth=12, extra=extra), torch.randn(192, 8).as_subclass(Tagged)
    x.tag = 7

    def body():
        out = model(x)
        out.square().mean().backward()
        return type(out) is Tagged, out.tag

    return Step([model], body)


def subclass():
    return _tagged()


def subclass_with_batch_norm():
    return _tagged(nn.BatchNorm1d)


def attribute_on_the_input():
    model, x = (
        Custom(lambda m, x: m.second(m.first(x * getattr(x, "gain", 1)))),
        torch.randn(192, 8),
    )
    x.gain = 3
    return Step([model], lambda: model(x).square().mean().backward())


def attribute_on_the_result():
    def forward(model, x):
        out = model.second(model.first(x))
        out.samples = len(x)
        return out

    model, x = Custom(forward), torch.randn(192, 8)
    return Step([model], lambda: ((out := model(x)).sum().backward(), out.samples))


def numpy_result():
    model, x = mlp(width=256, depth=2), torch.randn(192, 8)
    model.register_forward_hook(lambda _, args, out: out.numpy())
    return Step([model], torch.no_grad()(lambda: model(x)))


def dict_that_is_filled():
    def forward(model, features):
        features["out"] = model.second(model.first(features.pop("x")))
        return features

    model, x = Custom(forward), torch.randn(192, 8)

    def body():
        features = {"x": x, "name": 1}
        result = model(features)
        features["out"].logsumexp(0).sum().backward()
        return result is features, len(features)

    return Step([model], body)


def leaf_made_by_the_forward():
    model = mlp(depth=12)
    model[0].requires_grad_(False).register_forward_hook(lambda _, a, out: out.requires_grad_())
    x = torch.randn(192, 8)
    return Step([model], lambda: model(x).square().mean().backward())


def input_overwritten_before_backward():
    model, x = Custom(lambda m, x: m.second(m.first(x / 255))), 255 * torch.rand(192, 8)
    return Step([model], lambda: (model(x).square().mean(), x.fill_(9))[0].backward() or x)


def two_heads_that_go_backward_apart():
    model, x = Custom(lambda m, x: (m.first(x), m.second(x))), torch.randn(192, 8)
    optimizer = torch.optim.SGD(model.second.parameters(), lr=0.1)

    def body():
        policy, value = model(x)
        value.square().mean().backward()
        optimizer.step()
        policy.square().mean().backward()

    return Step([model], body)


def cached_parametrizations():
    model, x = mlp(depth=12), torch.randn(192, 8)
    for layer in model[1:-1:4]:
        nn.utils.parametrizations.weight_norm(layer)

    def body():
        with nn.utils.parametrize.cached():
            out = model(x)
        out.square().mean().backward()

    return Step([model], body)


def pairs_or_a_plain_exception():
    def forward(model, x):
        if len(x) % 4:
            raise Exception("the batch must hold groups of four")
        return model.second(model.first(x))

    model, x = Custom(forward), torch.randn(196, 8)
    return Step([model], lambda: model(x).square().mean().backward())


def jagged_input():
    model = Custom(lambda m, x: m.second(m.first(x)).values())
    x = torch.nested.nested_tensor([torch.randn(20 + n, 8) for n in range(8)], layout=torch.jagged)
    return Step([model], lambda: model(x).square().mean().backward())


@pytest.mark.parametrize(
    ("make", "plan"),
    [
        (subclass, "offload"),
        (subclass_with_batch_norm, "offload"),
        (attribute_on_the_input, "recompute"),
        (attribute_on_the_result, "recompute"),
        (numpy_result, "overflow"),
        (dict_that_is_filled, "split"),
        (leaf_made_by_the_forward, "split"),
        (input_overwritten_before_backward, "split"),
        (two_heads_that_go_backward_apart, "split"),
        (cached_parametrizations, "recompute"),
        (pairs_or_a_plain_exception, "recompute"),
    ],
)
def test_what_goes_in_and_comes_out_need_not_be_plain(make, plan):
    found, expected = squeezed(make, 0.6)
    assert_same(found.outcome, expected.outcome)
    assert plan in [event.plan for event in events()]


def test_a_nested_tensor_survives_a_failed_allocation():
    found = measure(jagged_input, oomguard, lambda: smallcard.fail_once(after=9))
    assert found.refusals == 1
    assert_same(found.outcome, measure(jagged_input).outcome)


def test_a_statistic_that_is_gone_does_not_taint_the_constant_that_takes_its_address():
    class Checks(nn.Linear):
        def forward(self, x):
            unused = [x.abs().sum() for _ in range(30)]
            del unused
            return super().forward(x) * sum([torch.tensor(1.0) for _ in range(60)])

    with oomguard(micro_batch=4):
        Checks(8, 8)(torch.randn(8, 8)).sum().backward()
    assert [event.plan for event in events()] == ["split"]


def _square(out, y):
    return (out - y).square()


LOSSES = {  # and whether the pieces' add up to it
    "a mean": (lambda out, y: _square(out, y).mean(), True),
    "two means": (lambda out, y: _square(out, y).mean() + 0.1 * out.abs().mean(), True),
    "over a clamped count": (lambda out, y: (out * y).sum() / y.sum().clamp(min=1), True),
    "balanced": (lambda out, y: (_square(out, y) * (1 + y / (1e3 + y.mean()))).mean(), False),
    "plus a root": (lambda out, y: _square(out, y).mean() + 1e-3 * out.abs().mean().sqrt(), False),
    "plus the largest": (lambda out, y: _square(out, y).mean() + 1e-3 * out.max(), False),
    "plus a product": (
        lambda out, y: _square(out, y).mean() + 1e-3 * out.mean() * out.std(),
        False,
    ),
    "a ratio": (lambda out, y: _square(out, y).sum() / (1 + 1e-3 * out.sigmoid()).sum(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_split_by_its_structure_where_rounding_would_hide_the_error(name):
    class Model(nn.Linear):
        def forward(self, x, y):
            return loss_of(super().forward(x).float(), y)

    torch.set_default_dtype(torch.float32)
    loss_of, adds_up = LOSSES[name]
    model, x, y = Model(8, 256), torch.randn(16, 8), torch.randint(2, (16, 256)).float()
    with oomguard(micro_batch=4, batch_dim=0), torch.autocast("cpu", torch.bfloat16):
        model(x, y).backward()
    assert events()[0].plan == ("split" if adds_up else "whole")


def test_a_data_set_that_a_model_merely_holds_is_not_copied_and_the_model_is_split():
    class Watched(np.ndarray):
        def __copy__(self):
            raise AssertionError("it was copied")

    Watched.__name__ = "ndarray"
    model = mlp()
    volumes = [np.zeros(size).view(Watched) for size in (2**18, 2**24)]
    model.train_set = SimpleNamespace(volumes=volumes, labels=[0] * 2**21)
    with oomguard(micro_batch=4):
        model(torch.randn(16, 8)).sum().backward()
    assert events()[0].plan == "split"
