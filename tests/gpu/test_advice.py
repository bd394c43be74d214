"""Advice that needs a card or a trainer is followed, and the step then fits."""

import gc
import io
import re
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard, summary
from oomguard._device import sharing
from oomguard._diagnosis.wordings import TRAINERS

from cards import capacity, only_soft, refusals, refusing, softcard

MiB = 2**20
guard = partial(oomguard, host_memory=0, wait=0, batch_dim=0)
pytestmark = pytest.mark.usefixtures("hollow")


def first_fix(job, size):
    with pytest.raises(OOMGuardError) as caught, refusing(size):
        job()
    text = str(caught.value)
    del caught
    gc.collect()
    return text.splitlines()[3], text


def wide(width=2048, layers=6):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    )


def test_mixed_precision():
    def job(is_mixed=False):
        with guard():
            with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
                out = nn.Sequential(nn.Linear(8, 1024), nn.Tanh())(torch.randn(1, 2**14, 8))
            out.sum().backward()

    assert "Use mixed precision" in first_fix(job, 110 * MiB)[1]
    assert "Use mixed precision" not in first_fix(lambda: job(True), 50 * MiB)[1]
    with capacity(110 * MiB):
        job(True)


def test_weights_that_do_not_fit_on_their_way_to_the_card():
    def job(dtype=torch.float32):
        with torch.device("cpu"):
            model = wide()
        with guard():
            model.to("cuda", dtype)

    fix, text = first_fix(job, 80 * MiB)
    assert "bfloat16" in fix and "the weights: 96.05 MiB" in text
    with capacity(80 * MiB):
        job(torch.bfloat16)


def trainer(folder, words=4096, width=32, length=64, **settings):
    transformers, _ = map(pytest.importorskip, ("transformers", "accelerate"))
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=words, num_hidden_layers=1, use_cache=False, **sizes
    )
    quiet = {"report_to": [], "save_strategy": "no", "dataloader_pin_memory": False}
    with torch.device("cpu"):
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.ones(160, length).long()]
        return transformers.Trainer(
            transformers.LlamaForCausalLM(config),
            transformers.TrainingArguments(folder, max_steps=2, **quiet, **settings),
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=lambda found: {},
        )


@pytest.mark.parametrize(
    ("action", "sizes", "card", "option"),
    [
        ("evaluate", {}, 160, {"eval_accumulation_steps": 1}),
        ("train", {"words": 64, "width": 2048, "length": 4}, 400, {"optim": "adafactor"}),
    ],
)
def test_hugging_faces_options(tmp_path, action, sizes, card, option):
    def job(**settings):
        with guard(), torch.device("cpu"):
            getattr(trainer(tmp_path, **sizes, **settings), action)()

    ((name, value),) = option.items()
    fix, text = first_fix(job, card * MiB)
    assert f"(Trainer: {name}={value!r}" in fix, text
    with capacity(card * MiB):
        job(**option)


def test_lightnings_options():
    lightning = pytest.importorskip("lightning.pytorch")
    from oomguard.lightning import OOMGuard

    class Model(lightning.LightningModule):
        def __init__(self, keeps):
            super().__init__()
            self.net, self.keeps, self.outputs = wide(), keeps, []

        def training_step(self, batch):
            out = self.net(batch)
            self.outputs += [out.detach().repeat(512, 1)] if self.keeps else []
            self.log("mean", out.mean())
            return out.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def job(keeps=False, **settings):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [OOMGuard(host_memory=0, wait=0)]
        with torch.device("cpu"):
            batches = torch.utils.data.DataLoader(torch.ones(160, 2048), 8)
            fit = lightning.Trainer(max_epochs=1, callbacks=callbacks, **quiet, **settings).fit
            fit(Model(keeps), batches)

    assert "(Lightning: precision='bf16-true')" in first_fix(job, 160 * MiB)[0]
    with capacity(160 * MiB):
        job(precision="bf16-true")
    fix, text = first_fix(lambda: job(keeps=True), 480 * MiB)
    assert "(Lightning: self.log()" in fix and "32.00 MiB a step" in text
    assert "made at test_advice.py" in text
    with capacity(480 * MiB):
        job()


@pytest.mark.parametrize("name", ["transformers", "lightning", "ultralytics", "yolov5"])
def test_every_option_that_is_named_exists(name):
    if (spec := find_spec(name)) is None:
        pytest.skip(f"needs {name}")
    files = {
        "transformers": ["training_args.py", "trainer.py", "modeling_utils.py"],
        "lightning": ["pytorch/trainer/trainer.py", "pytorch/core/module.py"],
        "ultralytics": ["cfg/default.yaml"],
        "yolov5": ["train.py"],
    }
    source = "".join((Path(spec.origin).parent / file).read_text("utf-8") for file in files[name])
    advice = [text for key, text in TRAINERS[name].items() if key not in ("name", "modules")]
    named = re.findall(r"--[\w-]+|\w+(?==)|\w+_\w+", " ".join(advice))
    assert len(named) > 3 and [each for each in named if each not in source] == []


@only_soft
def test_a_checkpoint_that_every_rank_has_loaded_onto_card_0(monkeypatch):
    """This is rank 0 of two. The other rank does as it does, and so holds as much here."""

    def job(**how):
        saved.seek(0)
        with guard():
            kept = torch.load(saved, **how)
            softcard.card.others = 2**29 + kept.nbytes * kept.is_cuda
            wide(layers=3)(torch.ones(1, 2048)).sum().backward()

    saved = io.BytesIO()
    torch.save(torch.empty(2**25), saved)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    try:
        fix, text = first_fix(job, 2**29 + 300 * MiB)
        assert "map_location='cpu'" in fix and "Every rank loads 128.00 MiB" in text
        softcard.card.others = 0
        with capacity(2**29 + 300 * MiB):
            job(map_location="cpu")
    finally:
        softcard.card.others = 0


def test_the_summary_gives_the_slowdown_and_a_card_that_needs_no_help():
    def train(steps, guard):
        for _ in range(steps):
            with guard():
                optimizer.zero_grad()
                model(x).square().mean().backward()
                with torch.device("cpu"):  # where PyTorch 2.11 would not put its count of steps
                    optimizer.step()

    model, x = wide(1024, 12), torch.randn(2**14, 1024)
    optimizer = torch.optim.Adam(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    train(4, oomguard)
    with refusing(0.5 * torch.cuda.max_memory_reserved()):
        train(6, oomguard)
    found, before = summary(), refusals()
    assert (found.steps, found.affected_steps, found.exact) == (10, 6, True) and events()
    assert found.slowdown > 0 and f"{found.slowdown:.1f} times as long" in str(found)
    with capacity(found.needed_bytes - sharing.own_overhead()):
        train(2, nullcontext)
    assert refusals() == before
