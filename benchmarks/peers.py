"""oomguard against Composer, accelerate and hand-written accumulation, in time and in result."""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.utils import parameters_to_vector

from . import card, workloads
from .pairing import Row, Timed, paired
from .plot import Point, plot
from .training import SETTLING, Training, settled

_MODELS = {"GPT-2": workloads.gpt2, "ResNet-20, BatchNorm": workloads.resnet20}
_SHARES = (1.2, 0.85, 0.5, 0.3)
_PLOT = Path("speed.png")


def _block(training: Training, room: int) -> Timed:
    return training.timed(partial(training.guarded, exact=True), room)


def _accumulate(training: Training, room: int) -> Timed:
    return training.timed(training.accumulated, room)


def _by_hand(training: Training, room: int) -> Timed:
    """The fewest equal pieces that fit, found beforehand."""
    samples = len(training.batch[0])
    for pieces in range(1, samples):
        try:
            return _tried(training, room, -(-samples // pieces))
        except torch.OutOfMemoryError:
            continue
    return _tried(training, room, 1)


def _accelerate(training: Training, room: int) -> Timed:
    """Its finder chooses the size of the pieces, so that it too keeps the effective batch."""
    from accelerate import find_executable_batch_size

    def attempt(size: int) -> Timed:
        return _tried(training, room, size)

    return find_executable_batch_size(attempt, starting_batch_size=len(training.batch[0]))()


def _tried(training: Training, room: int, size: int) -> Timed:
    step = training.timed(partial(training.by_hand, size), room)
    step()
    return step


def _composer(training: Training, room: int) -> Timed:
    sys.modules.setdefault("mcli", mock.MagicMock())  # only its cloud logger needs this
    import composer

    marks: list[float] = []

    class Model(composer.ComposerModel):
        def __init__(self) -> None:
            super().__init__()
            self.model = training.model

        def forward(self, batch: Any) -> torch.Tensor:
            return training.loss(*batch)

        def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
            return outputs

    class Batches(list):
        batch_size = len(training.batch[0])

    class Clock(composer.Callback):
        """Leaves out what each call of ``fit`` spends on starting."""

        def after_dataloader(self, *_: Any) -> None:
            marks.append(card.now())

        batch_end = after_dataloader

    with mock.patch("composer.trainer.trainer._is_auto_microbatching", return_value=True):
        trainer = composer.Trainer(
            model=Model(),
            train_dataloader=Batches([training.batch] * 1000),
            optimizers=training.optimizer,
            device_train_microbatch_size="auto",
            device="gpu" if card.ON_GPU else "cpu",
            precision="fp32",
            callbacks=[Clock()],
            progress_bar=False,
            spin_dataloaders=False,
        )
    fit = training.timed(partial(trainer.fit, duration="1ba"), room)

    def step() -> float:
        fit()
        return marks[-1] - marks[-2]

    return step


_WAYS = {
    "oomguard()": _block,
    "accumulate": _accumulate,
    "Composer": _composer,
    "accelerate": _accelerate,
    "by hand": _by_hand,
}


def _update(training: Training, step: Callable[[], object], start: Any) -> torch.Tensor:
    """Return what one step from ``start`` does to the weights."""
    training.model.load_state_dict(start[0])
    training.optimizer.load_state_dict(copy.deepcopy(start[1]))
    before = parameters_to_vector(training.model.parameters()).detach()
    step()
    return parameters_to_vector(training.model.parameters()).detach() - before


def compare() -> Iterator[Row]:
    """model | memory | way | time over the plain step | error in one step's update"""
    warnings.simplefilter("ignore")
    points = []
    for model, make in _MODELS.items():
        for share in _SHARES:
            plain = Training(make)
            start = copy.deepcopy((plain.model.state_dict(), plain.optimizer.state_dict()))
            expected, steps, errors = _update(plain, plain.plain, start), [], []
            for way in _WAYS.values():
                training = Training(make)
                settling = SETTLING if share > 1 and way in (_block, _accumulate) else 8
                steps.append(settled(way(training, training.room(share)), settling))
                found = _update(training, steps[-1], start)
                errors.append(float((found - expected).norm() / expected.norm()))
            ratios = paired(plain.timed(plain.plain), *steps, rounds=24)
            for name, ratio, error in zip(_WAYS, ratios, errors, strict=True):
                points.append(Point(model, name, share, ratio, error))
                yield model, f"{share:.0%}", name, ratio, f"{error:.0e}"
    plot(points, _PLOT)
    yield "plotted in", _PLOT
