import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from oomguard import OOMGuardError, events, oomguard

from harness import measure, room
from parts import Step, assert_same, build, mlp
from sampling import in_turn

needs_stance = pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="PyTorch 2.5")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=in_turn)]
WAYS = ["torch.compile(model)", "model.compile()", "blocks"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiled(way, backend, extra=None):
    def make():
        model = run = mlp(depth=8, extra=extra)
        if way == "model.compile()":
            # PyTorch skips the frames of its own modules unless one of the user's calls them.
            model = run = Wraps(model)
            model.compile(backend=backend, fullgraph=True)
        elif way == "blocks":
            size = 4 if extra is None else 6
            inner = (
                Wraps(nn.Sequential(*list(model)[i : i + size]))
                for i in range(1, len(model) - 1, size)
            )
            blocks = (torch.compile(block, backend=backend, fullgraph=True) for block in inner)
            run = nn.Sequential(model[0], *blocks, model[-1])
        else:
            run = torch.compile(model, backend=backend, fullgraph=True)
        x = torch.randn(256, 8)
        return Step([model], lambda: run(x).square().mean().backward())

    return make


class Wraps(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("way", WAYS)
def test_no_graph_break_and_no_recompilation_when_nothing_fails(way):
    expected = measure(compiled(way, "aot_eager"))
    graphs = counters["stats"]["unique_graphs"]
    found = measure(compiled(way, "aot_eager"), oomguard)
    assert_same(found.outcome, expected.outcome, tolerance=0)
    step = build(compiled(way, "aot_eager"))
    for _ in range(60):
        with oomguard():
            step.body()
    assert counters["stats"]["unique_graphs"] == graphs > 0 and not counters["graph_break"]


@needs_stance
@pytest.mark.parametrize(("extra", "plan"), [(None, "split"), (nn.BatchNorm1d, "recompute")])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_forward_that_does_not_fit_is_recovered(way, backend, extra, plan):
    make = compiled(way, backend, extra)
    measure(make)
    expected, graphs = measure(make), counters["stats"]["unique_graphs"]
    found = measure(make, lambda: oomguard(exact=True), lambda: room(expected.room(0.55)))
    assert_same(found.outcome, expected.outcome)
    assert found.refusals > 0 and any(event.plan.startswith(plan) for event in events())
    assert counters["stats"]["unique_graphs"] == graphs


@needs_stance
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_backward_that_does_not_fit_spills(backend):
    make = compiled(WAYS[0], backend)
    measure(make)
    expected = measure(make)
    found = measure(make, oomguard, lambda: room(expected.peak - 100))
    assert_same(found.outcome, expected.outcome, 0)
    assert found.refusals and (events()[0].where, events()[0].plan) == ("backward", "overflow")


@needs_stance
@pytest.mark.parametrize("backend", BACKENDS)
def test_with_no_fallback_it_is_refused_once_with_advice(backend, no_fallback):
    make = compiled(WAYS[0], backend)
    measure(make)
    expected, step = measure(make), build(make)
    with room(expected.peak - 100):
        with pytest.raises(OOMGuardError, match="(?s)backward does not.*micro_batch"), oomguard():
            step.body()
        with oomguard():
            step.modules[0].zero_grad()
            step.body()
    assert_same(step.outcome(None), expected.outcome)
