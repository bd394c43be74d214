"""After a step is lost, find out who held its memory."""

import gc
import sys
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import _device
from .. import _torch_private as private
from .._device.accelerator import accelerators_in_use
from .._device.sharing import loaded, other_holders, ranks_share_card_0
from .._diagnosis.advice import Case, trainer_in_use
from .._diagnosis.reading import Reading
from .._plans.call import Weights, modules_of
from .._tree import bytes_in
from .accounts import Resting
from .leaks import Pile
from .records import Phase

if TYPE_CHECKING:
    from .step import Step


def case_of(step: "Step", reading: Reading, unwound: TracebackType | None) -> Case:
    cards, last = accelerators_in_use(), step.last_call
    devices = last.devices or {card.device for card in cards}
    models = [model for ref in step.models.values() if (model := ref()) is not None]
    is_in_eval = bool(models) and not any(model.training for model in models)
    trains = step.is_training and (not is_in_eval or step.phase is not Phase.FORWARD)
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_tb(unwound))
    is_moving = not models and "_apply" in callers  # a model is on its way to the device
    resting = (
        Resting.of(models, devices, trains)
        if models
        else _all_weights(devices, is_moving=is_moving)
    )
    # What the first model found as it began, the batch included, is no activation.
    pile = max((record.pile for record in step.models), key=Pile.per_step, default=Pile())
    piled = max(pile.held - pile.first, 0) + pile.per_step() if pile.per_step() else 0
    in_traceback, has_graphs = _in_last_traceback(devices, models)
    rested = resting.present - resting.present_gradients * (not last.had_gradients)
    before = max(pile.held - last.input_bytes - rested - piled, 0)
    in_traceback = max(in_traceback, before * has_graphs)
    other = max(before - in_traceback, 0)
    held = _held_at_the_time(reading) - resting.present - piled - in_traceback - other
    if not models:
        other, held = max(held, 0), 0
    # A pile that is joined anew in each step needs its own size again for that.
    wanted = reading.requested or 0
    is_joining = piled > 0 and piled - pile.per_step() <= wanted <= piled + 2 * pile.per_step()
    made = max(held, 0) + (0 if is_joining or is_moving else wanted)
    state = resting.optimizer_state
    if step.place == "optimizer.step()":  # it may not have stored what it has made so far
        state, made = max(state, made), 0
    crowded = (each.memory() for each in cards if other_holders(each))
    return Case(
        room=_device.room(devices) or reading.allowed or reading.total,
        weights=resting.weights,
        gradients=resting.gradients,
        optimizer_state=state,
        activations=made,
        pile=piled + wanted * is_joining,
        traceback=in_traceback,
        other_tensors=other,
        other_processes=max((each.outside for each in crowded if each), default=0),
        per_step=pile.per_step(),
        line=pile.line,
        ranks_share_card_0=ranks_share_card_0(),
        loaded_onto_card_0=loaded[0],
        trainer=trainer_in_use(models[0] if models else None, unwound),
        samples=last.samples,
        has_graph=step.is_training,
        is_in_eval=is_in_eval,
        has_float32=resting.has_float32,
        could_mix_precision=bool(cards) and resting.has_float32 and not last.is_mixed,
        fits_in_part=last.fits_in_part,
        is_held_back=last.is_held_back,
    )


def _held_at_the_time(reading: Reading) -> int:
    if reading.allocated is not None:
        return reading.allocated + _device.on_host()
    return reading.total - reading.free if reading.total and reading.free is not None else 0


def _all_weights(devices: set[torch.device], *, is_moving: bool) -> Resting:
    """No model has been called in this step, so look for every weight that there is."""
    with private.unobserved():
        found = [
            each for each in gc.get_objects() if type(each) is nn.Parameter and not each.is_meta
        ]
        wide = bytes_in(each for each in found if each.dtype == torch.float32)
        size, present = bytes_in(found), _device.bytes_on(devices, found)
    return Resting(size if is_moving else present, present=present, has_float32=2 * wide > size)


def _in_last_traceback(devices: set[torch.device], models: list[nn.Module]) -> tuple[int, bool]:
    """Return the bytes that a console's last error keeps, and whether graphs hang on them."""
    with private.unobserved():
        weights = {
            private.storage_id(w) for model in models for w in Weights(modules_of(model)).all
        }
        found = [
            each for each in _locals_of_last_error() if private.storage_id(each) not in weights
        ]
        return _device.bytes_on(devices, found), any(not each.is_leaf for each in found)


def _locals_of_last_error() -> Iterator[Tensor]:
    """Reading ``f_locals`` would leave a copy of them on the frame, which nothing clears."""
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        for value in gc.get_referents(frame):
            if issubclass(type(value), Tensor):
                yield value
            elif type(value) in (list, tuple):
                yield from (each for each in value if issubclass(type(each), Tensor))
