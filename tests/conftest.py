import gc
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from oomguard import _fallback
from oomguard._guard import records
from oomguard._memory.residents import residents
from oomguard._patches import intercept
from oomguard._report import events
from oomguard._report.summary import ledger

from parts import without_fallback
from sampling import SEED, has_its_turn

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_report_header():
    return f"OOMGUARD_SEED={SEED}"


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.parent.name != "gpu")
    for item in items:
        if item.get_closest_marker("in_turn") and not has_its_turn(item.nodeid):
            item.add_marker(pytest.mark.skip(reason="slow, and not its turn: set OOMGUARD_ALL=1"))


def pytest_runtest_logreport(report):
    """pytest prints tracebacks at its end, which a run that is cut short never reaches."""
    path = os.environ.get("OOMGUARD_TRACEBACKS")
    if path and report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(path, "a", encoding="utf-8") as file:
            print(f"{report.nodeid}\n{report.longreprtext}\n{report.caplog}\n", file=file)


def pytest_terminal_summary(terminalreporter):
    """Show the counts and the skips of the files that ran in a process of their own."""
    reports = (each for kind in ("passed", "skipped") for each in terminalreporter.getreports(kind))
    lines = [text for each in reports for name, text in each.user_properties if name == "inside"]
    if lines:
        terminalreporter.section("on the softcard")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Keep the imported libraries out of the garbage collector's way: tests collect often."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    """Run each test in float64 with no history, and check that it leaves nothing switched on."""
    if "smallcard" in sys.modules and sys.modules["smallcard"].card.live > 2**16:
        gc.collect()  # or an earlier test's garbage may turn into room in the middle of this one
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    events._recent.clear()
    records.functions.records.clear()
    residents.models.clear()
    residents.optimizers.clear()
    yield
    ledger.clear()
    torch.set_default_dtype(torch.float32)
    assert intercept.current() is None and not _fallback.is_on
    assert torch._C._len_torch_function_stack() == 0
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.fixture
def no_fallback():
    with without_fallback():
        yield


@pytest.fixture(params=["spilling", "no fallback"])
def either_fallback(request):
    """Spilling must not hide a plan that does not work, so a test of one runs without it too."""
    with without_fallback() if request.param == "no fallback" else nullcontext():
        yield request.param == "spilling"


@pytest.fixture
def shared():
    """The folder of outside data beside the checkout. The project works without it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared folder")
    return folder
