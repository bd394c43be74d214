"""Published architectures at toy sizes, with random weights and no dropout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from parts import Step


def _classifier(model, size, samples=16):
    x, y = torch.randn(samples, 3, size, size), torch.randint(4, (samples,))
    return Step([model], lambda: F.cross_entropy(model(x), y).backward())


def torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [4, 1, 1, 1], num_classes=4)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 4)
    return _classifier(model, 32)


def torchvision_densenet():
    densenet = pytest.importorskip("torchvision.models.densenet")
    model = densenet.DenseNet(4, (6, 4), 8, 2, num_classes=4)
    model.features.conv0 = nn.Conv2d(3, 8, 1)  # or its scratch space would outweigh all else
    return _classifier(model, 16, samples=8)


def _detector(make):
    detection = pytest.importorskip("torchvision.models.detection")
    stages = [
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU())
        for _ in range(8)
    ]
    backbone = nn.Sequential(nn.Conv2d(3, 8, 2, 2), *stages, nn.AvgPool2d(4))
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    model = make(detection, backbone, anchors, {"num_classes": 3, "min_size": 32, "max_size": 64})
    images = [torch.rand(3, 32, 32 + 8 * (index == 4)) for index in range(6)]
    boxes = torch.tensor([[2.0, 2, 20, 18], [10, 12, 28, 30]])
    targets = [
        {
            "boxes": boxes[: 1 + index % 2] + index / 4,
            "labels": torch.tensor([1, 2])[: 1 + index % 2],
        }
        for index in range(6)
    ]

    def body():
        losses = model(images, targets)
        sum(losses.values()).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    return Step([model], body)


def torchvision_retinanet():
    return _detector(
        lambda d, net, anchors, rest: d.RetinaNet(net, anchor_generator=anchors, **rest)
    )


def torchvision_faster_rcnn():
    def make(detection, backbone, anchors, rest):
        parts = detection.faster_rcnn
        return detection.FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            box_roi_pool=parts.MultiScaleRoIAlign(["0"], 2, 2),
            box_head=parts.TwoMLPHead(32, 16),
            box_predictor=parts.FastRCNNPredictor(16, rest.pop("num_classes")),
            **rest,
        )

    return _detector(make)


def timm_vit():
    vit = pytest.importorskip("timm.models.vision_transformer")
    return _classifier(
        vit.VisionTransformer(16, 4, num_classes=4, embed_dim=16, depth=3, num_heads=2), 16
    )


def _language_model(family, head, vocabulary=32, samples=16, **config):
    """Return a model and a batch whose padding is uneven."""
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(vocab_size=vocabulary, **config)
    model = getattr(transformers, f"{family}{head}")(config).double()
    ids = torch.randint(1, vocabulary, (samples, 16))
    mask = torch.arange(16) < torch.randint(3, 17, (samples, 1))
    labels = ids.masked_fill(~mask, -100)
    return model, {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _with_own_loss(model, batch, tolerance=1e-9):
    def body():
        loss = model(**batch).loss
        loss.backward()
        return loss.detach()

    return Step([model], body, tolerance=tolerance)


FLOAT32 = 1e-5  # in which transformers computes a causal loss and T5's norm, whatever the weights
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
GPT2 = {
    "n_embd": 16,
    "n_layer": 4,
    "n_head": 2,
    "n_positions": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = SIZES | no_dropout | {"max_position_embeddings": 16}
    return _with_own_loss(*_language_model("Bert", "ForMaskedLM", **config))


def gpt2():
    return _with_own_loss(*_language_model("GPT2", "LMHeadModel", **GPT2), FLOAT32)


def llama():
    return _with_own_loss(*_language_model("Llama", "ForCausalLM", **SIZES), FLOAT32)


def t5():
    config = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    return _with_own_loss(*_language_model("T5", "ForConditionalGeneration", **config), FLOAT32)
