"""How plans are put to the user: in words, and as the fields of an event."""

from typing import Any

from .._planner.ladder import Plan

FORBID = "exact=True forbids this."


def describe(plan: Plan, samples: int | None) -> str:
    """Say what a plan does, in words that can follow "running"."""
    text = "the whole batch"
    if plan.pieces > 1 and samples:
        size = plan.largest_piece(samples)
        uneven = size * plan.pieces > samples
        text = f"{samples} samples as {plan.pieces} x {'up to ' * uneven}{size}"
    extras = " and ".join(["recomputing"] * plan.recompute + ["offloading"] * plan.offload)
    return f"{text}, {extras} activations" if extras else text


def fields_of(plan: Plan, samples: int | None) -> dict[str, Any]:
    size = samples and plan.largest_piece(samples)
    return {"plan": plan.name, "exact": plan.exact, "batch": samples, "micro_batch": size}
