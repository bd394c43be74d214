"""Learned plans as plain data, for checkpoints. ``docs/reference.md`` gives the format."""

import warnings
from typing import Any

from torch import nn

from .._plans.planner import History, Plan, Run, Sizes
from .records import Model, models

VERSION = 3
Entry = dict[str, Any]


def export_plans(root: nn.Module) -> list[Entry]:
    """Return what was learned under pressure, for ``root`` and the models inside it."""
    entries = []
    for name, module in root.named_modules():
        model = models.get(module) or Model()
        live = {r.kind: (r.history, r.room) for r in model.records.values() if r.history.limits}
        for kind, (history, room) in (model.inherited | live).items():
            # What overflow can hold depends on the host, and is found out anew.
            runs = (each for each in history.limits.values() if not each.plan.overflow)
            limits = [[each.elements, each.plan.share, each.free] for each in runs]
            sizes = [*map(list, history.sizes.points)]
            names = {"module": name, "kind": kind, "room": room}
            entries.append(names | {"limits": limits, "sizes": sizes})
    return entries


def import_plans(root: nn.Module, entries: list[Entry]) -> None:
    """Keep ``entries`` for when their models are first called with that kind of input."""
    modules = dict(root.named_modules())
    for entry in (each for each in entries if each["module"] in modules):
        history, model = History(), models.setdefault(modules[entry["module"]], Model())
        history.sizes = Sizes([(elements, size) for elements, size in entry["sizes"]])
        for elements, share, free in entry["limits"]:
            history.limits[elements.bit_length()] = Run(Plan(keep=share), elements, free)
        model.inherited[entry["kind"]] = history, entry["room"]


def migrated(state: dict[str, Any]) -> dict[str, Any] | None:
    """Return ``state`` in today's format. Warn and return None if this release cannot read it."""
    if state.get("version") in (1, 2):
        return state | {"version": VERSION, "plans": [*map(_with_limits, state["plans"])]}
    if state.get("version") == VERSION:
        return state
    warnings.warn(
        f"oomguard: this checkpoint's plans are in format {state.get('version')!a}, and this "
        f"release reads formats up to {VERSION}. They will be learned again.",
        stacklevel=2,
    )
    return None


def _with_limits(entry: Entry) -> Entry:
    """Formats 1 and 2 list what has failed. Take the roomiest fit under that, or else half."""
    limits = []
    for load in sorted({each["load"] for each in entry["failed"]}):
        high = min(_share(each) for each in entry["failed"] if each["load"] == load)
        fits = (_share(each) * each["load"] / load for each in entry.get("fitted", ()))
        limits.append([load, max((each for each in fits if each < high), default=high / 2), None])
    kept = {name: entry[name] for name in ("module", "kind", "room")}
    return kept | {"limits": limits, "sizes": entry.get("sizes", [])}


def _share(run: Entry) -> float:
    sheds = run["recompute"] or run["offload"]
    return float(run.get("keep") or (1 / 32 if sheds else 1) / run["pieces"])
