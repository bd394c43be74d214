"""Fine-tune a pretrained ResNet-18 on a folder of your own pictures, in a plain loop.

    python examples/finetune_resnet.py PICTURES

PICTURES holds one folder per class, such as PICTURES/cats and PICTURES/dogs. To rehearse a small
card, add for example "--memory-limit 300MiB". To see that the result stays the same, save the
weights of one run with --out and give that file to another as --compare-with.
"""

import argparse
import random
from contextlib import nullcontext
from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder
from tqdm import tqdm

from oomguard import oomguard
from oomguard.testing import memory_limit


def train(pictures, options):
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    classes = len(pictures.classes)
    model = timm.create_model(options.model, pretrained=not options.scratch, num_classes=classes)
    config = timm.data.resolve_data_config({"img_size": options.size}, model=model)
    pictures.transform = timm.data.create_transform(**config, is_training=True)
    loader = torch.utils.data.DataLoader(pictures, options.batch_size, shuffle=True)
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.001, momentum=0.9)
    model.train(
        options.train_batch_norm
    )  # a small data set does better on the pretrained statistics

    for epoch in range(1, options.epochs + 1):
        bar = tqdm(loader, desc=f"epoch {epoch}", ascii=True)
        for images, labels in bar:
            with oomguard():  # the one line that was added
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(
                    model(images.to(device)), labels.to(device)
                )
                loss.backward()
                optimizer.step()
            bar.set_postfix(loss=loss.item())
    return model.cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", type=Path, help="a folder with one folder per class")
    parser.add_argument("--model", default="hf-hub:timm/resnet18.a1_in1k")
    parser.add_argument("--scratch", action="store_true", help="start from random weights")
    parser.add_argument("--train-batch-norm", action="store_true", help="update its statistics")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224, help="pictures are resized to this")
    parser.add_argument("--memory-limit", help="rehearse a card of this size, such as 2GiB")
    parser.add_argument("--out", type=Path, default="finetuned.pt")
    parser.add_argument("--compare-with", type=Path, help="the weights of an earlier run")
    options = parser.parse_args()
    try:
        pictures = ImageFolder(options.pictures, is_valid_file=is_picture)
        limit = memory_limit(options.memory_limit) if options.memory_limit else nullcontext()
        earlier = options.compare_with and torch.load(options.compare_with, weights_only=True)
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    with limit:
        model = train(pictures, options)
    torch.save(model.state_dict(), options.out)
    print(f"Trained on {len(pictures)} pictures of {len(pictures.classes)} classes.")
    if earlier:
        difference = max(
            (p - earlier[name]).abs().max().item() for name, p in model.named_parameters()
        )
        print(f"Largest difference from the earlier weights: {difference:.1e}")


def is_picture(name):
    path = Path(name)  # macOS leaves a "._name.jpg" beside each picture on a shared drive
    return path.suffix.lower() in {".jpg", ".jpeg", ".png", ".bmp", ".webp"} and path.name[0] != "."


if __name__ == "__main__":
    main()
