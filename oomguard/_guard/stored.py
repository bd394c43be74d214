"""Learned plans as plain data, for checkpoints. ``docs/lightning.md`` gives the format."""

import warnings
from typing import Any

from torch import nn

from .._planner.history import Failed, Learned
from .._planner.ladder import Plan
from .records import Inherited, known, peek

VERSION = 1


def export_plans(root: nn.Module) -> list[dict[str, Any]]:
    """Return what is known not to fit, for ``root`` and the models inside it."""
    entries = []
    for name, module in root.named_modules():
        if (model := peek(module)) is None:
            continue
        live = {r.name: Inherited(r.history.learned, r.room) for r in model.records.values()}
        for kind, (learned, room) in (model.inherited | live).items():
            if failed := [_plain(each) for each in learned.failures if each.plan.keep is None]:
                entries.append({"module": name, "kind": kind, "room": room, "failed": failed})
    return entries


def import_plans(root: nn.Module, entries: list[dict[str, Any]]) -> None:
    """Keep ``entries`` for when their models are first called with that kind of input."""
    modules = dict(root.named_modules())
    for entry in entries:
        if entry["module"] in modules:
            failures = [
                Failed(Plan(f["pieces"], f["recompute"], f["offload"]), f["load"], f["late"])
                for f in entry["failed"]
            ]
            known(modules[entry["module"]]).inherited[entry["kind"]] = Inherited(
                Learned(failures), entry["room"]
            )


def is_readable(state: dict[str, Any]) -> bool:
    """Say whether this release knows the format, and warn if it does not."""
    if state.get("version") != VERSION:
        warnings.warn(
            f"oomguard: this checkpoint's plans are in format {state.get('version')!a}, and this "
            f"release reads format {VERSION}. They will be learned again.",
            stacklevel=2,
        )
    return state.get("version") == VERSION


def _plain(failure: Failed) -> dict[str, Any]:
    plan = failure.plan
    method = {"pieces": plan.pieces, "recompute": plan.recompute, "offload": plan.offload}
    return method | {"load": failure.load, "late": failure.late}
