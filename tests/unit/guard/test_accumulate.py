import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oomguard import ApproximateStepWarning, OOMGuardError, accumulate, events, in_pieces, oomguard

import smallcard
from harness import measure, room
from parts import Step, assert_same, mlp, sizes_seen_by
from sampling import sample
from zoo import ZOO


def plainly(loss_fn, *batch, scaler=None, weight=None, **options):
    loss = loss_fn(*batch)
    (scaler.scale(loss) if scaler else loss).backward()
    return loss.detach()


def samples(run, extra=None, **options):
    model, x, y = mlp(depth=12, extra=extra), torch.randn(251, 8), torch.randint(4, (251,))
    return Step([model], lambda: run(lambda x, y: F.cross_entropy(model(x), y), x, y, **options))


def over_earlier_gradients(run, **options):
    step = samples(run, **options)
    for parameter in step.modules[0].parameters():
        parameter.grad = torch.randn_like(parameter)
    return step


def tokens(run, **options):
    model, x, y = mlp(), torch.randn(24, 16, 8), torch.randint(4, (24, 16))
    y[torch.rand(24, 16) < torch.rand(24, 1)] = -100
    y[6:12] = y[18:] = -100

    def loss(batch):
        return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())

    def labelled(batch):
        return (batch["y"] != -100).sum()

    return Step([model], lambda: run(loss, {"x": x, "y": y}, weight=labelled, **options))


def wide_loss(run, **options):
    model, x = mlp(depth=1), torch.randn(256, 8)
    return Step([model], lambda: run(lambda x: model(x).repeat(1, 256).sin().mean(), x, **options))


def with_scaler(run, **options):
    return samples(run, scaler=torch.amp.GradScaler("cpu", init_scale=4.0), **options)


def batch_from_an_encoder(run, **options):
    encoder, head, x = nn.Linear(8, 8), mlp(depth=12), torch.randn(256, 8)
    return Step(
        [encoder, head], lambda: run(lambda h: head(h).square().mean(), encoder(x), **options)
    )


def sequence_first(run, **options):
    model, x, y = mlp(), torch.randn(6, 48, 8), torch.randint(4, (48,))

    def loss(x, y):
        return F.cross_entropy(model(x).mean(0), y)

    return Step([model], lambda: run(loss, x, y, batch_dim=1, **options))


def targets_that_cannot_be_cut(run, **options):
    model, x, boxes = mlp(), torch.randn(256, 8), torch.randint(256, (300,))
    return Step([model], lambda: run(lambda x, b: model(x)[b].square().mean(), x, boxes, **options))


CASES = [
    *(samples, over_earlier_gradients, tokens, wide_loss, with_scaler, batch_from_an_encoder),
    *(sequence_first, targets_that_cannot_be_cut),
]


@pytest.mark.parametrize("share", [0.9, 0.5])
@pytest.mark.parametrize("case", CASES)
def test_exact_in_less_memory(case, share):
    expected = measure(lambda: case(plainly))
    found = measure(lambda: case(accumulate), card_state=lambda: room(expected.room(share)))
    assert found.refusals > 0
    assert_same(found.outcome, expected.outcome)
    assert "failed" not in {event.kind for event in events()}


@pytest.mark.parametrize("case", CASES)
def test_exact_in_forced_uneven_pieces(case):
    found = measure(lambda: case(accumulate, micro_batch=5))
    assert_same(found.outcome, measure(lambda: case(plainly)).outcome)
    assert events()[0].micro_batch == 5


@pytest.mark.parametrize("case", CASES)
def test_identical_when_it_fits(case):
    found, expected = measure(lambda: case(accumulate)), measure(lambda: case(plainly))
    assert_same(found.outcome, expected.outcome, tolerance=0)
    assert found.peak <= 1.02 * expected.peak


@pytest.mark.parametrize("case", [over_earlier_gradients, tokens])
def test_any_failed_allocation_leaves_it_exact(case):
    expected = measure(lambda: case(plainly))

    def make():
        return case(accumulate, micro_batch=128)

    for nth in sample(range(measure(make).allocations), 15):
        found = measure(make, card_state=lambda nth=nth: smallcard.fail_once(after=nth))
        assert found.refusals == 1
        assert_same(found.outcome, expected.outcome)


def test_a_batch_with_no_label_adds_nothing():
    model = mlp()
    loss = accumulate(lambda x: model(x).mean() / 0, torch.randn(4, 8), weight=lambda x: 0)
    assert loss == 0 and model[0].weight.grad is None


def test_batch_norm_is_recomputed_rather_than_cut():
    expected = measure(lambda: samples(plainly, nn.BatchNorm1d))
    found = measure(
        lambda: samples(accumulate, nn.BatchNorm1d), card_state=lambda: room(expected.room(0.5))
    )
    assert found.refusals > 0
    assert_same(found.outcome, expected.outcome)


def test_cutting_a_batch_norm_model_warns_unless_exact_forbids_it():
    with pytest.warns(ApproximateStepWarning, match="BatchNorm"):
        measure(lambda: samples(accumulate, nn.BatchNorm1d, micro_batch=64))
    found = measure(lambda: samples(accumulate, nn.BatchNorm1d, micro_batch=64, exact=True))
    assert_same(found.outcome, measure(lambda: samples(plainly, nn.BatchNorm1d)).outcome)


def test_what_one_model_taught_is_not_applied_to_another():
    expected = measure(lambda: samples(plainly))
    squeezed = samples(accumulate)
    with room(expected.room(0.4)):
        squeezed.body()
    assert_same(measure(lambda: samples(accumulate)).outcome, expected.outcome, tolerance=0)


def test_a_card_that_stays_full_ends_in_our_error(no_fallback):
    step = samples(accumulate)
    with pytest.raises(OOMGuardError, match="^CUDA out of memory"), smallcard.fail_always(after=4):
        step.body()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_fn": lambda x: x}, "one element"),
        ({"loss_fn": 3}, "loss_fn must be a function"),
        ({"weight": lambda x: -1}, "not negative"),
        ({"weight": lambda x: 1, "micro_batch": 2}, "must add up"),
        ({"scaler": 2.0}, "GradScaler"),
        ({"microbatch": 2}, "microbatch"),
    ],
)
def test_bad_arguments_fail_before_any_gradient(arguments, message):
    x = torch.randn(6, 2, requires_grad=True)
    with pytest.raises((TypeError, ValueError), match=message):
        accumulate(arguments.pop("loss_fn", torch.mean), x, **arguments)
    assert x.grad is None


def test_a_loss_fn_that_has_edited_its_batch_is_not_called_again():
    def make(run):
        model, x = mlp(depth=12), 255 * torch.rand(192, 8)
        return Step([model], lambda: run(lambda x: model(x.div_(255)).square().mean(), x))

    expected = measure(lambda: make(plainly))
    found = measure(lambda: make(accumulate), card_state=lambda: room(expected.room(0.5)))
    assert found.refusals > 0
    assert_same(found.outcome, expected.outcome)


def test_an_outer_guards_options_are_the_defaults():
    model, x = mlp(), torch.randn(8, 8)
    with oomguard(micro_batch=4):
        accumulate(lambda x: model(x).mean(), x)
        assert events()[-1].micro_batch == 4 and in_pieces(len, x) == [4, 4]
        assert in_pieces(len, x, micro_batch=None) == [8]


def test_each_piece_runs_once_when_the_size_is_known():
    model = mlp()
    spy = sizes_seen_by(model)
    for _ in range(2):
        spy.take()
        loss = accumulate(lambda x: model(x).mean(), torch.randn(10, 8), micro_batch=4)
    assert spy.take() == [3, 3, 4] and not loss.requires_grad


@pytest.mark.parametrize("count", [6, 7])
def test_batch_norm_is_never_given_a_single_sample(count):
    model = mlp(extra=nn.BatchNorm1d)
    spy = sizes_seen_by(model)
    with pytest.warns(ApproximateStepWarning):
        for _ in range(2):
            spy.take()
            accumulate(lambda x: model(x).square().mean(), torch.randn(count, 8), micro_batch=1)
    assert sorted(spy.take()[-3:]) == [2, 2, count - 4]


def test_a_model_that_cannot_be_checked_is_not_cut():
    def make(run, **options):
        model, x = ZOO["large_queue_in_a_buffer"]().modules[0], torch.randn(192, 8)
        model.run = lambda m, x: m.second(m.queue.add_(1)[0] * m.first(x).softmax(0))
        return Step([model], lambda: run(lambda x: model(x).square().mean(), x, **options))

    found = measure(lambda: make(accumulate, micro_batch=48))
    assert_same(found.outcome, measure(lambda: make(plainly)).outcome)


def _tokens(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def _contrastive(out, y):
    first, second = F.normalize(out[:, 0]), F.normalize(out[:, 1])
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(out)))


LOSSES = {  # and whether the batch is cut outside the loss
    "padded labels": (_tokens, True),
    "smoothed labels": (lambda out, y: _tokens(out, y, label_smoothing=0.1), True),
    "class weights": (lambda out, y: _tokens(out, y, weight=torch.arange(1.0, 5)), True),
    "a sum": (lambda out, y: _tokens(out, y, reduction="sum"), True),
    "a sum over the samples": (lambda out, y: _tokens(out, y, reduction="sum") / len(y), True),
    "a mean times the samples": (lambda out, y: out.square().mean() * len(y), True),
    "picked rows": (lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]), True),
    "a picked mean": (lambda out, y: out[y >= 0].square().mean(), True),
    "a masked mean": (lambda out, y: (out.sum(2) * (y >= 0)).sum() / ((y >= 0).sum() + 1), True),
    "the last token": (lambda out, y: out[torch.arange(len(y)), (y > 0).sum(1) % 16].mean(), True),
    "a mean and a constant": (lambda out, y: out.square().mean() + 3, True),
    "a sum and a constant": (lambda out, y: out.square().sum() + 3, False),
    "two kinds of mean": (lambda out, y: _tokens(out, y) + out.square().mean(), False),
    "one sample less": (lambda out, y: out.square().sum() / (len(out) - 1), False),
    "contrastive": (_contrastive, False),
    "labels by place": (lambda out, y: F.cross_entropy(out[:, 0], torch.arange(len(y)) % 4), False),
    "weights by place": (lambda out, y: out.mean((1, 2)) @ torch.linspace(0, 1, len(y)), False),
    "neighbours": (lambda out, y: (out[1:] - out[:-1]).square().mean(), False),
    "the hardest half": (lambda out, y: out.mean((1, 2)).topk(len(y) // 2).values.mean(), False),
    "dice": (lambda out, y: (out.sigmoid().sum(2) * y).sum() / out.sigmoid().sum(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_weights_of_the_pieces_are_found_and_any_other_loss_sees_the_whole_batch(name):
    def make(run):
        model, x, y = mlp(depth=2), torch.randn(24, 16, 8), torch.randint(4, (24, 16))
        y[torch.rand(24, 16) < torch.rand(24, 1) / 2] = y[6:12] = -100
        options = {"micro_batch": 6, "batch_dim": 0}
        return Step([model], lambda: run(lambda x, y: loss(model(x), y), x, y, **options))

    loss, is_cut = LOSSES[name]
    assert_same(measure(lambda: make(accumulate)).outcome, measure(lambda: make(plainly)).outcome)
    assert [(e.where, e.plan) for e in events()] == [
        ("accumulate" if is_cut else "forward", "split")
    ]


def test_an_explicit_weight_is_obeyed_where_the_loss_compares_samples():
    def loss(x):
        return _contrastive(model(x), None)

    model, x = mlp(depth=2), torch.randn(24, 2, 8)
    by_hand = sum(loss(piece) / 4 for piece in x.split(6))
    expected = torch.autograd.grad(by_hand, list(model.parameters()))
    assert_same(accumulate(loss, x, weight=len, micro_batch=6), by_hand.detach())
    assert_same(tuple(each.grad for each in model.parameters()), expected)
