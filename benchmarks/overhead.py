"""What the guard costs when memory does not run out."""

from collections.abc import Iterator
from functools import partial

import oomguard

from . import workloads
from .pairing import Row, paired
from .training import Training, settled

_IDLE = {
    "ResNet-18": (workloads.resnet, 60),
    "YOLOv5s": (workloads.yolov5s, 50),
    "GPT-2": (workloads.gpt2, 200),
    "100 tiny layers": (workloads.tiny_layers, 1000),
}
_SPLITTABLE = {
    "ResNet-18, GroupNorm": (workloads.resnet_group_norm, 30),
    "GPT-2, its own loss": (partial(workloads.gpt2, own_loss=True), 100),
    "GPT-2, the user's loss": (workloads.gpt2, 100),
}


def idle() -> Iterator[Row]:
    """model | plain step, ms | the block over the plain step"""
    for name, (make, rounds) in _IDLE.items():
        if need := workloads.missing_for(make):
            yield name, f"needs {need}"
            continue
        training = Training(make)
        plain, guarded = training.timed(training.plain), settled(training.timed(training.guarded))
        yield (
            name,
            f"{1000 * min(plain() for _ in range(3)):.0f}",
            *paired(plain, guarded, rounds=rounds),
        )
    training = Training(workloads.tiny_layers)

    def installed() -> float:
        oomguard.install()
        try:
            return plain()
        finally:
            oomguard.uninstall()

    plain = training.timed(training.plain)
    yield "100 tiny layers, install()", "", *paired(plain, settled(installed), rounds=300)


def accumulation() -> Iterator[Row]:
    """model | accumulate over hand-written, 4 pieces | block over the same"""
    for name, (make, rounds) in _SPLITTABLE.items():
        training = Training(make)
        size = len(training.batch[0]) // 4
        by_hand = training.timed(partial(training.by_hand, size))
        ways = (partial(way, micro_batch=size) for way in (training.accumulated, training.guarded))
        yield (
            name,
            *paired(by_hand, *(settled(training.timed(way), 5) for way in ways), rounds=rounds),
        )
