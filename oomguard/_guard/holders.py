"""After a step is lost, find out who held its memory, and what would shrink each of them."""

import gc
import traceback
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import _device
from .. import _torch_private as private
from .._device.accelerator import accelerators_in_use
from .._device.sharing import loaded, other_holders, ranks_share_card_0
from .._diagnosis import advice
from .._diagnosis.advice import Holder, ranked, trainer_in_use
from .._diagnosis.reading import Reading
from .._diagnosis.wordings import TRAINERS
from .._memory.residents import GRADIENTS, STATE, WEIGHTS, residents
from .._plans.split.check import NO_ROOM
from .._sizes import format_size
from .._tree import bytes_in, tensors_in
from .records import Phase

if TYPE_CHECKING:
    from .step import Step

_FULL = 0.9  # of the room


def advise(
    step: "Step", place: str, reading: Reading, unwound: Any, against_neighbours: list[str]
) -> tuple[list[str], list[str]]:
    """Return the evidence, which begins with the largest holder, and the fixes in their order."""
    cards, record = accelerators_in_use(), next(reversed(step.models), None)
    devices = record.devices if record else {card.device for card in cards}
    room = _device.room(devices) or reading.allowed or reading.total
    trainer, wanted = trainer_in_use(record and record.owner(), unwound), reading.requested or 0
    fix, sizes = partial(advice.fix, trainer), residents.sizes(devices)
    with private.unobserved():
        found = residents.tensors()[WEIGHTS] if record else gc.get_objects()
        weights = [*{id(t): t for t in found if type(t) is nn.Parameter and not t.is_meta}.values()]
        is_wide = 2 * bytes_in(t for t in weights if t.dtype == torch.float32) > bytes_in(weights)
        sizes[WEIGHTS] = max(sizes[WEIGHTS], _device.bytes_on(devices, weights))
        made = _held_at_the_time(reading) - sum(sizes.values())
        if not record and any(f.f_code.co_name == "_apply" for f, _ in traceback.walk_tb(unwound)):
            sizes[WEIGHTS], wanted = bytes_in(weights), 0  # a model is on its way to the device
        _complete(sizes, weights, step, place)
    pile = Holder(max(made, 0), "tensors from before the step", [fix("before")])
    if record:
        first = max(step.models, key=lambda each: (each.pile.growth.per_step, -each.pile.size))
        pile, rate = first.pile.holder(first, unwound), first.pile.growth.per_step
        if rate and abs(wanted - first.pile.growth.size) <= 2 * rate:  # it is joined anew
            pile, made, wanted = pile._replace(size=pile.size + wanted), made + wanted, 0
        for each in step.models if room and pile.size > room / 2 else ():
            each.forget()  # once that is cured, their plans will be far too small
    made = max(made - pile.size, 0) + wanted
    if place == "optimizer.step()":  # it may not have stored what it has made so far
        sizes[STATE], made = max(sizes[STATE], made), 0
    (size, gradients, state), total = sizes.values(), sum(sizes.values())
    is_adam = state > 1.5 * gradients and "no Adam" in TRAINERS.get(trainer or "", ())
    less_state = fix("no Adam", state - gradients) if is_adam else fix("less state", state)
    holders = [
        Holder(state, "the optimizer's state", [less_state]),
        Holder(size, "the weights", [fix("half weights" if is_wide else "weights", total / 2)]),
        Holder(gradients, "the gradients", [fix("freeze", gradients + state)]),
        *(pile, _neighbours(against_neighbours)),
    ]
    is_hopeless = room and total > _FULL * room
    if not is_hopeless:
        holders.append(_activations(step, place, made, fix, bool(cards) and is_wide))
    evidence, fixes = ranked(holders, room)
    if is_hopeless:
        parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.items())
        evidence.append(f"No batch size helps. Before any batch: {parts}.")
    elif place == "backward" and step.open_graphs():
        fixes.append("Later steps will use a smaller plan. To begin with one, set micro_batch.")
    if ranks_share_card_0() and fix("card 0") not in fixes:  # it is their card that suffers
        return [*evidence, "Several ranks are using card 0."], [*fixes, fix("card 0")]
    return evidence, fixes


def _held_at_the_time(reading: Reading) -> int:
    used = reading.total - reading.free if reading.total and reading.free is not None else 0
    return (reading.allocated or used) + _device.on_host()


def _complete(sizes: dict[str, int], weights: list[Any], step: "Step", place: str) -> None:
    """Add the gradients and the optimizer's state that the step had yet to make."""
    is_in_eval = not any(getattr(each(), "training", True) for each in step.models.values())
    trains = step.is_training and (not is_in_eval or step.phase is not Phase.FORWARD)
    if trains and (place == "backward" or not sizes[GRADIENTS]):
        sizes[GRADIENTS] = bytes_in(each for each in weights if each.requires_grad)
    states = (each for optimizer in residents.optimizers for each in list(optimizer.state.items()))
    matrices = ((w, state) for w, state in states if torch.is_tensor(w) and w.dim() > 1)
    copies = max((sum(t.shape == w.shape for t in tensors_in(s)) for w, s in matrices), default=0)
    sizes[STATE] = max(sizes[STATE], copies * sizes[GRADIENTS])


def _activations(step: "Step", place: str, size: int, fix: Any, could_mix: bool) -> Holder:
    if (record := next(reversed(step.models), None)) is None:
        return Holder(size, "what the failing line makes", [fix("line")])
    recipe, is_forward = record.recipe, place in ("forward", "accumulate")
    was_split = is_forward and recipe.layout and not (recipe.reason and step.options.exact)
    is_held_back = was_split and step.options.min_micro_batch > 1
    one_is_too_many = (was_split or recipe.reason == NO_ROOM) and not is_held_back
    batch = "batch" if step.is_training else "batch, no graph"
    applies = {
        "no_grad": step.is_training and not getattr(record.owner(), "training", True),
        "min_micro_batch": is_held_back,
        batch: record.samples != 1 and not one_is_too_many,
        "samples": True,
        "mixed": could_mix and not record.is_mixed,
    }
    fixes = [fix(change, size / 2, samples=record.samples) for change in applies if applies[change]]
    note = "The model is in eval mode, but keeps its graph for a backward."
    return Holder(size, "the batch's activations", fixes, note if applies["no_grad"] else "")


def _neighbours(fixes: list[str]) -> Holder:
    crowded = (each.memory() for each in accelerators_in_use() if other_holders(each))
    size = max((each.outside for each in crowded if each), default=0)
    if not ranks_share_card_0():
        return Holder(size, "another process", fixes)
    note = f"Every rank loads {format_size(loaded.on_card_0)} of checkpoints onto card 0."
    fixes = [advice.fix(None, "card 0")]
    return Holder(size, "this job's other ranks", fixes, note if loaded.on_card_0 else "")
