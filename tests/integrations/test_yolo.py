"""YOLOv5's own scripts and Ultralytics' trainer."""

import importlib.util
import zipfile

import pytest
import torch
from integrations.yolo_runs import HERE, SIZE, drive, make_data, options, yolov5_home

from sampling import in_turn


@pytest.fixture(scope="module")
def yolov5():
    return yolov5_home()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("shapes"))


def assert_same_weights(found, expected):
    assert found["refusals"] > 0 and len(expected["weights"]) > 10
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=0)


@in_turn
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


@in_turn
def test_segment_train_py(yolov5, data, tmp_path):
    config = yolov5 / "models/segment/yolov5n-seg.yaml"
    command = [yolov5 / "segment/train.py", *options(data, config), "--epochs", 1]
    expected = drive(tmp_path / "roomy", -1, "plain", *command)
    assert_same_weights(drive(tmp_path, 0.7 * expected["peak"], "launcher", *command), expected)


@in_turn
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


@in_turn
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
    command = "run", "--exact", "--host-memory", "0", script
    hopeless = drive(tmp_path / "tiny", 0.35 * expected["peak"], *command, fails=True)
    assert "Reducing to batch=8" in hopeless["output"]
