"""A Lightning run that survives a small card. The callback is the whole change.

It rehearses a 96 MiB card, which the batch does not fit. Remove the limit for real work.
"""

import lightning
import torch
from torch import nn

from oomguard.lightning import OOMGuard
from oomguard.testing import memory_limit


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.GELU())]
        self.net = nn.Sequential(nn.Linear(2, 256), *hidden, nn.Linear(256, 2))

    def training_step(self, batch):
        points, labels = batch
        loss = nn.functional.cross_entropy(self.net(points), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    points = torch.randn(10 * 8192, 2)
    inside_a_circle = torch.utils.data.TensorDataset(points, (points.norm(dim=1) < 1).long())
    trainer = lightning.Trainer(callbacks=[OOMGuard()], max_epochs=1, devices=1)
    with memory_limit("96MiB"):
        trainer.fit(Classifier(), torch.utils.data.DataLoader(inside_a_circle, 8192))
