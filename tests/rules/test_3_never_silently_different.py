"""A recovered step is exact, or it says that it is not, or it fails."""

import ctypes
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import ApproximateStepWarning, OOMGuardError, events, oomguard

from harness import measure, room, squeezed
from parts import Spy, Step, assert_same, build, mlp
from zoo import ZOO


def _slope_matches_gradient(model, x, guard):
    """Check backward against forward alone: the same seed and plan draw the same masks."""

    def loss():
        torch.manual_seed(5)
        random.seed(5)
        return model(x).square().mean()

    with guard():
        loss().backward()
    weight = next(model.parameters())
    direction, sides = torch.randn_like(weight), []
    for sign in (1, -2):
        weight.data.add_(direction, alpha=sign * 1e-6)
        with guard():
            sides.append(loss().item())
    assert (weight.grad * direction).sum().item() == pytest.approx(
        (sides[0] - sides[1]) / 2e-6, 1e-5
    )


def test_both_passes_of_a_split_draw_the_same_dropout():
    model = mlp(depth=3, extra=lambda _: nn.Dropout(0.3))
    _slope_matches_gradient(model, torch.randn(30, 8), lambda: oomguard(micro_batch=7))
    assert events()[0].plan == "split"


def test_pieces_get_different_masks_and_backward_leaves_the_stream_alone():
    model = nn.Sequential(nn.Linear(1, 64), nn.Dropout())
    with oomguard(micro_batch=1):
        out = model(torch.ones(4, 1))
        state = torch.get_rng_state()
        out.sum().backward()
    assert len(out.unique(dim=0)) == 4
    assert torch.equal(torch.get_rng_state(), state)


def test_recompute_gives_the_very_draws_of_the_unguarded_step():
    class Noisy(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm, self.generator = nn.BatchNorm1d(width), torch.Generator().manual_seed(3)

        def forward(self, x):
            noise = torch.rand(x.shape[1], generator=self.generator)
            return F.dropout(self.norm(x), 0.2) * noise * random.uniform(1, 2)

    def make():
        random.seed(0)
        model, x = mlp(depth=12, extra=Noisy), torch.randn(256, 8)

        def body():
            model(x).square().mean().backward()
            return torch.rand(2), random.random(), model[2].generator.get_state()

        return Step([model], body)

    found, expected = squeezed(make, 0.5)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan == "recompute"


@pytest.mark.parametrize("extra", [None, nn.BatchNorm1d])
def test_backward_runs_the_model_again_under_its_autocast(extra):
    def make():
        model, x = mlp(depth=12, extra=extra).float(), torch.randn(256, 8).float()

        def body():
            with torch.autocast("cpu", torch.bfloat16):
                out = model(x)
            out.float().square().mean().backward()
            return out.dtype == torch.bfloat16

        return Step([model], body)

    found, expected = squeezed(make, 0.5, exact=True)
    assert found.outcome["returned"]
    for name, gradient in expected.outcome["grads 0"].items():
        assert (found.outcome["grads 0"][name] - gradient).norm() <= 0.03 * gradient.norm()


@pytest.mark.parametrize(("extra", "plan"), [(None, "split"), (nn.BatchNorm1d, "recompute")])
def test_a_cast_that_autocast_has_cached_is_no_difference(extra, plan):
    def make():
        net, x = mlp(depth=12, extra=extra).float(), torch.randn(256, 8).float()
        net[-3 - bool(extra)] = net[1]
        net.forward = torch.autocast("cpu", torch.bfloat16)(net.forward)
        return Step([net], lambda: net(x).float().square().mean().backward())

    found, expected = (each.outcome["grads 0"]["1.weight"] for each in squeezed(make, 0.6))
    assert (found - expected).norm() < 0.03 * expected.norm() and events()[0].plan == plan


def test_backward_runs_the_model_again_under_its_default_device_and_dtype():
    def note(*_):
        spy.note((str(torch.empty(0).dtype), str(torch.empty(0).device)))

    model, spy, x = mlp(depth=1), Spy(), torch.randn(8, 8)
    model.register_forward_pre_hook(note)
    with oomguard(micro_batch=4):
        with torch.device("meta"):
            loss = model(x).sum()
        torch.set_default_dtype(torch.float32)
        spy.take()
        loss.backward()
    assert spy.take() == [("torch.float64", "meta")] and torch.get_default_dtype() == torch.float32


def test_batch_norm_per_piece_warns_once_and_blames_the_users_line():
    model, x = mlp(depth=2, extra=nn.BatchNorm1d), torch.randn(16, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            with oomguard(micro_batch=4):
                model(x).sum().backward()
    assert [(w.category, w.filename) for w in caught] == [(ApproximateStepWarning, __file__)]
    assert "BatchNorm" in str(caught[0].message)
    assert [(event.exact, event.micro_batch) for event in events()] == [(False, 4)]


def test_batch_norm_per_piece_is_classic_accumulation_with_one_update_of_the_statistics():
    x = torch.randn(16, 8)
    guarded, by_hand, whole = (build(lambda: mlp(depth=2, extra=nn.BatchNorm1d)) for _ in range(3))
    with pytest.warns(ApproximateStepWarning), oomguard(micro_batch=4):
        guarded(x).square().sum().backward()
    for piece in x.split(4):
        by_hand(piece).square().sum().backward()
    whole(x)
    assert_same([p.grad for p in guarded.parameters()], [p.grad for p in by_hand.parameters()])
    assert guarded[2].num_batches_tracked == 1
    assert_same(guarded[2].running_mean, whole[2].running_mean)


def test_batch_norm_is_offloaded_before_it_is_split_and_the_quicker_way_is_named():
    def make():
        step = ZOO["batch_norm"]()
        return Step(step.modules, lambda: [step.body() for _ in range(2)])

    found, expected = squeezed(make, 0.2)
    assert_same(found.outcome, expected.outcome)
    (told,) = [event.message for event in events() if "offload" in event.plan]
    assert "micro_batch=32 would be quicker, but approximate" in told


def test_batch_norm_is_split_when_no_exact_plan_fits():
    expected, guard = measure(ZOO["batch_norm"]), lambda: oomguard(host_memory=0)
    with pytest.warns(ApproximateStepWarning):
        found = measure(ZOO["batch_norm"], guard, lambda: room(expected.room(0.15)))
    assert found.refusals >= 2
    assert (events()[0].plan, events()[0].exact) == ("split+recompute", False)


def test_exact_outranks_micro_batch():
    found = measure(ZOO["batch_norm"], lambda: oomguard(exact=True, micro_batch=4))
    assert_same(found.outcome, measure(ZOO["batch_norm"]).outcome, tolerance=0)
    assert "micro_batch is ignored" in events()[0].message


def test_a_model_that_changes_behind_our_back_is_refused():
    model = mlp(depth=2)
    with pytest.raises(OOMGuardError, match="another result"), oomguard(micro_batch=4):
        out = model(torch.randn(16, 8))
        ctypes.memset(model[0].weight.data_ptr(), 0, 256)
        out.sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("plan", ["split", "recompute", "overflow"])
def test_autograd_still_catches_an_edited_saved_tensor(plan):
    name = "plain" if plan == "split" else "batch_norm"
    size = measure(ZOO[name]).room(0.97 if plan == "overflow" else 0.6)
    model, x = build(ZOO[name]).modules[0], torch.randn(256, 8)
    with room(size), pytest.raises(RuntimeError, match="modified by an inplace"), oomguard():
        out = model(x)
        x.add_(1)
        out.square().mean().backward()
    assert events()[0].plan == plan


@pytest.mark.parametrize(
    "count",
    [lambda h: torch.ones(len(h)).sum(), lambda h: torch.ones(4).expand(h.shape).sum(0)],
    ids=["one count", "a count for each column"],
)
def test_a_sum_over_a_count_that_is_made_from_the_batchs_size(count):
    class Mean(nn.Linear):
        def forward(self, x):
            return (hidden := super().forward(x)).sum(0) / count(hidden)

    def make():
        model, x = Mean(8, 4), torch.randn(12, 8)
        return Step([model], lambda: model(x).square().sum().backward())

    assert_same(measure(make, lambda: oomguard(micro_batch=4)).outcome, measure(make).outcome)
