"""Train on two ranks, one of them short of memory, and compare with one roomy process."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import oomguard

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import room
from parts import build, mlp

torch.set_default_dtype(torch.float64)
WAY = sys.argv[1]
DATA = torch.randn(2, 512, 8, generator=torch.Generator().manual_seed(0))
steps = []


def card():
    return room(600_000) if dist.get_rank() == 1 else nullcontext()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss(model, x):
    steps.append(1)
    return model(x).square().mean()


def train(model, optimizer, x, backward=torch.Tensor.backward):
    for _ in range(3):
        optimizer.zero_grad()
        backward(loss(model, x))
        optimizer.step()


def report(model):
    found = {"steps": len(steps), "plans": [event.plan for event in oomguard.events()]}
    with oomguard.suspended():
        expected = build(mlp)
        train(expected, sgd(expected), DATA)
    pairs = zip(model.parameters(), expected.parameters(), strict=True)
    found["error"] = max((a - b).abs().max().item() for a, b in pairs)
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(found))


if WAY.startswith("ddp"):
    import lightning

    from oomguard.lightning import OOMGuard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = build(mlp)

        def forward(self, x):
            return self.net(x)

        def on_train_start(self):
            self.card = card()
            self.card.__enter__()

        def training_step(self, batch):
            return loss(self, DATA[self.global_rank])

        def on_train_end(self):
            vars(self).pop("card").__exit__(None, None, None)
            report(self)

        def configure_optimizers(self):
            return sgd(self)


def main():
    model, backward = build(mlp), torch.Tensor.backward
    if WAY.startswith("ddp"):
        batches = torch.utils.data.DataLoader(torch.arange(6))
        options = {"accelerator": "cpu", "devices": 2, "strategy": WAY, "precision": "64-true"}
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(callbacks=[OOMGuard()], max_epochs=1, **options).fit(Module(), batches)
        return
    if WAY == "torchrun":
        dist.init_process_group("gloo")
        model, optimizer = torch.nn.parallel.DistributedDataParallel(model), sgd(model)
    elif WAY == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        (model, optimizer), backward = accelerator.prepare(model, sgd(model)), accelerator.backward
    else:
        from lightning import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", precision="64-true")
        fabric.launch()
        (model, optimizer), backward = fabric.setup(model, sgd(model)), fabric.backward
        oomguard.install()
    with card():
        train(model, optimizer, DATA[dist.get_rank()], backward)
    report(model)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
