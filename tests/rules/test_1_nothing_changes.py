"""When nothing runs out of memory, nothing changes."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from oomguard import events, oomguard, summary

from harness import measure, room
from parts import Step, assert_same, mlp
from zoo import ZOO
from zoo.published import GPT2, _language_model


@pytest.mark.parametrize("name", ZOO)
def test_bits_and_peak_are_those_of_the_unguarded_step(name):
    expected, found = measure(ZOO[name]), measure(ZOO[name], oomguard)
    assert_same(found.outcome, expected.outcome, tolerance=0)
    assert events() == []
    assert found.peak <= 1.02 * expected.peak


def _binary_cross_entropy():
    model, x, y = nn.Linear(8, 1024), torch.randn(1, 64, 8), torch.ones(1, 64, 1024)
    loss = partial(nn.functional.binary_cross_entropy_with_logits, reduction="none")
    return Step([model], lambda: loss(model(x), y).mean((1, 2)).sum().backward())


def _products():
    model, x = nn.Linear(8, 256), torch.randn(64, 8)
    return Step([model], lambda: (model(x).cumprod(1).sum() + model(x).prod(1).sum()).backward())


def _generation():
    model, batch = _language_model("GPT2", "LMHeadModel", **GPT2 | {"n_positions": 48})
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": True, "pad_token_id": 0}
    return Step([model], lambda: model.eval().generate(batch["input_ids"][:, :2], **options))


class _Remembers(nn.Linear):
    past = torch.zeros(0, 64)

    def forward(self, x):
        self.past = torch.cat([self.past, super().forward(x)])
        return (self.past * 2).sum(0)


def _a_cache_on_the_model():
    model, x = _Remembers(64, 64), torch.randn(64, 64)
    return Step([model], torch.no_grad()(lambda: sum(model(x) for _ in range(12))))


def _a_batch_that_the_forward_replaces():
    class Replaces(nn.Linear):
        def forward(self, batch, options):
            for _ in range(3):
                batch["x"] = super().forward(batch["x"])
            return batch["x"].sum()

    model = Replaces(64, 64)
    return Step([model], torch.no_grad()(lambda: model({"x": torch.ones(256, 64)}, object())))


@pytest.mark.parametrize(
    "make",
    [
        _binary_cross_entropy,
        _products,
        _generation,
        _a_cache_on_the_model,
        _a_batch_that_the_forward_replaces,
    ],
)
def test_formulas_and_caches_take_no_more_memory_from_the_first_step_on(make):
    expected, found = measure(make), measure(make, oomguard)
    assert_same(found.outcome, expected.outcome, tolerance=0)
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


def test_a_long_run_of_like_calls_is_counted_and_a_larger_one_is_still_recovered():
    model, small, large = mlp(), torch.randn(2, 8), torch.randn(4096, 8)
    with torch.no_grad():
        expected = model(small), model(large)
        with oomguard():
            assert all(torch.equal(model(small), expected[0]) for _ in range(100))
            assert (summary().steps, events()) == (100, [])
            with room(2**19):
                assert_same(model(large), expected[1])
    assert events()[0].plan == "split"
