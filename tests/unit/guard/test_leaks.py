"""Memory that piles up is named, with its size per step and the line that makes it."""

import gc
import inspect
import random

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard
from oomguard._diagnosis.growth import Growth
from oomguard.testing import memory_limit

from parts import mlp

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="rehearses on the CPU")


@pytest.fixture(autouse=True)
def no_collections():
    """So that it shows if the guard's own report keeps a tensor in a cycle."""
    gc.disable()
    yield
    gc.enable()


def line_of(thing, text):
    lines, first = inspect.getsourcelines(thing)
    return (
        f"made at test_leaks.py:{first + next(i for i, each in enumerate(lines) if text in each)}."
    )


def train(steps, keep=lambda out: None, samples=lambda step: 64, model=None):
    model = model or mlp(depth=1, outputs=64)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        with oomguard():
            optimizer.zero_grad()
            out = model(torch.randn(samples(step), 8))
            keep(out)
            out.square().mean().backward()
            optimizer.step()


def warnings():
    return [event for event in events() if event.kind == "growing"]


def test_stored_outputs_are_reported_with_their_rate_before_they_are_fatal(no_fallback):
    stored = []
    with pytest.raises(OOMGuardError) as caught, memory_limit("4MiB"):
        train(200, lambda out: stored.append(out.detach()))
    (warning,) = warnings()
    assert "by 32.00 KiB a step" in warning.message and events()[-1].step > warning.step + 50
    assert line_of(train, "out = ") in warning.message
    assert "loss.item()" in str(caught.value).splitlines()[3]
    stored.clear()
    with memory_limit("4MiB"):
        train(200, lambda out: stored.append(out.mean().item()))


@pytest.mark.parametrize("steps_that_fit", [3, 4, 6, 12])
def test_a_leak_that_fills_the_card_in_a_few_steps(steps_that_fit, no_fallback):
    def keep(out):
        stored.append(out.detach().repeat(32, 1))

    stored = []
    with pytest.raises(OOMGuardError) as caught, memory_limit(f"{steps_that_fit + 0.5}MiB"):
        train(20, keep)
    text = str(caught.value)
    assert len(stored) == steps_that_fit and "what earlier steps left" in text.splitlines()[2]
    assert "grew by 1.00 MiB a step" in text and line_of(keep, "repeat") in text
    assert len(warnings()) == 1


def test_a_pile_that_is_joined_anew_in_each_step(no_fallback):
    def evaluate():
        model, found = mlp(depth=1, outputs=512), torch.zeros(0, 512)
        for _ in range(20):
            logits = model(torch.randn(64, 8))
            found = torch.cat([found, logits])

    with pytest.raises(OOMGuardError) as caught, memory_limit("4MiB"), oomguard(), torch.no_grad():
        evaluate()
    assert "256.00 KiB a step" in str(caught.value) and line_of(evaluate, "cat") in str(
        caught.value
    )


def test_a_pile_that_spills_is_named_too():
    def keep(out):
        stored.append(out.detach().repeat(32, 1))

    stored = []
    with memory_limit("3.5MiB"):
        train(12, keep)
    (warning,) = warnings()
    assert "1.00 MiB a step, and is filling the host" in warning.message
    assert line_of(keep, "repeat") in warning.message


def test_features_that_a_hook_keeps(no_fallback):
    def hook(module, args, out):
        stored.append(out.detach().repeat(8, 1))

    stored, model = [], mlp(depth=1, outputs=64)
    model[1].register_forward_hook(hook)
    with pytest.raises(OOMGuardError) as caught, memory_limit("2MiB"):
        train(40, model=model)
    assert line_of(hook, "repeat") in str(caught.value)


@pytest.mark.parametrize(
    "samples", [lambda step: random.randrange(8, 400), lambda step: 8 + 2 * step]
)
def test_optimizer_state_and_varying_batches_raise_no_alarm(samples):
    random.seed(0)
    with memory_limit("4MiB"):
        train(200, samples=samples)
    assert events() == []


@pytest.mark.parametrize("sizes", [[64, 64, 64, 9000], [64, 9000], [400, 900, 1400, 1900, 9000]])
def test_one_large_batch_is_no_leak(sizes, no_fallback):
    with pytest.raises(OOMGuardError) as caught, memory_limit("5MiB"):
        train(len(sizes), samples=sizes.__getitem__)
    assert "activations" in str(caught.value).splitlines()[2]
    assert "grew" not in str(caught.value) and not warnings()


def test_a_short_loop_that_keeps_its_results_and_fits_is_left_in_peace():
    model = nn.Linear(8, 512)
    with memory_limit("8MiB"), oomguard(), torch.no_grad():
        kept = [model(torch.randn(64, 8)) for _ in range(12)]
    assert len(kept) == 12 and events() == []


@pytest.mark.parametrize(("leak", "every"), [(0, 1), (2**20, 1), (50 * 2**20, 50)])
def test_a_slow_leak_shows_through_noise(leak, every):
    growth, noise, room, found = Growth(), random.Random(0), 8 * 2**30, []
    for step in range(8000):
        held = 2**28 + leak * (step // every) + noise.randrange(200 * 2**20)
        growth.add(step, held, 100)
        if growth.is_leak(room, room - held):
            found.append((step, growth.per_step))
    assert bool(found) == bool(leak)
    assert not found or (found[0][0] < 2000 and 2**19 < found[0][1] < 2**21)


def test_predictions_that_pile_up_after_a_call_that_has_set_the_model_up():
    model = nn.Linear(8, 512)
    with memory_limit("2MiB"), oomguard():
        model(torch.zeros(1, 8))
        with torch.no_grad():
            kept = [model(torch.randn(64, 8)) for _ in range(16)]
    assert len(kept) == 16 and "256.00 KiB a step" in warnings()[0].message


def advice():
    return " ".join(event.message for event in events() if event.kind in ("planned", "growing"))


@pytest.mark.parametrize("cured", [False, True])
def test_validation_that_keeps_its_graphs_is_told_of_no_grad(cured):
    def validate():
        model, total = mlp(width=64).eval(), 0
        for _ in range(20):
            total += model(torch.randn(128, 8)).square().mean()

    with memory_limit("4MiB"), oomguard(), torch.set_grad_enabled(not cured):
        validate()
    assert events() == [] if cured else advice().count("no_grad") == 1
    assert cured or line_of(validate, "total +=") in advice()


@pytest.mark.parametrize("cured", [False, True])
def test_one_graph_across_all_time_steps_is_told_of_detach_and_is_no_leak(cured):
    def run():
        cell = nn.GRUCell(8, 64)
        for _ in range(3):
            hidden = None
            for time in range(1, 41):
                hidden = cell(torch.randn(32, 8), hidden)
                if time % (5 if cured else 40) == 0:
                    hidden.sum().backward()
                    hidden = hidden.detach()

    with memory_limit("2MiB"), oomguard():
        run()
    assert events() == [] if cured else advice().count("detach()") == 1
    assert not warnings() and (cured or line_of(run, "= cell(") in advice())


@pytest.mark.parametrize("cured", [False, True])
def test_a_checkpoint_that_is_kept_after_loading(cured):
    with memory_limit("7MiB"), oomguard():
        model = mlp(width=256, depth=4)
        checkpoint = {name: each.clone() for name, each in model.state_dict().items()}
        model.load_state_dict(checkpoint)
        if cured:
            del checkpoint
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(256, 8)).sum().backward()
    assert events() == [] if cured else advice().count("a second copy of the weights") == 1


def test_the_history_of_lbfgs_is_no_leak():
    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :4].sin()).square().mean()).backward()
        return loss

    with memory_limit("3MiB"), oomguard():
        model, x = mlp(depth=2), torch.randn(64, 8)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2, history_size=50)
        for _ in range(40):
            optimizer.step(closure)
    assert len(optimizer.state[model[0].weight]["old_dirs"]) > 20 and events() == []


def test_an_inner_loop_that_grows_and_lets_go_is_no_leak():
    model = mlp(depth=1, outputs=64)
    optimizer = torch.optim.SGD(model.parameters())
    with memory_limit("3MiB"), oomguard():
        for _ in range(4):
            sum(model(torch.randn(64, 8)).square().mean() for _ in range(36)).backward()
            optimizer.step()
    assert events() == []
