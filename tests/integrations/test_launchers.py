"""Each launcher starts the guard, and an option reaches it through the environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sampling import in_turn

ROOT = Path(__file__).parents[2]
SCRIPT = """
import torch
torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.randn(64, 2)).sum().backward()
"""


@pytest.fixture
def launch(tmp_path):
    def run(*command, **variables):
        (tmp_path / "train.py").write_text(SCRIPT)
        folders = os.pathsep.join(
            [str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        variables |= {"PATH": folders, "PYTHONPATH": str(ROOT), "PET_LOCAL_ADDR": "127.0.0.1"}
        if shutil.which(command[0], path=folders) is None:
            pytest.skip(f"needs {command[0]}")
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, encoding="utf-8"
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout + done.stderr

    return run


def shown(start):
    """Return the manual's lines that begin so, so that it is they that are tested."""
    return re.search(
        rf"^{start}.*?(?=\n```|\n\n)", (ROOT / "docs/launchers.md").read_text(), re.M | re.S
    )[0]


@pytest.mark.parametrize(
    ("launcher", "processes"),
    [
        ("oomguard run torchrun", 2),
        pytest.param("torchrun", 2, marks=in_turn),
        pytest.param("oomguard run accelerate", 1, marks=in_turn),
    ],
)
def test_a_launcher_of_processes(launch, launcher, processes):
    said = launch(*shown(launcher).split(), OOMGUARD_MICRO_BATCH="16")
    assert said.count("running 64 samples as 4 x 16") == processes


def test_a_slurm_script(launch, tmp_path):
    """Slurm reads the comments, and by default its srun passes the environment on."""
    (tmp_path / "job.sh").write_text(shown("#!/bin/bash"))
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    assert "4 x 16" in launch("bash", "job.sh", SLURM_JOB_ID="7", OOMGUARD_MICRO_BATCH="16")
    assert '"plan": "split"' in (tmp_path / "oomguard-7.jsonl").read_text()


@in_turn
def test_the_yolo_command(launch, tmp_path):
    pytest.importorskip("ultralytics")
    from PIL import Image

    for folder in (tmp_path / "data" / part / kind for part in ("train", "val") for kind in "ab"):
        folder.mkdir(parents=True)
        for index in range(8):
            Image.effect_noise((64, 64), 40).convert("RGB").save(folder / f"{index}.png")
    small = "model=yolo11n-cls.yaml data=data imgsz=64 batch=16 workers=0 plots=False amp=False"
    command = shown("oomguard run yolo").split()[:4]
    offline = {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    limits = {"OOMGUARD_MEMORY_LIMIT": "44MiB", "OOMGUARD_STEPS": "1", "OOMGUARD_EXACT": "1"}
    said = launch(
        *command,
        "task=classify",
        "optimizer=SGD",
        "device=cpu",
        *small.split(),
        **offline,
        **limits,
    )
    assert "out of memory in" in said and "Every step was exact" in said
