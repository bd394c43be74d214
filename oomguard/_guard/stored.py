"""Learned plans as plain data, for checkpoints. ``docs/reference.md`` gives the format."""

import warnings
from typing import Any

from torch import nn

from .._plans.planner import History, Plan, Run, Sizes
from .records import Model, models

VERSION = 2
Entry = dict[str, Any]
_PLAN = "pieces", "recompute", "offload", "keep"


def export_plans(root: nn.Module) -> list[Entry]:
    """Return what was learned under pressure, for ``root`` and the models inside it."""
    entries = []
    for name, module in root.named_modules():
        if (model := models.get(module)) is None:
            continue
        live = {r.kind: (r.history, r.room) for r in model.records.values() if r.history.failures}
        for kind, (history, room) in (model.inherited | live).items():
            if history.failures:
                entries.append({"module": name, "kind": kind, "room": room} | _plain(history))
    return entries


def import_plans(root: nn.Module, entries: list[Entry]) -> None:
    """Keep ``entries`` for when their models are first called with that kind of input."""
    modules = dict(root.named_modules())
    for entry in entries:
        if entry["module"] in modules:
            model = models.setdefault(modules[entry["module"]], Model())
            model.inherited[entry["kind"]] = _history(entry), entry["room"]


def migrated(state: dict[str, Any]) -> dict[str, Any] | None:
    """Return ``state`` in today's format. Warn and return None if this release cannot read it."""
    if state.get("version") == 1:
        plans = [
            entry
            | {"failed": [f | {"keep": None, "least": -(-f["load"] // 2)} for f in entry["failed"]]}
            | {"fitted": [], "sizes": [], "reach": None}
            for entry in state["plans"]
        ]
        state = state | {"version": 2, "plans": plans}
    if state.get("version") == VERSION:
        return state
    warnings.warn(
        f"oomguard: this checkpoint's plans are in format {state.get('version')!a}, and this "
        f"release reads formats up to {VERSION}. They will be learned again.",
        stacklevel=2,
    )
    return None


def _plain(history: History) -> Entry:
    # What overflow can hold depends on the host, and is found out anew.
    failures = [each for each in history.failures if not each.plan.overflow]
    return {
        "failed": [_entry(each) | {"late": each.late, "least": each.least} for each in failures],
        "fitted": [_entry(each) for each in history.fits if not each.plan.overflow],
        "sizes": [list(point) for point in history.sizes.points],
        "reach": None,
    }


def _entry(run: Run) -> Entry:
    return {name: getattr(run.plan, name) for name in _PLAN} | {"load": run.elements}


def _history(entry: Entry) -> History:
    history = History()
    history.failures = [_run(e)._replace(late=e["late"], least=e["least"]) for e in entry["failed"]]
    history.fits = list(map(_run, entry["fitted"]))
    history.sizes = Sizes([(elements, size) for elements, size in entry["sizes"]])
    return history


def _run(entry: Entry) -> Run:
    return Run(Plan(**{name: entry[name] for name in _PLAN}), entry["load"])
