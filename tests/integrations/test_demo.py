import re
import subprocess
import sys
from pathlib import Path

import pytest

from sampling import in_turn

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_the_demo():
    done = python("-m", "oomguard", "demo", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "it dies: CUDA out of memory" in done.stdout and (done.stdout + done.stderr).isascii()
    assert "oomguard: step 1: out of memory" in done.stderr
    roomy, guarded = map(float, re.findall(r"peak ([\d.]+) MiB", done.stdout))
    assert guarded <= 0.4 * roomy + 0.01
    assert float(re.search(r"runs 1 and 3: (\S+)", done.stdout)[1]) < 1e-4


def test_the_command_line_starts_without_torch():
    code = "import sys, oomguard.cli; assert 'torch' not in sys.modules"
    assert python("-c", code, cwd=ROOT).returncode == 0


@in_turn
def test_the_fine_tuning_example_ends_on_the_same_weights_on_a_small_card(tmp_path):
    pytest.importorskip("timm")
    from PIL import Image

    for index in range(16):
        folder = tmp_path / "my pictures" / ("caf\u00e9", "tea")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((50, 40 + index), 60).save(
            folder / f"{index}.{('JPG', 'png')[index % 2]}"
        )
    (folder / "._1.png").write_text("not a picture")
    script = ROOT / "examples" / "finetune_resnet.py"
    command = [script, folder.parent, "--scratch", "--model", "test_resnet", "--size", 96]
    python(*command, "--out", "roomy.pt", cwd=tmp_path, check=True)
    done = python(*command, "--memory-limit", "12MiB", "--compare-with", "roomy.pt", cwd=tmp_path)
    assert "out of memory" in done.stderr and "16 pictures of 2 classes" in done.stdout
    assert float(done.stdout.split()[-1]) < 1e-6


@in_turn
def test_the_plain_script_example_prints_the_same_losses_on_a_small_card():
    script = ROOT / "examples" / "plain_script.py"
    done = python("-m", "oomguard", "run", "--memory-limit", "96MiB", script, cwd=ROOT)
    assert "out of memory" in done.stderr
    assert done.stdout == python(script).stdout != ""


@in_turn
def test_the_lightning_example(tmp_path):
    pytest.importorskip("lightning")
    done = python(ROOT / "examples" / "lightning_classifier.py", cwd=tmp_path, encoding="utf-8")
    assert done.returncode == 0 and "out of memory in forward" in done.stderr
