"""The picture for ``oomguard report --plot``."""

import os
from typing import Any

from matplotlib.figure import Figure


def draw(runs: dict[str, list[dict[str, Any]]], path: str, log: str) -> None:
    if os.path.exists(path) and log != "-" and os.path.samefile(path, log):
        raise ValueError("it would overwrite the log")
    figure = Figure(figsize=(8, 5), layout="constrained")
    memory, pieces = figure.subplots(2, sharex=True)
    for index, (name, run) in enumerate(runs.items()):
        colour, first = f"C{index}", index == 0
        steps = [each for each in run if each["kind"] == "step"]
        held, room, size = (_series(steps, key) for key in ("memory", "room", "micro_batch"))
        label = name if len(runs) > 1 else "held after the forward"
        memory.step(held[0], [value / 2**20 for value in held[1]], colour, where="mid", label=label)
        limit = [value / 2**20 for value in room[1]]
        memory.step(room[0], limit, "k--", where="mid", lw=1, label="room" if first else None)
        pieces.step(*size, colour, where="mid")
        failed = {each["step"] for each in run if each["kind"] in ("recovered", "failed")}
        rough = _series([step for step in steps if not step["exact"]], "micro_batch")
        short = _series([step for step in steps if step["step"] in failed], "micro_batch")
        if rough[0]:
            pieces.plot(*rough, "s", color="orange", ms=3, label="approximate" if first else None)
        pieces.plot(*short, "rx", label="memory ran out" if first else None)
        if not held[0]:
            memory.set_title("This device's memory could not be measured.", fontsize=9)
    memory.set(ylabel="memory (MiB)", ylim=(0, 1.05 * memory.get_ylim()[1]))
    pieces.set(ylabel="micro-batch (samples)", xlabel="step", ylim=(0, 1.05 * pieces.get_ylim()[1]))
    for axes in (memory, pieces):
        axes.grid(alpha=0.3)
        axes.legend(fontsize=9)
    figure.savefig(path, dpi=100)


def _series(steps: list[dict[str, Any]], key: str) -> tuple[list[int], list[int]]:
    known = [step for step in steps if step[key] is not None]
    return [step["step"] for step in known], [step[key] for step in known]
