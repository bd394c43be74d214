"""The check before a split, on a card: it fires no assert, and rounding does not sway it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import events, oomguard

from cards import error, gradients, held_and, plans, refusing
from parts import Step, mlp

N = 12


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = mlp(depth=1, outputs=8), mlp(depth=1), between
        self.table = nn.Parameter(torch.randn(20, 8))

    def forward(self, x, *rest):
        return self.last(self.between(self, self.first(x), *rest) + self.table[0])


def step(between, make_rest=tuple, dtype=torch.float32, autocast=None):
    def make():
        model, x, rest = Net(between).to(dtype), torch.randn(N, 8, dtype=dtype), make_rest()

        def body():
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                out = model(x, *rest)
            out.to(dtype).square().sum().backward()

        return Step([model], body)

    return make


def in_pieces():
    return oomguard(micro_batch=4, exact=True, batch_dim=0)


def _bags(model, h, words, offsets):
    return h + F.embedding_bag(words, model.table, offsets)


def _asserted(model, h, counts):
    torch._assert_async(counts.sum() == len(h))
    return h


WRONG_CUTS = {
    "offsets of bags": (_bags, lambda: (torch.arange(3 * N) % 20, 3 * torch.arange(N))),
    "as many words as bags": (_bags, lambda: (torch.arange(N), torch.arange(N) // 2 * 2)),
    "masked_scatter": (
        lambda model, h, mask, values: h.masked_scatter(mask[:, None], values),
        lambda: (torch.arange(N) < 6, torch.randn(N, 4)),
    ),
    "an index that turns negative": (
        lambda model, h, back: h.index_select(0, len(h) - 1 - back),
        lambda: (torch.arange(N).roll(-5),),
    ),
    "a gather that turns negative": (
        lambda model, h, back: h.gather(0, (len(h) - 1 - back)[:, None].expand_as(h)),
        lambda: (torch.arange(N).roll(-5),),
    ),
    "classes": (
        lambda model, h, partners: (
            h * F.cross_entropy(h @ h.T, partners, reduction="none")[:, None]
        ),
        lambda: (torch.arange(N).flip(0),),
    ),
    "probabilities": (
        lambda model, h: h * F.binary_cross_entropy(*[torch.full_like(h, N / len(h) / 2)] * 2),
        tuple,
    ),
    "repeats": (
        lambda model, h, counts: h.repeat_interleave(counts, 0, output_size=len(h)),
        lambda: (2 * (torch.arange(N) % 2),),
    ),
    "an assert of its own": (_asserted, lambda: (torch.arange(N) // 6 * 2,)),
    "an operator that is not known to be safe": (
        lambda model, h, lengths: h + torch.segment_reduce(h, "sum", lengths=lengths, unsafe=True),
        lambda: (torch.arange(N) % 2 * 2,),
    ),
}


@pytest.mark.parametrize("name", WRONG_CUTS)
def test_a_wrong_cut_reaches_no_kernel_that_trusts_it(name):
    make = step(*WRONG_CUTS[name])
    assert error(gradients(make, in_pieces), gradients(make)) < 1e-5
    torch.cuda.synchronize()  # raises if an assert has fired


def test_no_piece_is_handed_to_a_kernel_from_outside_pytorch():
    launched = []

    def launch(model, h, starts):
        launched.append((starts.data_ptr(), len(h))[1])
        return h

    gradients(step(launch, lambda: (torch.arange(N),)), in_pieces)
    assert launched == [N] and "code outside PyTorch" in events()[0].message


@torch.library.custom_op("oomguard_tests::pick", mutates_args=())
def _pick(x: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    return x.clone() if rows is None else x[rows]


@pytest.mark.parametrize("rows", [None, range(N - 1, -1, -1)])
def test_a_librarys_operator_is_never_given_a_piece(rows):
    model, x = Net(lambda model, h, rows: _pick(h, rows)), torch.randn(N, 8)
    with torch.no_grad(), in_pieces():
        model(x, rows and torch.tensor(rows))
    torch.cuda.synchronize()
    assert plans() == {"whole"}


def test_indices_that_suit_every_piece_are_no_obstacle():
    make = step(_words_in_rows, lambda: (torch.randint(20, (N, 3)),))
    assert error(gradients(make, in_pieces), gradients(make)) < 1e-5 and plans() == {"split"}


def _words_in_rows(model, h, words):
    picked = h.gather(1, words % 8).sum(1, keepdim=True) + model.table[words[:, 0] - 20]
    return picked + F.embedding(words, model.table).mean(1)


def _convolved(h):
    return F.conv1d(h[:, None], torch.ones(1, 1, 1, dtype=h.dtype))[:, 0]


@pytest.mark.parametrize(
    ("dtype", "autocast", "layer", "weight"),
    [
        (torch.float64, None, torch.clone, 1e-6),
        (torch.float64, None, _convolved, 1e-6),
        (torch.float32, None, torch.clone, 1e-2),
        (torch.float32, None, _convolved, 1e-2),  # in TF32
        (torch.float32, torch.float16, torch.clone, 1e-2),
        (torch.float32, torch.bfloat16, torch.clone, 3e-2),
    ],
)
def test_samples_that_mix_weakly_are_not_split(dtype, autocast, layer, weight):
    mixing = step(lambda model, h: layer(h) + weight * h.roll(1, 0), dtype=dtype, autocast=autocast)
    assert torch.equal(gradients(mixing, in_pieces), gradients(mixing))
    assert "affect each other" in events()[0].message
    gradients(
        step(lambda model, h: layer(h) + weight * h, dtype=dtype, autocast=autocast), in_pieces
    )
    assert "split" in plans()


class _RoundsBySize(nn.Linear):
    """Adds up in another order for another size of batch, as a card's kernels do."""

    def forward(self, x):
        edge = 4 + 4 * (len(x) % 7)
        parts = F.linear(x[..., :edge], self.weight[:, :edge])
        return parts + F.linear(x[..., edge:], self.weight[:, edge:], self.bias)


class _Centred(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(0))


class _Averaged(_Centred):
    backward = staticmethod(lambda ctx, gradient: gradient / len(gradient))


class Deep(nn.Sequential):
    """Rounding alone moves its gradients by a third."""

    def __init__(self, between, own_loss):
        super().__init__(*(_RoundsBySize(64, 64) for _ in range(12)))
        self.between, self.own_loss = between, own_loss
        for layer in self:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x, labels):
        for index, layer in enumerate(self):
            x = layer(self.between(x) if index == 6 else x).relu()
        return F.cross_entropy(x.mT, labels) if self.own_loss else x


def verdict_on(model, dtype=torch.bfloat16):
    labels = torch.randint(64, (N, 16)).masked_fill(torch.rand(N, 16) < 0.3, -100)
    with in_pieces(), torch.autocast("cuda", dtype):
        model(torch.randn(N, 16, 64, requires_grad=True), labels).sum().backward()
    return events()[-1].message


@pytest.mark.parametrize("own_loss", [False, True])
def test_the_verdict_on_a_deep_model_in_bfloat16_is_not_left_to_chance(own_loss):
    verdicts = {verdict_on(Deep(torch.clone, own_loss)) for _ in range(5)}
    assert verdicts == {"running 12 samples as 3 x 4 (exact)."}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("function", [_Centred, _Averaged])
def test_mixing_in_the_gradients_is_not_taken_for_rounding(function, dtype):
    assert "a backward of its own" in verdict_on(Deep(function.apply, False), dtype)


def test_samples_that_spill_during_the_check_are_still_followed():
    class Mixing(nn.Sequential):
        def forward(self, x):
            return x, super().forward(x).softmax(0)

    model, x = Mixing(*(nn.Linear(256, 256) for _ in range(3))), torch.randn(N, 2**12, 256)
    with torch.no_grad():
        expected = model(x)[1].cpu()
        with refusing(held_and(0)), in_pieces():
            found = model(x)[1].cpu()
    assert "affect each other" in events()[0].message and "overflow" in "+".join(plans())
    assert error(found, expected) < 1e-5
