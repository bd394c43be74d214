"""What the guard costs on a card that is too small."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from . import card, pairing, workloads
from .pairing import Row, Timed, median, paired, seconds
from .training import SETTLING, Training, settled

_MODELS = {
    "GPT-2 (split)": workloads.gpt2,
    "ResNet-20, GroupNorm (split)": workloads.resnet20_group_norm,
    "ResNet-20, BatchNorm (recompute)": workloads.resnet20,
}


class _Work(TorchDispatchMode):
    def __init__(self, step: Callable[[], object]) -> None:
        super().__init__()
        self.operations = self.flops = 0
        with self:
            step()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](
                *args, **(kwargs or {}), out_val=result
            )
        self.operations += not func.is_view
        return result


def _beyond(step: Timed, plain: Timed) -> Timed:
    order = random.Random(0)
    return lambda: step() - plain() if order.random() < 0.5 else -plain() + step()


def extra_forward() -> Iterator[Row]:
    """model | memory | steps to settle | extra products, in forwards | extra time, in forwards"""
    for name, make in _MODELS.items():
        for share in (0.85, 0.5):
            training = Training(make)
            guarded = training.timed(partial(training.guarded, exact=True), training.room(share))
            forward = training.timed(partial(training.loss, *training.batch))
            plain = training.timed(training.plain)
            steps = [_Work(guarded) for _ in range(SETTLING)]
            usual = Counter((each.flops, each.operations) for each in steps).most_common(1)[0][0]
            first = [(each.flops, each.operations) for each in steps].index(usual) + 1
            products = (usual[0] - _Work(plain).flops) / _Work(forward).flops
            time = paired(forward, _beyond(guarded, plain), rounds=60)
            yield name, f"{share:.0%}", first, f"{products:.2f}", *time


def yolov5() -> Iterator[Row]:
    """memory | settled block over the plain step | largest difference in a gradient"""
    for share in (1 / 2, 1 / 3):
        training = Training(workloads.yolov5s)
        guarded = training.timed(partial(training.guarded, exact=True), training.room(share))
        plain = training.timed(training.plain)
        (ratio,) = paired(plain, settled(guarded, 10), rounds=30)
        training.optimizer.param_groups[0]["lr"], gradients = 0.0, []
        for step in (plain, guarded):
            step()
            gradients.append(parameters_to_vector(p.grad for p in training.model.parameters()))
        yield f"{share:.0%}", ratio, float((gradients[0] - gradients[1]).abs().max())


def first_step() -> Iterator[Row]:
    """model | the first step in half the memory, over the plain step"""
    for name, make in {**_MODELS, "YOLOv5s (recompute)": workloads.yolov5s}.items():
        if need := workloads.missing_for(make):
            yield name, f"needs {need}"
            continue
        ratios = []
        for _ in range(2 if pairing.is_quick else 7):
            training = Training(make)
            guarded = training.timed(partial(training.guarded, exact=True), training.room(0.5))
            ratios.append(guarded() / seconds(training.plain))
        yield name, median(ratios)


def random_lengths() -> Iterator[Row]:
    """model | memory, of the longest batch's | failed allocations in 1,000 steps, by seed"""
    models = {
        "GPT-2": partial(workloads.gpt2, tiny=True),
        "1D convolutions, BatchNorm": workloads.convolutions_1d,
    }
    for name, make in models.items():
        for share in (0.7, 0.5):
            yield name, f"{share:.0%}", *(_failures(make, share, seed) for seed in range(2))


def _failures(make: Callable[[], workloads.Workload], share: float, seed: int) -> int:
    training, lengths = Training(make), random.Random(seed)
    guarded = training.timed(partial(training.guarded, exact=True), training.room(share))
    longest, before = training.batch, card.refusals()
    for _ in range(1000):
        length = lengths.randint(longest[0].shape[-1] // 8, longest[0].shape[-1])
        training.batch = tuple(torch.clone(tensor[..., :length]) for tensor in longest)
        guarded()
    return card.refusals() - before
