"""No sample is dropped, and gradients accumulated earlier survive."""

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, oomguard

import smallcard
from parts import assert_same, mlp, sizes_seen_by


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 5, 7, 13, 31])
@pytest.mark.parametrize("micro_batch", [1, 2, 5])
def test_every_sample_is_run_once_and_in_order(samples, micro_batch):
    model, x = mlp(depth=1), torch.randn(samples, 8)
    expected = model(x)
    gradients = torch.autograd.grad(expected.logsumexp(0).sum(), list(model.parameters()))
    spy = sizes_seen_by(model)
    with oomguard(micro_batch=micro_batch):
        model(x)
        spy.take()
        out, sizes = model(x), spy.take()
        assert sum(sizes) == samples and max(sizes) <= micro_batch
        out.logsumexp(0).sum().backward()
    assert_same((out, [p.grad for p in model.parameters()]), (expected, list(gradients)))


def test_earlier_gradients_and_statistics_survive_a_step_that_is_given_up(no_fallback):
    model, x = mlp(extra=nn.BatchNorm1d), torch.randn(64, 8)
    model(x).square().mean().backward()
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(OOMGuardError, match="Earlier gradients are intact"):  # noqa: SIM117
        with smallcard.fail_always(after=20), oomguard():
            model(x)
    assert_same([parameter.grad for parameter in model.parameters()], gradients, tolerance=0)
    assert_same(dict(model.state_dict()), state, tolerance=0)


def test_a_weight_that_the_forward_does_not_use_gets_no_gradient():
    model = mlp(depth=1)
    model.unused = nn.Parameter(torch.ones(3))
    with oomguard(micro_batch=2):
        model(torch.randn(6, 8)).sum().backward()
    assert model.unused.grad is None and model[0].weight.grad is not None
