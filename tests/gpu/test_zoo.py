"""The zoo on a real card, under the real per-process limit."""

import gc
from contextlib import contextmanager, suppress

import pytest
import torch

from oomguard import OOMGuardError, events, oomguard
from oomguard.testing import memory_limit

from parts import assert_same, build
from zoo import ZOO

BLOCK = 32 * 1024


@contextmanager
def room(size):
    """Leave ``size`` bytes free. The limit moves in steps of 2 MiB, so ballast fills the rest."""
    gc.collect()
    torch.cuda.empty_cache()
    with memory_limit(torch.cuda.memory_reserved() + size + 2**21):
        ballast = []
        with suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(BLOCK, dtype=torch.uint8))
        ballast.sort(key=torch.Tensor.data_ptr)
        del ballast[: size // BLOCK]
        yield


def unguarded(make):
    build(make).body()  # cuBLAS and cuDNN take their workspaces once
    step = build(make)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outcome = step.outcome(step.body())
    return (
        outcome,
        torch.cuda.memory_allocated() - before,
        torch.cuda.max_memory_allocated() - before,
    )


@pytest.mark.parametrize("share", [0.9, 0.5])
def test_every_step_is_exact_or_refused_and_nearly_all_are_exact(share):
    exact, refused = [], []
    for name, make in ZOO.items():
        with suppress(pytest.skip.Exception):
            expected, kept, peak = unguarded(make)
            step, before = build(make), torch.cuda.memory_stats()["num_ooms"]
            try:
                with room(kept + int(share * (peak - kept))), oomguard(exact=True, wait=0):
                    returned = step.body()
            except OOMGuardError:  # these steps are so small that fragmentation can decide
                refused.append(name)
                continue
            assert_same(step.outcome(returned), expected, max(step.tolerance, 1e-8))
            # One failure is the ballast's.
            exact += [name] * (torch.cuda.memory_stats()["num_ooms"] > before + 1)
    assert len(exact) >= 0.8 * len(ZOO), f"refused: {refused}"
    assert events()
