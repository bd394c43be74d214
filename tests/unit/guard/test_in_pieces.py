from collections import UserDict, namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, in_pieces

import smallcard
from harness import peak_of, room
from parts import Spy, assert_same, mlp

Pair = namedtuple("Pair", "left right")


def widened(x):
    return x.repeat(1, 512).sin().sum(1)


def test_a_batch_that_fits_is_handed_over_as_it_is():
    x = torch.randn(8, 2)
    assert in_pieces(lambda piece: piece is x, x) == [True] and events() == []


def test_it_finds_the_size_and_remembers_it():
    x, sizes = torch.randn(101, 8), Spy()

    def work(x):
        sizes.note(len(x))
        return widened(x)

    expected, refusals = widened(x), smallcard.card.refusals
    with room(0.3 * peak_of(lambda: widened(x))):
        assert_same(torch.cat(in_pieces(work, x)), expected)
        assert smallcard.card.refusals > refusals and sizes.take()[0] == 101
        refusals = smallcard.card.refusals
        assert_same(torch.cat(in_pieces(work, x)), expected)
    assert sizes.take() == [26, 25, 25, 25] and smallcard.card.refusals == refusals
    assert (events()[0].where, events()[0].plan, events()[0].exact) == ("in_pieces", "split", True)


def test_only_the_piece_that_failed_is_called_again():
    lengths, done = [1] * 12 + [64] * 4, []

    def work(lengths):
        torch.empty(len(lengths), max(lengths), 128)
        done.extend(lengths)
        return lengths

    with room(2.5 * 64 * 128 * 8):
        results = in_pieces(work, lengths)
    assert sum(results, []) == done == lengths and len(results[0]) > len(results[-1]) == 2


def test_each_kind_of_container_is_cut():
    numbers = np.arange(5)
    named = UserDict(x=torch.arange(5), pair=Pair(numbers, [*"abcde"]), gain=2)
    first, second = in_pieces(lambda *piece: piece, named, numbers[:, None], "text", micro_batch=3)
    assert type(second[0]) is UserDict and second[0]["x"].tolist() == [3, 4]
    assert second[0]["pair"].left.tolist() == [3, 4] and second[0]["pair"].right == ["d", "e"]
    assert (first[0]["gain"], first[1].shape, first[2], len(named["x"])) == (2, (3, 1), "text", 5)


def test_another_dimension_a_long_list_and_an_empty_one():
    x, y = torch.zeros(3, 8), torch.zeros(8)
    found = in_pieces(lambda x, y: (*x.shape, len(y)), x, y, batch_dim=1, micro_batch=4)
    assert found == [(3, 4, 4)] * 2
    assert in_pieces(len, [object()] * 100_000, micro_batch=50_000) == [50_000] * 2
    assert in_pieces(len, []) == []


def test_a_model_with_a_cache_is_called_again_from_its_old_state():
    class Cache:
        total = 0

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(width=256, depth=2, outputs=8)

        def forward(self, x, cache):
            cache.total = cache.total + x
            return self.net(cache.total)

    @torch.no_grad()
    def generate(x):
        cache = Cache()
        return model(model(x, cache), cache)

    model, x = Decoder(), torch.randn(256, 8)
    expected = generate(x)
    with room(0.4 * peak_of(lambda: generate(x))):
        found = in_pieces(generate, x)
    assert len(found) > 1 and {event.model for event in events()} == {"fn"}
    assert_same(torch.cat(found), expected)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_piece_that_has_been_edited_is_not_called_again(convert):
    def work(x):
        x /= 2
        return widened(torch.as_tensor(x))

    x = convert(torch.ones(64, 8))
    with room(2**20), nullcontext() if torch.is_tensor(x) else pytest.raises(OOMGuardError):
        assert len(in_pieces(work, x)) == 1 and events()[0].plan == "overflow"
    assert (x == 0.5).all()


def test_other_errors_pass_through_and_one_sample_may_be_too_many():
    with pytest.raises(ZeroDivisionError):
        in_pieces(lambda x: 1 / 0, [1, 2])
    x = torch.ones(4, 8)
    with room(1000):
        with pytest.raises(OOMGuardError, match="^CUDA out of memory"):
            in_pieces(widened, x, host_memory=0)
        assert len(in_pieces(widened, x)) == 4 and "overflow" in [e.plan for e in events()]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3, [1]), {}, "fn must be a function"),
        ((len,), {}, "needs a tensor"),
        ((len, "text"), {}, "needs a tensor"),
        ((max, [1, 2], torch.ones(3)), {}, r"different lengths: \[2, 3\]"),
        ((len, [1]), {"max_new_tokens": 5}, "no option 'max_new_tokens'"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        in_pieces(*arguments, **options)
