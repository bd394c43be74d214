"""Every step of the zoo, on a card where it dies unguarded."""

import pytest
import torch

from oomguard import events

from harness import squeezed
from parts import Step, assert_same, mlp
from zoo import ZOO, batches, exact_or_refused, some


@pytest.mark.parametrize(
    ("name", "share"),
    [*((name, 0.5) for name in some(40, "half")), *((name, 0.9) for name in some(35, "roomy"))],
)
def test_a_step_is_exact_in_less_memory(name, share):
    if (name, share) == ("packed_sequences", 0.9) and torch.__version__ < "2.6":
        pytest.xfail("PyTorch 2.5 leaks the whole graph when the cat inside a packed RNN fails")
    with exact_or_refused(name):
        found, expected = squeezed(ZOO[name], share)
        assert_same(found.outcome, expected.outcome, expected.tolerance)
    assert events()


def test_a_plain_step_is_split_into_15_percent(either_fallback):
    found, expected = squeezed(ZOO["plain"], 0.15)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan == "split"


@pytest.mark.parametrize("name", ["batch_norm", "batch_norm_convolutions"])
def test_batch_norm_is_exact_in_30_percent_when_asked(name, either_fallback):
    found, expected = squeezed(ZOO[name], 0.3, exact=True)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan in ("recompute", "offload", "recompute+offload")


NOT_CUT = "one_sample", "list_of_strings", "list_of_samples"


@pytest.mark.parametrize("name", [n for n in ZOO if n in vars(batches) and n not in NOT_CUT])
def test_every_form_of_batch_is_split(name, either_fallback):
    found, expected = squeezed(ZOO[name], 0.5)
    assert_same(found.outcome, expected.outcome, expected.tolerance)
    assert events()[0].plan == "split"


def test_one_long_sample_is_exact_in_30_percent(either_fallback):
    found, expected = squeezed(ZOO["one_long_sample"], 0.3)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan in ("recompute", "offload", "recompute+offload")


def test_pieces_leave_room_for_a_wide_weights_gradient(either_fallback):
    def make():
        model, x = mlp(width=128, depth=3), torch.randn(256, 8)
        return Step([model], lambda: model(x).square().mean().backward())

    found, expected = squeezed(make, 0.15)
    assert_same(found.outcome, expected.outcome)
    assert events()[0].plan == "split"
