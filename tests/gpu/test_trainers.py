"""Lightning, Hugging Face's Trainer and YOLOv5, each in mixed precision and half its peak."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from integrations.yolo_runs import drive, make_data, options, yolov5_home
from torch.utils.data import DataLoader, TensorDataset

from cards import (
    convolutions,
    error,
    flat,
    group_norm,
    held_and,
    on_host,
    peak_of,
    plans,
    python,
    refusing,
    softcard,
)
from parts import build, mlp
from sampling import in_turn


@pytest.fixture(autouse=True)
def on_cuda(fresh_state):
    """The trainers move tensors to the card themselves."""
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|logging interval)")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convolutions(group_norm)

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def fit(*callbacks):
        model, size = build(Classifier), 32 if softcard else 512
        data = TensorDataset(torch.randn(2 * size, 3, 48, 48), torch.randint(16, (2 * size,)))
        before = flat(model.parameters())
        trainer = lightning.Trainer(
            accelerator="gpu",
            devices=1,
            precision="16-mixed",
            callbacks=list(callbacks),
            max_epochs=1,
            limit_val_batches=1,
            num_sanity_val_steps=0,
            logger=False,
            default_root_dir=tmp_path,
        )
        trainer.fit(model, DataLoader(data, size), DataLoader(data, size))
        return flat(model.parameters()) - before, float(trainer.callback_metrics["loss"])

    (expected, loss), peak = peak_of(fit)
    with refusing(0.5 * peak):
        found, found_loss = fit(importlib.import_module("oomguard.lightning").OOMGuard())
    assert "split" in plans() and error(found, expected) < 2e-2
    assert found_loss == pytest.approx(loss, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|logging interval)")
def test_lightning_from_before_the_model_moves_to_after_the_last_hook(tmp_path):
    lightning, hosted = pytest.importorskip("lightning.pytorch"), []

    class Wide(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(width=1024, depth=16)

        def forward(self, batch):
            return self.net(batch).square().mean()

        def training_step(self, batch):
            return self(batch)

        def on_train_epoch_end(self):
            hosted.append(on_host(torch.ones(2**24, device="cuda")))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

        validation_step = test_step = training_step
        on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_epoch_end

    def run(*callbacks):
        model, data = build(Wide), DataLoader(torch.randn(16, 8), 8)
        options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
        trainer = lightning.Trainer(
            accelerator="gpu", devices=1, callbacks=list(callbacks), max_epochs=1, **options
        )
        before = flat(model.parameters())
        trainer.fit(model, data), trainer.validate(model, data), trainer.test(model, data)
        return torch.cat([flat(model.parameters()) - before, flat(trainer.predict(model, data))])

    expected = run()
    with refusing(held_and(42 * 2**20)):
        found = run(importlib.import_module("oomguard.lightning").OOMGuard())
    assert hosted == [False] * 4 + [True] * 4 and error(found, expected) < 1e-6


@in_turn
def test_pretrained_distilgpt2_under_oomguard_run_is_split(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # or transformers downloads compiled kernels
    pytest.importorskip("accelerate")
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(
            "distilbert/distilgpt2", "config.json"
        )
    except OSError:
        pytest.skip("distilbert/distilgpt2 can neither be downloaded nor found in the cache")
    script = Path(__file__).with_name("fine_tune.py")
    python("import runpy, sys; runpy.run_path(sys.argv[1])", script, cwd=tmp_path)
    expected = torch.load(tmp_path / "result.pt")
    run = ["run", "--memory-limit", expected["peak"] * 3 // 4, "--log", "log.jsonl", script]
    python("import runpy; runpy.run_module('oomguard', run_name='__main__')", *run, cwd=tmp_path)
    found = torch.load(tmp_path / "result.pt")
    lines = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    steps = [(line["plan"], line["exact"]) for line in lines if line.get("kind") == "step"]
    assert found["refusals"] > 0 == expected["refusals"] and set(steps) == {("split", True)}
    assert error(found["change"], expected["change"]) < 2e-2


@in_turn
def test_yolov5_train_py(tmp_path):
    command = [yolov5_home() / "train.py", *options(make_data(tmp_path / "data"), device=0)]
    command += ["--epochs", 1, "--imgsz", 256 if softcard else 640]
    card = "soft" if softcard else "real"
    expected = drive(tmp_path / "roomy", -1, "plain", *command, CARD=card)
    found = drive(tmp_path / "small", 0.5 * expected["peak"], "launcher", *command, CARD=card)
    assert found["refusals"] > 0 == expected["refusals"] and found["events"]
    assert all(event["exact"] for event in found["events"])
    assert all("checks passed" in run["output"] for run in (found, expected))  # of AMP
    change = flat(expected["weights"]) - flat(expected["first_weights"])
    difference = flat(found["weights"]) - flat(expected["weights"])
    assert change.any() and difference.norm() <= (0 if softcard else 5e-2) * change.norm()
