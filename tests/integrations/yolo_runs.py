"""Run YOLO's scripts on generated data: PyPI's, or the clone that ``OOMGUARD_YOLOV5`` names."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SIZE = 128


def yolov5_home():
    spec = importlib.util.find_spec("yolov5")
    if spec is None:
        pytest.skip("needs yolov5")
    return Path(os.environ.get("OOMGUARD_YOLOV5") or Path(spec.origin).parent)


def make_data(root):
    """Red and blue rectangles, as polygons for detection and segmentation, and in class folders."""
    from PIL import Image, ImageDraw

    draw = random.Random(0)
    for split in ("train", "val"):
        for index in range(32):
            kind, left, top = index % 2, draw.uniform(0, 0.5), draw.uniform(0, 0.5)
            right, bottom = left + draw.uniform(0.2, 0.5), top + draw.uniform(0.2, 0.5)
            image = Image.effect_noise((SIZE, SIZE), 30).convert("RGB")
            box = [SIZE * edge for edge in (left, top, right, bottom)]
            ImageDraw.Draw(image).rectangle(box, fill=("red", "blue")[kind])
            for folder in (f"images/{split}", f"labels/{split}", f"classes/{split}/{kind}"):
                (root / folder).mkdir(parents=True, exist_ok=True)
            image.save(root / f"images/{split}/{index}.png")
            image.save(root / f"classes/{split}/{kind}/{index}.png")
            polygon = kind, left, top, right, top, right, bottom, left, bottom
            (root / f"labels/{split}/{index}.txt").write_text(" ".join(map(str, polygon)))
    splits = {split: str(root / "images" / split) for split in ("train", "val")}
    (root / "data.yaml").write_text(json.dumps(splits | {"nc": 2, "names": ["red", "blue"]}))
    return root


def drive(folder, capacity, way, *command, fails=False, **environment):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(
        [sys.executable, *map(str, (HERE / "yolo_driver.py", int(capacity), way, *command))],
        cwd=folder,
        env=os.environ | environment | {"PYTHONPATH": str(HERE.parents[1])},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert bool(done.returncode) == fails, done.stderr[-3000:]
    card = json.loads((folder / "card.json").read_text())
    return card | torch.load(folder / "weights.pt") | {"output": done.stdout + done.stderr}


def options(data, config="yolov5n.yaml", device="cpu"):
    return [
        *("--data", data / "data.yaml", "--weights", "", "--cfg", config, "--imgsz", SIZE),
        *("--batch-size", 16, "--workers", 0, "--device", device, "--project", "runs", "--noplots"),
    ]
