"""YOLOv5's own scripts and Ultralytics' trainer, on a generated data set.

They use PyPI's ``yolov5``, or the clone that ``OOMGUARD_YOLOV5`` names.
"""

import importlib.util
import json
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SIZE = 128


@pytest.fixture(scope="module")
def yolov5():
    spec = importlib.util.find_spec("yolov5")
    if spec is None:
        pytest.skip("needs yolov5")
    return Path(os.environ.get("OOMGUARD_YOLOV5") or Path(spec.origin).parent)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Red and blue rectangles, as polygons for detection and segmentation, and in class folders."""
    from PIL import Image, ImageDraw

    root, draw = tmp_path_factory.mktemp("shapes"), random.Random(0)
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
    return card | {
        "weights": torch.load(folder / "weights.pt"),
        "output": done.stdout + done.stderr,
    }


def assert_same_weights(found, expected):
    assert found["refusals"] > 0 and len(expected["weights"]) > 10
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)


def options(data, config="yolov5n.yaml"):
    return [
        *("--data", data / "data.yaml", "--weights", "", "--cfg", config, "--imgsz", SIZE),
        *("--batch-size", 16, "--workers", 0, "--device", "cpu", "--project", "runs", "--noplots"),
    ]


def test_train_py_on_a_small_card_resumed_and_failing_in_each_place(yolov5, data, tmp_path):
    command = [
        yolov5 / "train.py",
        *options(data),
        "--epochs",
        2,
        "--multi-scale",
        "--save-period",
        1,
    ]
    expected = drive(tmp_path / "roomy", -1, "plain", *command)
    capacity = 0.55 * expected["peak"]
    assert_same_weights(drive(tmp_path, capacity, "launcher", *command), expected)
    with zipfile.ZipFile(tmp_path / "runs/exp/weights/best.pt") as saved:
        assert not any(b"oomguard" in saved.read(name) for name in saved.namelist())

    first = min(tmp_path.glob("runs/exp/weights/epoch*.pt"))
    resumed = drive(tmp_path, capacity, "launcher", command[0], "--resume", first)
    assert "1 epochs completed" in resumed["output"] and resumed["weights"]

    places = "functional.py:interpolate loss.py:build_targets graph.py:_engine_run_backward"
    places += " clip_grad.py:clip_grad_norm_ sgd.py:sgd general.py:non_max_suppression"
    found = drive(tmp_path / "faults", -1, "launcher", *command, FAIL_ONCE_IN=places)
    assert found["refusals"] == 6
    assert_same_weights(found, expected)


def test_segment_train_py(yolov5, data, tmp_path):
    config = yolov5 / "models/segment/yolov5n-seg.yaml"
    command = [yolov5 / "segment/train.py", *options(data, config), "--epochs", 1]
    expected = drive(tmp_path / "roomy", -1, "plain", *command)
    assert_same_weights(drive(tmp_path, 0.7 * expected["peak"], "launcher", *command), expected)


def test_classify_train_py(yolov5, data, tmp_path):
    command = [yolov5 / "classify/train.py", "--model", "squeezenet1_1", "--pretrained", ""]
    command += ["--data", data / "classes", "--imgsz", SIZE, "--batch-size", 16, "--epochs", 1]
    command += ["--workers", 0, "--device", "cpu", "--project", "runs", "--dropout", 0]
    command += ["--optimizer", "SGD"]
    expected = drive(tmp_path / "roomy", -1, "plain", *command)
    found = drive(tmp_path, 0.6 * expected["peak"], "launcher", *command)
    assert found["events"][0]["plan"] == "split" and expected["weights"]
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)


@pytest.mark.usefixtures("yolov5")
def test_the_parts_that_need_care(tmp_path):
    assert drive(tmp_path, -1, "plain", HERE / "yolo_parts.py")["output"].count("passed:") == 5


def test_ultralytics_under_oomguard_run(data, tmp_path):
    if importlib.util.find_spec("ultralytics") is None:
        pytest.skip("needs ultralytics")
    script = tmp_path / "train.py"
    script.write_text(
        "from ultralytics import YOLO\n"
        f"YOLO('yolo11n.yaml').train(data={str(data / 'data.yaml')!r}, epochs=1, imgsz={SIZE},"
        " batch=16, nbs=16, workers=0, device='cpu', plots=False, amp=False, project='runs')"
    )
    expected = drive(tmp_path / "roomy", -1, "plain", script)
    assert_same_weights(drive(tmp_path / "small", 0.6 * expected["peak"], "run", script), expected)
    # With no room for any plan, Ultralytics' own handler gets the error and halves the batch.
    hopeless = drive(
        tmp_path / "tiny", 0.25 * expected["peak"], "run", "--exact", script, fails=True
    )
    assert "Reducing to batch=8" in hopeless["output"]
