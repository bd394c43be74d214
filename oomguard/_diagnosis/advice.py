"""From who holds the memory to the change that would shrink it."""

import sys
import traceback
from types import TracebackType
from typing import Any, NamedTuple

from .._sizes import format_size as size
from .wordings import ADVICE, TRAINERS

_WORTH_ADVICE = 0.2  # of all that is held


class Holder(NamedTuple):
    size: int
    name: str
    fixes: list[str]
    note: str = ""


def ranked(holders: list[Holder], room: int | None) -> tuple[list[str], list[str]]:
    """Return the evidence, which begins with the largest holder, and the fixes in their order."""
    holders = sorted((each for each in holders if each.size > 0), key=lambda each: -each.size)
    if not holders:
        return [], []
    (first, *rest), total = holders, sum(each.size for each in holders)
    evidence = [f"The largest holder is {first.name}: {size(first.size)}"]
    evidence[0] += f", with room for {size(room)} in all." if room else "."
    shown = [each for each in holders if each is first or each.size > _WORTH_ADVICE * total]
    evidence += [each.note for each in shown if each.note]
    if listed := [f"{e.name} {size(e.size)}" for e in rest if e.size > total / 100]:
        evidence.append(f"The others: {', '.join(listed)}.")
    return evidence, [fix for each in shown for fix in each.fixes]


def trainer_in_use(model: object, unwound: TracebackType | None = None) -> str | None:
    """Look at this thread's frames, and at those that an error has already left."""
    if type(model).__module__ == "models.yolo":
        return "yolov5"
    # A frame that held itself would keep its callers' tensors until the next collection.
    frames = (*traceback.walk_stack(sys._getframe(1)), *traceback.walk_tb(unwound))
    names = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    homes = {who: tuple(each["modules"]) for who, each in TRAINERS.items()}
    return next((who for who in homes if any(n.startswith(homes[who]) for n in names)), None)


def fix(trainer: str | None, change: str, saves: float = 0, **others: Any) -> str:
    """Word a change, with the trainer's own option for it if there is one."""
    known = TRAINERS.get(trainer or "", {})
    option = f" ({known['name']}: {known[change]})" if change in known else ""
    return ADVICE[change].format(saves=size(saves), **others) + option
