"""Full-size jobs, written as their users would write them, with no thought of memory."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .card import softcard
from .workloads import Workload

_ADAMW = partial(torch.optim.AdamW, lr=1e-5)


def _on_host(make: Callable[[], nn.Module]) -> nn.Module:
    """Build a model quickly: drawing seven billion random weights would take minutes."""
    with torch.device("meta"):
        model = make()
    model.to_empty(device="cpu")
    getattr(model, "tie_weights", lambda: None)()
    noise = 0.02 * torch.randn(2**16 + 1, generator=torch.Generator().manual_seed(0))
    for buffer in model.buffers():
        buffer.fill_(buffer.is_floating_point())
    for name, weight in () if softcard else model.named_parameters():  # it would read no value
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.dim() == 1 and name.endswith("weight")))
    return model


def _own_loss(model: nn.Module, words: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=words, labels=words, use_cache=False).loss


def _gpt2(samples: int, loss: Callable[..., Tensor], **sizes: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = _on_host(lambda: GPT2LMHeadModel(GPT2Config(**sizes)))
    return Workload(model, (torch.randint(50257, (samples, 512)),), loss, _ADAMW, clips=True)


def gpt2() -> Workload:
    return _gpt2(16, _own_loss)


def _classifier(model: nn.Module, **settings: Any) -> Workload:
    def loss(model: nn.Module, pictures: Tensor, classes: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(model(pictures), classes)

    batch = torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
    return Workload(model, batch, loss, clips=True, **settings)


def vit() -> Workload:
    import timm

    return _classifier(timm.create_model("vit_small_patch16_224"), optimizer=_ADAMW)


def resnet50() -> Workload:
    from torchvision import models

    return _classifier(models.resnet50())


def yolov5s() -> Workload:
    """Ultralytics' model alone. Its loss waits for the card, which would hide the guard's time."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_VERBOSE="false")
    from ultralytics.nn.tasks import DetectionModel

    def loss(model: nn.Module, pictures: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            found = model(pictures)
            return found["boxes"].float().square().mean() + found["scores"].float().square().mean()

    model = DetectionModel("yolov5s.yaml", verbose=False).train()
    return Workload(model, (torch.rand(32, 3, 640, 640),), loss, clips=True)


def gpt2_medium() -> Workload:
    return _gpt2(8, _own_loss, n_embd=1024, n_layer=24, n_head=16)


def gpt2_with_the_users_loss() -> Workload:
    def loss(model: nn.Module, words: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(words, use_cache=False).logits
            return F.cross_entropy(logits.flatten(0, 1), words.flatten())

    return _gpt2(16, loss)


def deeplab() -> Workload:
    from torchvision.models.segmentation import deeplabv3_resnet50

    def loss(model: nn.Module, pictures: Tensor, classes: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(model(pictures)["out"], classes)

    model = _on_host(partial(deeplabv3_resnet50, weights_backbone=None, num_classes=150))
    batch = torch.randn(8, 3, 512, 512), torch.randint(150, (8, 512, 512))
    return Workload(model, batch, loss, clips=True)


class _Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 8, bias=False)
        self.up = nn.Linear(8, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def _llama(samples: int, length: int, **sizes: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = _on_host(lambda: LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16()).requires_grad_(
        False
    )
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = _Adapted(attention.q_proj), _Adapted(attention.v_proj)
    words = torch.randint(model.config.vocab_size, (samples, length))
    return Workload(model, (words,), _own_loss, _ADAMW, clips=True)


def llama_1b_on_one_long_text() -> Workload:
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    return _llama(
        1, 4096, vocab_size=128256, num_hidden_layers=16, tie_word_embeddings=True, **widths
    )


def llama_1b() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = LlamaConfig(num_hidden_layers=22, **sizes)
    return _on_host(lambda: LlamaForCausalLM(config).bfloat16()).cuda().eval()


def llama_7b() -> Workload:
    return _llama(4, 512)
