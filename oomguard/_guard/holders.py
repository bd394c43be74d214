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
from .leaks import Leak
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
    resting = Resting.of(models, devices, trains) if models else _all_weights(devices, is_moving)
    # What the first model found as it began, the batch included, is no activation.
    leak = max((record.leak for record in step.models), key=Leak.per_step, default=Leak())
    leaked = max(leak.held - leak.first, 0) + leak.per_step() if leak.per_step() else 0
    in_traceback, has_graphs = _in_last_traceback(devices, models)
    rested = resting.present - resting.present_gradients * (not last.had_gradients)
    before = max(leak.held - last.input_bytes - rested - leaked, 0)
    in_traceback = max(in_traceback, before * has_graphs)
    other = max(before - in_traceback, 0)
    held = _held_at_the_time(reading) - resting.present - leaked - in_traceback - other
    if not models:
        other, held = max(held, 0), 0
    # A leak that is joined anew in each step needs its own size again for that.
    wanted = reading.requested or 0
    is_joining = leaked > 0 and leaked - leak.per_step() <= wanted <= leaked + 2 * leak.per_step()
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
        leak=leaked + wanted * is_joining,
        traceback=in_traceback,
        other_tensors=other,
        other_processes=max((each.outside for each in crowded if each), default=0),
        per_step=leak.per_step(),
        line=leak.line,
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


def _all_weights(devices: set[torch.device], is_moving: bool) -> Resting:
    """No model has been called in this step, so look for every weight that there is."""
    with private.unobserved():
        found = [t for t in gc.get_objects() if type(t) is nn.Parameter and not t.is_meta]
        wide = bytes_in(each for each in found if each.dtype == torch.float32)
        size, present = bytes_in(found), _device.bytes_on(devices, found)
    return Resting(size if is_moving else present, present=present, has_float32=2 * wide > size)


def _in_last_traceback(devices: set[torch.device], models: list[nn.Module]) -> tuple[int, bool]:
    """Return the bytes that a console's last error keeps, and whether graphs hang on them."""
    with private.unobserved():
        weights = {private.storage_id(w) for each in models for w in Weights(modules_of(each)).all}
        found = [t for t in _locals_of_last_error() if private.storage_id(t) not in weights]
        return _device.bytes_on(devices, found), any(not each.is_leaf for each in found)


def _locals_of_last_error() -> Iterator[Tensor]:
    """Reading ``f_locals`` would leave a copy of them on the frame, which nothing clears."""
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        for value in gc.get_referents(frame):
            if issubclass(type(value), Tensor):
                yield value
            elif type(value) in (list, tuple):
                yield from (each for each in value if issubclass(type(each), Tensor))
