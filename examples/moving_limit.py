"""Train while a neighbour takes memory and gives it back, to have a log worth looking at.

oomguard run --log run.jsonl examples/moving_limit.py
oomguard report run.jsonl --plot run.png
"""

import torch
from torch import nn

from oomguard.testing import memory_limit

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU())]
model = nn.Sequential(nn.Linear(2, 64), *hidden, nn.Linear(64, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters())
scale = 32 if device == "cuda" else 1  # a real card hands out memory in large blocks

for steps, megabytes in ((40, 12), (50, 6), (50, 3), (110, 12)):
    with memory_limit(f"{megabytes * scale}MiB"):
        for _ in range(steps):
            points = torch.randn(2048 * scale, 2, device=device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), (points.norm(dim=1) < 1).long()).backward()
            optimizer.step()
