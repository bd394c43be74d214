"""From who holds the memory to the change that would shrink it."""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple

from .._sizes import format_size as size
from .wordings import TRAINERS

_WORTH_ADVICE = 0.2  # of all that is held
_FULL = 0.9  # of the room
ON_CARD_0 = (
    "Load checkpoints with map_location='cpu', and call torch.cuda.set_device(local_rank) first."
)
_SHARING = "Several ranks are using card 0."


@dataclass(frozen=True)
class Case:
    """A step that did not fit. Sizes are in bytes."""

    room: int | None = None
    weights: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0  # with the batch, and the allocation that failed
    leak: int = 0  # that earlier steps have left
    traceback: int = 0
    other_tensors: int = 0
    other_processes: int = 0
    per_step: int = 0  # of the leak
    line: str | None = None  # that makes the leak
    ranks_share_card_0: bool = False
    loaded_onto_card_0: int = 0  # by this rank, from checkpoints
    trainer: str | None = None
    samples: int | None = None
    has_graph: bool = False
    is_in_eval: bool = False
    has_float32: bool = False
    could_mix_precision: bool = False
    fits_in_part: bool = True  # a smaller batch may
    is_held_back: bool = False  # by min_micro_batch


class Holder(NamedTuple):
    size: int
    name: str
    fixes: list[str]
    note: str = ""


def advise(case: Case, against_neighbours: list[str]) -> tuple[list[str], list[str]]:
    """Return the evidence, which begins with the largest holder, and the fixes in their order."""
    resting = [_optimizer_state(case), _weights(case), _gradients(case)]
    holders = [*resting, *_others(case, against_neighbours)]
    is_hopeless = bool(case.room) and sum(each.size for each in resting) > _FULL * (case.room or 0)
    if not is_hopeless:
        holders.append(_activations(case))
    holders = sorted((each for each in holders if each.size > 0), key=lambda each: -each.size)
    if not holders:
        return [], []
    first, *rest = holders
    total, room = sum(each.size for each in holders), case.room
    evidence = [f"The largest holder is {first.name}: {size(first.size)}"]
    evidence[0] += f", with room for {size(room)} in all." if room else "."
    shown = [each for each in holders if each is first or each.size > _WORTH_ADVICE * total]
    evidence += [each.note for each in shown if each.note]
    if listed := [f"{e.name} {size(e.size)}" for e in rest if e.size > total / 100]:
        evidence.append(f"The others: {', '.join(listed)}.")
    if is_hopeless:
        parts = f"weights {size(case.weights)}, gradients {size(case.gradients)}"
        state = f"optimizer state {size(case.optimizer_state)}"
        evidence.append(f"No batch size helps. Before any batch: {parts}, {state}.")
    fixes = [fix for each in shown for fix in each.fixes]
    if case.ranks_share_card_0 and ON_CARD_0 not in fixes:  # it is their card that suffers
        evidence, fixes = [*evidence, _SHARING], [*fixes, ON_CARD_0]
    return evidence, fixes


def trainer_in_use(model: object, unwound: TracebackType | None = None) -> str | None:
    """Look at this thread's frames, and at those that an error has already left."""
    if type(model).__module__ == "models.yolo":
        return "yolov5"
    # A frame that held itself would keep its callers' tensors until the next collection.
    frames = (*traceback.walk_stack(sys._getframe(1)), *traceback.walk_tb(unwound))
    names = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    homes = {who: tuple(each["modules"]) for who, each in TRAINERS.items()}
    return next((who for who in homes if any(n.startswith(homes[who]) for n in names)), None)


def against_a_leak(trainer: str | None, has_graph: bool) -> str:
    text = "Store loss.item() and output.detach().cpu(), not tensors, and reset metrics."
    return text + _option(trainer, "leak" if has_graph else "leak, no graph")


def made_at(line: str | None) -> str:
    return f"The tensors that stay were made at {line}. " if line else ""


def _option(trainer: str | None, change: str) -> str:
    known = TRAINERS.get(trainer or "", {})
    return f" ({known['name']}: {known[change]})" if change in known else ""


def _weights(case: Case) -> Holder:
    fix = "Use a smaller model, or load this one in 8 or 4 bits."
    if case.has_float32:
        saves = size((case.weights + case.gradients + case.optimizer_state) / 2)
        fix = f"Keep the weights in bfloat16, which saves {saves}, or use a smaller model."
        fix += _option(case.trainer, "half weights")
    return Holder(case.weights, "the weights", [fix])


def _gradients(case: Case) -> Holder:
    saves = size(case.gradients + case.optimizer_state)
    fix = f"Train fewer weights: freeze layers or use LoRA, which saves up to {saves}."
    return Holder(case.gradients, "the gradients", [fix + _option(case.trainer, "freeze")])


def _optimizer_state(case: Case) -> Holder:
    fix = (
        "Use an optimizer with less state, such as torch.optim.Adafactor, which saves nearly "
        f"{size(case.optimizer_state)}.{_option(case.trainer, 'less state')}"
    )
    if case.optimizer_state > 1.5 * case.gradients and _option(case.trainer, "no Adam"):
        saves = size(case.optimizer_state - case.gradients)
        fix = f"Use SGD, whose state is {saves} smaller.{_option(case.trainer, 'no Adam')}"
    return Holder(case.optimizer_state, "the optimizer's state", [fix])


def _activations(case: Case) -> Holder:
    fixes, note, trainer, half = [], "", case.trainer, size(case.activations / 2)
    if case.samples is None:  # no model has been given a batch
        fix = "Make that tensor smaller, keep it on the host, or work on it by in_pieces()."
        return Holder(case.activations, "what the failing line makes", [fix])
    if case.has_graph and case.is_in_eval:
        note = "The model is in eval mode, but keeps its graph for a backward."
        fixes.append("If this is validation, put it inside 'with torch.no_grad():'.")
    if case.is_held_back:
        fixes.append("Lower min_micro_batch, so that the guard may make smaller pieces.")
    if case.samples > 1 and case.fits_in_part:
        change = "batch" if case.has_graph else "batch, no graph"
        fix = f"Use a smaller batch than {case.samples}: half as many samples save about {half}."
        fixes.append(fix + _option(trainer, change))
    fix = "Use smaller samples, such as shorter texts or smaller pictures: half saves about"
    fixes.append(f"{fix} {half}.{_option(trainer, 'samples')}")
    if case.could_mix_precision:
        fix = f"Use mixed precision (torch.autocast), which saves up to {half}."
        fixes.append(fix + _option(trainer, "mixed"))
    return Holder(case.activations, "the batch's activations", fixes, note)


def _others(case: Case, against_neighbours: list[str]) -> Iterator[Holder]:
    note = f"Memory held between steps grew by {size(case.per_step)} a step. {made_at(case.line)}"
    fix = against_a_leak(case.trainer, case.has_graph)
    yield Holder(case.leak, "what earlier steps left", [fix], note.strip())
    fix = (
        "Run a line that fails, such as 1/0, to replace that traceback. "
        "In a plain console, traceback.clear_frames(sys.last_traceback) does too."
    )
    note = f"The last traceback still holds {size(case.traceback)} of tensors."
    yield Holder(case.traceback, "the last error's traceback", [fix], note)
    fix = "Keep data on the host and move one batch at a time, and del what is no longer used."
    yield Holder(case.other_tensors, "tensors from before the step", [fix])
    if case.ranks_share_card_0:
        note = _SHARING
        if case.loaded_onto_card_0:
            note = f"Every rank loads {size(case.loaded_onto_card_0)} of checkpoints onto card 0."
        yield Holder(case.other_processes, "this job's other ranks", [ON_CARD_0], note)
    else:
        yield Holder(case.other_processes, "another process", against_neighbours)
