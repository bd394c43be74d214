"""A training script that knows nothing of oomguard. Try it on a card that is too small:

oomguard run --memory-limit 96MiB examples/plain_script.py
"""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
hidden = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.GELU())]
model = nn.Sequential(nn.Linear(2, 256), *hidden, nn.Linear(256, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters())

for step in range(10):
    points = torch.randn(8192, 2, device=device)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(points), (points.norm(dim=1) < 1).long())
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
