"""What the demo trains: a byte-level transformer, on text that ships with Python."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

_WIDTH = 48
_CONTEXT = 48


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, _WIDTH)
        self.position = nn.Parameter(torch.zeros(_CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, "gelu", batch_first=True)
            for _ in range(6)
        )
        self.head = nn.Linear(_WIDTH, 128)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device)
        hidden = self.embedding(text) + self.position[: text.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


class Training:
    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self._text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
        self._device = device
        # A real card hands out memory in large blocks, so it takes a larger batch to fill one.
        self._batch = 1024 if device.type == "cuda" else 32
        self._model = ByteModel().to(device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1, momentum=0.9)

    def step(self) -> float:
        starts = torch.randint(len(self._text) - _CONTEXT, (self._batch,)).tolist()
        rows = [list(self._text[start : start + _CONTEXT + 1]) for start in starts]
        text = torch.tensor(rows, device=self._device)
        self._optimizer.zero_grad()
        logits = self._model(text[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        return loss.item()

    def weights(self) -> list[Tensor]:
        return [weight.detach().cpu() for weight in self._model.parameters()]
