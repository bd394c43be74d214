"""Under Lightning, what a terminal shows: one line for each change, and none inside a bar."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from sampling import in_turn

pytest.importorskip("lightning")
pty, pyte = pytest.importorskip("pty"), pytest.importorskip("pyte")
TESTS = Path(__file__).parents[1]
SCRIPT = """
import logging, time, torch, lightning
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from oomguard.lightning import OOMGuard
from oomguard.testing import memory_limit
from parts import mlp

import fcntl, struct, termios
fcntl.ioctl(1, termios.TIOCSWINSZ, struct.pack("4H", 100, 250, 0, 0))
logging.basicConfig(format="%(message)s")  # its handler keeps the stream that Rich will replace

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(mlp(width=64, depth=6) for _ in range(3))
    def training_step(self, batch):
        time.sleep(0.05)
        return sum(part(batch).mean() for part in self.parts)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

for bar in (TQDMProgressBar(), RichProgressBar()):
    batches = torch.utils.data.DataLoader([torch.ones(n, 8) for n in [8] * 4 + [512] * 4], None)
    quiet = dict(logger=False, enable_checkpointing=False, enable_model_summary=False)
    callbacks = [OOMGuard(), bar]
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, accelerator="cpu", **quiet)
    with memory_limit("1200KiB"):
        trainer.fit(Model(), batches)
"""


@in_turn
def test_lines_stand_alone_and_do_not_repeat(tmp_path):
    terminal, its_end = pty.openpty()
    variables = {"PYTHONPATH": f"{TESTS.parent}:{TESTS}", "TERM": "xterm", "COLUMNS": "250"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT]
    screen = pyte.Screen(250, 100)
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **streams) as process:
        os.close(its_end)
        stream = pyte.ByteStream(screen)
        with open(terminal, "rb", buffering=0) as output, suppress(OSError):
            while data := output.read(4096):
                stream.feed(data)
    assert process.returncode == 0, "\n".join(screen.display)
    lines = [line.rstrip() for line in screen.display if "oomguard: step" in line]
    assert all(line.startswith("oomguard: step") and line.endswith("(exact).") for line in lines)
    assert len(set(lines)) == len(lines) and sum("out of memory" in line for line in lines) >= 2
    assert sum("Epoch 1" in line and "8/8" in line for line in screen.display) >= 2
