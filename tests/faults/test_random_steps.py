"""A seeded property test: a random model on a random batch, on a random card."""

import random
import warnings

import pytest
import torch
from torch import nn

from oomguard import ApproximateStepWarning, OOMGuardError, oomguard

from harness import measure, room
from parts import Step, assert_same
from sampling import sample

WIDTH = 12


class Apply(nn.Module):
    def __init__(self, function, *inner):
        super().__init__()
        self.function, self.inner = function, nn.Sequential(*inner)

    def forward(self, x):
        return self.function(x, self.inner)


def _layer(draw, depth):
    def inner():
        return [nn.Linear(WIDTH, WIDTH), *(_layer(draw, depth + 1) for _ in range(2))]

    simple = [
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()),
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(inplace=True)),
        lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
        lambda: nn.LayerNorm(WIDTH),
        nn.Tanh,
        nn.Identity,
    ]
    nested = [
        lambda: Apply(lambda x, f: x + f(x), *inner()),
        lambda: Apply(lambda x, f: f(x) * f(x.flip(-1)).sigmoid(), *inner()),
    ]
    rare = [
        lambda: Apply(lambda x, f: f(x.flatten(0, 1)).view_as(x), nn.BatchNorm1d(WIDTH)),
        lambda: Apply(lambda x, f: x + x.roll(1, 0)),
        lambda: Apply(lambda x, f: x + x.roll(1, 1)),
        lambda: Apply(lambda x, f: x / x.abs().max()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ]
    return draw.choice(rare if draw.random() < 0.06 else simple + nested * (depth < 2))()


PACKINGS = [
    (lambda x, gate: (x, gate), lambda batch: batch),
    (lambda x, gate: {"x": x, "more": [gate, None]}, lambda batch: (batch["x"], batch["more"][0])),
    (lambda x, gate: [x.transpose(0, 1), gate], lambda batch: (batch[0].transpose(0, 1), batch[1])),
    (lambda x, gate: (list(x), gate, "text"), lambda batch: (torch.stack(batch[0]), batch[1])),
]


def _random_step(seed):
    draw = random.Random(seed)
    samples, length = draw.choice([1, 2, 3, 7, 12, 16, 29]), draw.choice([12, 16, 40])
    pack, unpack = draw.choice(PACKINGS)
    layers = [nn.Linear(WIDTH, WIDTH), *(_layer(draw, 0) for _ in range(draw.randrange(6, 12)))]
    model = Apply(lambda batch, f: f(torch.mul(*unpack(batch))), *layers)
    x = torch.randn(samples, length, WIDTH, requires_grad=draw.random() < 0.3)
    batch = pack(x, torch.rand(draw.choice([(samples, 1, 1), (WIDTH,), ()])))

    def body():
        for _ in range(2):
            model(batch).logsumexp(0).mean().backward()

    return Step([model], body, [x] if x.requires_grad and x.is_leaf else [])


@pytest.mark.parametrize("seeds", sample([range(n, n + 15) for n in range(0, 60, 15)], 2), ids=str)
def test_exact_or_warned_or_refused(seeds):
    exact = 0
    for seed in seeds:
        expected = measure(lambda seed=seed: _random_step(seed))
        size = expected.room(random.Random(seed).uniform(0.35, 0.95))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ApproximateStepWarning)
            try:
                found = measure(
                    lambda seed=seed: _random_step(seed), oomguard, lambda size=size: room(size)
                )
            except OOMGuardError:
                continue
        if not any(warning.category is ApproximateStepWarning for warning in caught):
            assert_same(found.outcome, expected.outcome)
            exact += found.refusals > 0
    assert exact >= 12
