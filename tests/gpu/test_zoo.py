"""The zoo on CUDA tensors, each step in half of its activation memory, and in any other share."""

import gc
import random
from contextlib import contextmanager, suppress

import pytest
import torch

from oomguard import oomguard

from cards import card_of, refusals, softcard
from parts import assert_same, build
from sampling import sample
from zoo import ZOO, exact_or_refused, some

MiB = 2**20
BLOCK = 8 * 1024
SHARES = {  # of the small tensors and of the large ones, where half of each will not do
    "contrastive_loss_over_two_calls": (0.6, 0),  # half has the bytes, but in holes too small
    "torchvision_resnet": (0.5, 0.75),  # one operation holds most of the large ones
}


@pytest.fixture(autouse=True)
def float64(on_cuda):
    torch.set_default_dtype(torch.float64)


@contextmanager
def room(small, large):
    """Leave so many bytes for tensors of up to 1 MiB, and so many for larger ones.

    The allocator has a pool for each, and takes 2 or 20 MiB at a time. Ballast fills the rest.
    """
    gc.collect()
    torch.cuda.empty_cache()
    ballast = {}
    for block, size, segment in ((MiB + 512, large, 20 * MiB), (BLOCK, small, 2 * MiB)):
        blocks, more = ballast.setdefault(block, []), (size // segment + 1) * segment * (size > 0)
        with card_of(torch.cuda.memory_reserved() + more), suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(block, dtype=torch.uint8))
    total = torch.cuda.memory_reserved()
    for block, count in ((MiB + 512, -(-large // MiB)), (BLOCK, small // BLOCK)):
        del ballast[block][len(ballast[block]) - count :]
    with card_of(total):
        yield


def unguarded(make):
    """Return the outcome, and for each pool what the step keeps and its peak."""
    build(make).body()  # cuBLAS and cuDNN take their workspaces once
    step = build(make)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    outcome = step.outcome(step.body())
    after = torch.cuda.memory_stats()
    keys = [f"allocated_bytes.{pool}_pool" for pool in ("small", "large")]
    return outcome, [
        [after[f"{key}.{when}"] - before[f"{key}.current"] for when in ("current", "peak")]
        for key in keys
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", some(25, "cuda") if softcard else ZOO)
def test_a_step_is_exact_in_half(name):
    expected, pools = unguarded(ZOO[name])
    step = build(ZOO[name])
    shares = zip(SHARES.get(name, (0.5, 0.5)), pools, strict=True)
    small, large = (kept + int(share * (peak - kept)) for share, (kept, peak) in shares)
    with exact_or_refused(name):
        with room(small, large), oomguard(exact=True, wait=0):
            before = refusals()
            returned = step.body()
        assert refusals() > before
        assert_same(step.outcome(returned), expected, max(step.tolerance, 1e-8))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", some(8, "any card"))
def test_a_step_finishes_exactly_on_a_card_of_any_size(name):
    """Rule 9. The shares are of all that the step allocates, its gradients included."""
    expected, pools = unguarded(ZOO[name])
    for tenths in sample(range(1, 11), 3, name):
        share, step = random.Random(name).uniform(tenths - 0.2, tenths) / 10, build(ZOO[name])
        with room(*(int(share * peak) for _, peak in pools)), oomguard(wait=0):
            returned = step.body()
        assert_same(step.outcome(returned), expected, max(step.tolerance, 1e-8))
