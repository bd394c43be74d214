"""PyTorch's own sample inputs, for its operators, modules and optimizers.

Importing them changes PyTorch's global settings, so they run in a process of their own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def test_they_agree_with_room_and_agree_or_are_refused_after_a_failed_allocation():
    pytest.importorskip("expecttest")
    done = subprocess.run(
        [sys.executable, "-m", "yardstick.compare"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS.parent, TESTS)))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]
    counts = re.findall(r"(\d+) with room, (\d+) recovered, (\d+) refused", done.stdout)
    assert len(counts) == 4
    for with_room, recovered, refused in (map(int, each) for each in counts):
        assert with_room > 10 and recovered > refused
