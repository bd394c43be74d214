import importlib
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from oomguard import OOMGuardError, events
from oomguard._patches import intercept

import smallcard
from harness import room, settle
from parts import assert_same, mlp
from sampling import in_turn
from smallcard import card

L = pytest.importorskip("lightning.pytorch")
torchmetrics = pytest.importorskip("torchmetrics")
OOMGuard = importlib.import_module("oomguard.lightning").OOMGuard
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|logging interval|not empty)"
)

ROOT = Path(__file__).parents[2]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def loader(batches=3, size=512):
    data = torch.Generator().manual_seed(0)
    x = torch.randn(batches * size, 8, generator=data)
    return DataLoader(TensorDataset(x, (x[:, 0] * 2).long() % 4), size)


def classifier(lightning=L, call="self", extra=None):
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(depth=16, extra=extra)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
            self.ran = []

        def forward(self, x):
            if call == "logs":
                self.log("mean", x.mean(), on_epoch=True)
            return self.net(x)

        def training_step(self, batch, index):
            self.ran.append(index)
            logits = {"net": self.net, "forward": self.forward}.get(call, self)(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.accuracy(logits, batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]))

        test_step = validation_step

        def predict_step(self, batch, index):
            return self(batch[0]).sum(0)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Classifier()


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.ran = False, []
        self.generator, self.critic = mlp(outputs=8), mlp(outputs=1)

    def training_step(self, batch, index):
        self.ran.append(index)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                loss = F.softplus(sign * self.critic(self.generator(batch[0]))).mean()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1) for net in (self.generator, self.critic)]


def recorder(lightning=L):
    class Recorder(lightning.loggers.Logger):
        name, version = "recorder", 0

        def __init__(self):
            super().__init__()
            self.rows = []

        def log_metrics(self, metrics, step=None):
            self.rows.append(dict(metrics, step=step))

        def log_hyperparams(self, *args, **kwargs):
            pass

    return Recorder()


def fit(make, size=None, callbacks=(), lightning=L, checkpoint=None, **options):
    """Return what must not change, the peak, and the trainer."""
    torch.manual_seed(0)
    model, logger, data, held_out = make(), recorder(lightning), loader(), loader(1)
    options = {"max_epochs": 2, "precision": "64-true", "log_every_n_steps": 1} | options
    trainer = lightning.Trainer(
        logger=logger, callbacks=list(callbacks), enable_checkpointing=False, **QUIET, **options
    )
    settle()
    before = card.live
    smallcard.reset_peak()
    with room(size) if size else nullcontext():
        trainer.fit(model, data, None if isinstance(model, Gan) else held_out, ckpt_path=checkpoint)
    rows = [row for row in logger.rows if "oomguard/recoveries" not in row]
    rates = [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers]
    return (dict(model.state_dict()), rows, rates, model.ran), card.peak - before, trainer


CASES = {
    "self(x)": (classifier, {}),
    "self.net(x)": (lambda: classifier(call="net"), {}),
    "self.forward(x)": (lambda: classifier(call="forward"), {}),
    "logs in forward": (lambda: classifier(call="logs"), {}),
    "batch norm": (lambda: classifier(extra=nn.BatchNorm1d), {}),
    "accumulating and clipping": (
        classifier,
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
    ),
    "manual, two optimizers": (Gan, {}),
}


@pytest.mark.parametrize("share", [0.97, 0.3])
@pytest.mark.parametrize("case", CASES)
def test_weights_logs_metrics_and_schedule_equal_the_uncapped_runs(case, share):
    make, options = CASES[case]
    expected, peak, _ = fit(make, **options)
    refusals = card.refusals
    found, _, _ = fit(make, share * peak, [OOMGuard(exact=True)], **options)
    assert card.refusals > refusals
    assert_same(found, expected)
    assert found[3] == [0, 1, 2] * 2


def test_the_older_package_name():
    older = pytest.importorskip("pytorch_lightning")
    expected, peak, _ = fit(lambda: classifier(older), lightning=older)
    found, _, _ = fit(lambda: classifier(older), 0.4 * peak, [OOMGuard()], older)
    assert_same(found, expected)
    assert events()[0].plan == "split"


def test_mixed_precision():
    torch.set_default_dtype(torch.float32)
    expected, peak, _ = fit(classifier, precision="bf16-mixed")
    found, _, _ = fit(classifier, 0.5 * peak, [OOMGuard()], precision="bf16-mixed")
    torch.testing.assert_close(found[0], expected[0], atol=1e-3, rtol=0)
    assert events()[0].plan == "split"


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_the_other_stages(stage):
    def run(callbacks, size):
        torch.manual_seed(0)
        model, data = classifier(), loader(2, 1024)
        trainer = L.Trainer(logger=False, callbacks=callbacks, precision="64-true", **QUIET)
        settle()
        with room(size):
            return getattr(trainer, stage)(model, data)

    assert_same(run([OOMGuard()], 450_000), run([], 10**9))
    assert events()[0].plan == "split"


def test_the_logger_gets_the_micro_batch_and_the_recoveries():
    size, refusals = 0.4 * fit(classifier)[1], card.refusals
    _, _, trainer = fit(classifier, size, [OOMGuard()])
    rows = [row for row in trainer.logger.rows if "oomguard/recoveries" in row]
    assert [row["step"] for row in rows] == list(range(6))
    assert (rows[0]["oomguard/micro_batch"], rows[0]["oomguard/recoveries"]) == (128, 1)
    assert rows[-1]["oomguard/micro_batch"] == 128  # a third of the batch does not fit
    recoveries = [event for event in events() if event.kind == "recovered"]
    assert rows[-1]["oomguard/recoveries"] == len(recoveries) <= card.refusals - refusals


def test_plans_travel_in_the_checkpoint_and_still_grow_back(tmp_path):
    size = 0.4 * fit(classifier)[1]
    trainer = fit(classifier, size, [OOMGuard()], max_epochs=3)[2]
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    settled = [row for row in trainer.logger.rows if "oomguard/micro_batch" in row][-1]
    state = torch.load(tmp_path / "saved.ckpt", weights_only=True)["callbacks"]["OOMGuard"]
    assert json.loads(json.dumps(state)) == state and state["version"] == 3

    refusals, seen = card.refusals, []
    fit(
        classifier,
        size,
        [OOMGuard(on_event=seen.append)],
        checkpoint=tmp_path / "saved.ckpt",
        max_epochs=4,
    )
    assert card.refusals == refusals
    assert [event.micro_batch for event in seen] == [settled["oomguard/micro_batch"]]
    fit(classifier, None, [OOMGuard()], checkpoint=tmp_path / "saved.ckpt", max_epochs=15)
    assert (events()[-1].kind, events()[-1].plan) == ("grew", "whole")


def _stored(version):
    return json.loads((Path(__file__).parent / f"callback_state_{version}.json").read_text())


@pytest.mark.parametrize(("version", "share"), [(1, 0.25), (2, 0.324), (3, 0.25)])
def test_each_format_opens_whole(version, share):
    callback, (old,) = OOMGuard(), _stored(version)["plans"]
    callback.load_state_dict(_stored(version))
    new = {name: old[name] for name in ("module", "kind", "room")}
    new |= {"limits": [[4096, share, None]], "sizes": old.get("sizes", [])}
    assert callback.state_dict() == _stored(version) | {"version": 3, "plans": [new]}
    refusals = card.refusals
    fit(classifier, None, [callback], max_epochs=1)
    assert card.refusals == refusals and [event.micro_batch for event in events()] == [128]
    assert callback.state_dict()["plans"][0]["limits"] == new["limits"]


def test_a_later_format_is_set_aside_with_a_warning():
    callback = OOMGuard()
    with pytest.warns(UserWarning, match="format 99"):
        callback.load_state_dict({"version": 99})
    assert callback.state_dict()["plans"] == []


def test_the_guard_is_off_after_an_exception():
    with pytest.raises(OOMGuardError, match="weights are unchanged"):
        fit(classifier, 120_000, [OOMGuard(host_memory=0)], num_sanity_val_steps=0)
    assert intercept.current() is None and torch._C._len_torch_function_stack() == 0


def test_batch_size_finder_meets_its_own_errors(tmp_path):
    def found(callbacks):
        model, dataset = classifier(), loader(8).dataset
        model.batch_size = 64
        model.train_dataloader = lambda: DataLoader(dataset, model.batch_size)
        model.val_dataloader = model.train_dataloader
        finder = L.callbacks.BatchSizeFinder(steps_per_trial=1, init_val=64)
        options = {"default_root_dir": tmp_path, "logger": False, "limit_val_batches": 0}
        settle()
        with room(2_500_000):
            L.Trainer(callbacks=[finder, *callbacks], max_steps=1, **options, **QUIET).fit(model)
        return model.batch_size

    assert found([OOMGuard()]) == found([]) < 1024


@in_turn
def test_lightning_cli(tmp_path):
    pytest.importorskip("jsonargparse")
    code = (
        "from lightning.pytorch.cli import LightningCLI\n"
        "from lightning.pytorch.demos.boring_classes import BoringModel\n"
        "from torch import ones, utils\n"
        "BoringModel.train_dataloader = lambda self: utils.data.DataLoader(ones(8, 32), 8)\n"
        "LightningCLI(BoringModel)"
    )
    flags = [
        "--trainer.callbacks+=oomguard.lightning.OOMGuard",
        "--trainer.callbacks.micro_batch=2",
    ]
    flags += ["--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    done = subprocess.run(
        [sys.executable, "-c", code, "fit", *flags], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0 and b"running 8 samples as 4 x 2" in done.stderr


def test_without_lightning_the_error_names_the_extra():
    code = (
        "import importlib.util as util; util.find_spec = lambda _: None; import oomguard.lightning"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "ImportError" in done.stderr and "'lightning' extra" in done.stderr
