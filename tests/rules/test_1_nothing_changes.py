"""When nothing runs out of memory, nothing changes."""

import random

import pytest
import torch
from torch import nn

from oomguard import events, oomguard

from harness import measure
from parts import Step, assert_same, mlp
from zoo import ZOO


@pytest.mark.parametrize("name", ZOO)
def test_bits_and_peak_are_those_of_the_unguarded_step(name):
    expected, found = measure(ZOO[name]), measure(ZOO[name], oomguard)
    assert_same(found.outcome, expected.outcome, tolerance=0)
    assert events() == []
    if name == "packed_sequences" and found.peak > 1.02 * expected.peak:
        pytest.xfail("under a dispatch mode, autograd sums a tensor's gradients out of place")
    assert found.peak <= 1.02 * expected.peak


def test_a_run_with_dropout_keeps_its_bits_and_random_streams():
    def train(guard):
        torch.manual_seed(0)
        random.seed(0)
        model = mlp(depth=2, extra=lambda width: nn.Sequential(nn.BatchNorm1d(width), nn.Dropout()))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(60):
            with guard():
                optimizer.zero_grad()
                model(torch.randn(8, 8) * random.random()).square().mean().backward()
                optimizer.step()
        return model.state_dict(), torch.rand(3), random.random()

    assert_same(train(oomguard), train(torch.enable_grad), tolerance=0)


def test_the_transformer_fast_path_stays_on():
    def make():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(4, 6, 16)
        padding = torch.arange(6) >= torch.tensor([6, 3, 4, 5])[:, None]
        return Step([model], torch.no_grad()(lambda: model(x, src_key_padding_mask=padding)))

    found = measure(make, oomguard).outcome
    assert_same(found, measure(make).outcome, tolerance=0)
    assert not found["returned"][1, 3:].any()  # only the fast path zeroes the padding


def test_a_model_still_fills_the_list_that_it_is_given():
    class Filler(nn.Linear):
        def forward(self, x, found):
            found.append(super().forward(x))
            return found[0]

    found = []
    with oomguard():
        out = Filler(2, 2)(torch.ones(3, 2), found)
    assert len(found) == 1 and found[0] is out
