"""Slow sweeps run a sample. ``OOMGUARD_ALL=1`` runs them whole, which takes hours.

The commit seeds the sample, so over time every test runs. To repeat a run, give the seed that
pytest's header shows as ``OOMGUARD_SEED``.
"""

import os
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest


def _commit():
    with suppress(OSError):  # there is no git
        command = "git", "rev-parse", "--short=8", "HEAD"
        return subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True
        ).stdout.strip()
    return ""


SEED = os.environ["OOMGUARD_SEED"] = os.environ.get("OOMGUARD_SEED") or _commit()
EVERYTHING = bool(os.environ.get("OOMGUARD_ALL"))
in_turn = pytest.mark.in_turn


def has_its_turn(name):
    """Say whether a slow test runs this time, as it does for one seed in six."""
    return EVERYTHING or not random.Random(f"{SEED} {name}").randrange(6)


def sample(items, count, seed=0):
    """Return ``count`` of ``items``, in their order."""
    items = list(items)
    if EVERYTHING or len(items) <= count:
        return items
    return [
        items[index]
        for index in sorted(random.Random(f"{SEED} {seed}").sample(range(len(items)), count))
    ]
