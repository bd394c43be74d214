"""Batches as users pass them."""

from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from parts import Step, mlp

N = 192
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    features: torch.Tensor
    scale: torch.Tensor
    label: str = "train"


@dataclass(slots=True)
class Slotted:
    features: torch.Tensor
    scale: torch.Tensor


class Reader(nn.Module):
    """A model that gets its features out of the arguments with ``read``."""

    def __init__(self, read, write=lambda out: out):
        super().__init__()
        self.net, self.read, self.write = mlp(), read, write

    def forward(self, *args, **kwargs):
        return self.write(self.net(self.read(*args, **kwargs)))


def _step(model, *args, loss=lambda out: out, **kwargs):
    def body():
        value = loss(model(*args, **kwargs)).logsumexp(0).square().mean()
        value.backward()
        return value.detach()

    return Step([model], body)


def _x():
    return torch.randn(N, 8)


def prime_batch():
    return _step(mlp(), torch.randn(211, 8))


def three_samples():
    return _step(mlp(), torch.randn(3, 64, 8))


def one_sample():
    return _step(mlp(depth=12), torch.randn(1, N, 8))


def keyword_arguments():
    model = Reader(lambda *, x, mask, gain, missing: x * mask[:, None] * gain)
    return _step(model, x=_x(), mask=torch.rand(N) > 0.3, gain=1.5, missing=None)


def unbatched_tensor_argument():
    mixer = torch.randn(8, 8, requires_grad=True)
    step = _step(Reader(lambda x, mixer: x @ mixer), _x(), mixer)
    step.leaves.append(mixer)
    return step


def nested_lists():
    return _step(Reader(lambda parts: parts[0] + parts[1][0] * parts[1][1]), [_x(), (_x(), _x())])


def nested_dicts():
    batch = {"a": _x(), "more": defaultdict(list, b=_x(), none=None)}
    return _step(Reader(lambda batch: batch["a"] * batch["more"]["b"]), batch)


def named_tuple():
    return _step(Reader(lambda pair: pair.left - pair.right), Pair(_x(), _x()))


def frozen_dataclass():
    return _step(Reader(lambda r: r.features * r.scale), Record(_x(), torch.rand(N, 1)))


def slotted_dataclass():
    return _step(Reader(lambda r: r.features * r.scale), Slotted(_x(), torch.rand(N, 1)))


def user_dict():
    return _step(Reader(lambda batch: batch["x"]), UserDict(x=_x(), ids=torch.arange(N)))


def batch_encoding():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    columns = {"input_ids": torch.randint(9, (N, 8)), "attention_mask": _x() > 0}
    batch = transformers.BatchEncoding(columns, [tokenizers.Encoding() for _ in range(N)])
    return _step(Reader(lambda batch: (batch.input_ids * batch["attention_mask"]).double()), batch)


def list_of_strings():
    model = Reader(lambda x, names: x * torch.tensor([len(name) for name in names])[:, None])
    return _step(model, _x(), ["a" * (index % 5) for index in range(N)])


def list_of_samples():
    samples = [torch.randn(4 + index % 5, 8) for index in range(32)]

    class PerSample(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, samples):
            return [{"mean": self.net(sample).mean(0)} for sample in samples]

    return _step(PerSample(), samples, loss=lambda out: torch.stack([each["mean"] for each in out]))


def structured_result():
    model = Reader(
        lambda x: x, lambda out: {"pair": Pair(out, out.argmax(1)), "same": out, "n": None}
    )
    return _step(
        model, _x(), loss=lambda out: out["pair"].left * out["same"] + out["pair"].right[0]
    )
