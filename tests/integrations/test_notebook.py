"""``%load_ext oomguard``, in a real IPython kernel."""

import os
from pathlib import Path

import pytest

manager = pytest.importorskip("jupyter_client.manager")
TESTS = Path(__file__).parents[1]
SET_UP = """
import smallcard, torch
from parts import mlp

torch.set_default_dtype(torch.float64)
model, x = mlp(width=64), torch.randn(16, 128, 8)

def step():
    model.zero_grad()
    model(x).square().mean().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])

def typo():
    scratch = torch.zeros(2**19 - 2**15)
    scratch.no_such_method()

expected = step()
small_card = smallcard.capacity(smallcard.card.live + 2**22)
small_card.__enter__()
"""


@pytest.fixture
def cell(tmp_path):
    def run(code):
        """Return what the cell shows, and the text of its error."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = client.execute_interactive(code, output_hook=show, timeout=300)["content"]
        return "".join(shown), reply.get("evalue")

    paths = {"PYTHONPATH": os.pathsep.join(map(str, (TESTS.parent, TESTS)))}
    kernel = manager.KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.start_kernel(env=os.environ | paths | {"IPYTHONDIR": str(tmp_path)})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_every_cell_is_guarded_until_it_is_unloaded(cell):
    same = "torch.testing.assert_close(step(), expected, rtol=1e-9, atol=1e-12)"
    assert cell(SET_UP)[1] is None and "CUDA out of memory" in cell(same)[1]
    cell("1/0")
    assert cell("%load_ext oomguard") == ("", None)
    shown, error = cell(same)
    assert error is None and "running 16 samples as" in shown
    assert cell(f"import asyncio\nawait asyncio.sleep(0)\n{same}")[1] is None
    assert cell("import oomguard; oomguard.summary()")[0].startswith(
        "oomguard: 2 of 2 steps needed"
    )

    cell("oomguard.install(host_memory=0)")  # or the host would take what the card cannot
    assert "no_such_method" in cell("typo()")[1]
    error = cell("step()")[1].splitlines()
    assert "traceback: 3.75 MiB" in error[2] and "1/0" in error[3]
    cell("1/0")
    assert cell(same)[1] is None
    assert cell("oomguard.events()[-1].micro_batch")[0] == "4"  # not the failed step's last plan

    cell("%unload_ext oomguard")
    assert "oomguard" not in cell(same)[1]
