"""Slow sweeps run a seeded sample. ``OOMGUARD_ALL=1`` runs them whole, which takes hours."""

import os
import random

import pytest

EVERYTHING = bool(os.environ.get("OOMGUARD_ALL") or os.environ.get("OOMGUARD_ALL_FAULTS"))
only_in_full = pytest.mark.skipif(not EVERYTHING, reason="slow: set OOMGUARD_ALL=1")


def sample(items, count, seed=0):
    """Return ``count`` of ``items``, in their order."""
    items = list(items)
    if EVERYTHING or len(items) <= count:
        return items
    return [items[index] for index in sorted(random.Random(seed).sample(range(len(items)), count))]
