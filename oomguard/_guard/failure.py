"""The final error: the verdict, the largest holder and its fix, the evidence, and the state."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING

import torch

from .. import _fallback as fallback
from .._device.accelerator import accelerators_in_use
from .._device.sharing import freer_card, other_holders, rank
from .._device.spilling import cap
from .._diagnosis.causes import Diagnosis, Facts, diagnose
from .._diagnosis.reading import Reading
from .._diagnosis.wordings import Kind
from .._errors import Failure, OOMGuardError, guard_error, recognise
from .._fallback import budget
from .._machine import host
from .._memory.host import why_no_spill
from .._memory.residents import residents
from .._report.events import log_line
from .._report.reporter import with_line
from .holders import advise
from .records import Phase, Record

if TYPE_CHECKING:
    from .step import Step

_UNCHANGED = "This step has not reached the optimizer, so the weights are unchanged"


@contextmanager
def explaining(step: "Step", place: str, running: Record | None = None) -> Iterator[None]:
    """Surround work that may spill. A shortage leaves it as our error."""
    try:
        try:
            yield
        finally:
            step.note_spills(place, running)
    except (RuntimeError, MemoryError) as error:
        if not (ours := explained(step, error, place)):
            raise
        for record in {*step.open_graphs(), *filter(None, [running])}:
            record.history.note_spill(None)  # so that later steps take a smaller plan
        raise ours from error


def explained(step: "Step", error: BaseException, place: str) -> OOMGuardError | None:
    """Return our error for PyTorch's, if that is a shortage. Its frames let go of their tensors."""
    if (failure := recognise(error)) is None or failure.kind is Kind.MAYBE_OOM:
        return None
    # Those frames may be all that keeps them alive, and the explanation has to look at them.
    _kept = [model() for model in step.models.values()], list(residents.optimizers)
    traceback.clear_frames(error.__traceback__)
    verdict = f"{place} does not fit, and cannot be redone."
    return final_error(step, failure, place, verdict, unwound=error.__traceback__)


def adopt(step: "Step", error: BaseException) -> None:
    """Turn PyTorch's error into ours in place, for a hook that sees it pass but may not raise."""
    if type(error) is torch.OutOfMemoryError and (ours := explained(step, error, step.place)):
        error.__class__, error.args = OOMGuardError, ours.args
    else:
        log_failure(step, error)


def log_failure(step: "Step", error: BaseException | None) -> None:
    """Explain an error that has passed through no frame of ours, and so is still PyTorch's."""
    if error is not None and (ours := explained(step, error, step.place)):
        log_line(str(ours).partition("\n")[2])


def explain_denial(step: "Step") -> None:
    """Like `log_failure`, for an error that the user's code has caught: only its sizes are left."""
    if fallback.state.denials and fallback.state.limit:
        verdict = f"{step.place} did not fit, and PyTorch has raised its error."
        log_line(str(final_error(step, None, step.place, verdict)).partition("\n")[2])
    fallback.take_denials()


def final_error(
    step: "Step",
    failure: Failure | None,
    place: str,
    verdict: str,
    *evidence: str,
    unwound: TracebackType | None = None,
) -> OOMGuardError:
    on_rank = "" if rank() is None else f" on rank {rank()}"
    details = [f"Memory ran out{on_rank} in {with_line(place)}."] * bool(failure) + [*evidence]
    devices = {device for record in step.models for device in record.devices}
    devices = devices or {card.device for card in accelerators_in_use()}
    if no_overflow := budget.latest_denial() if fallback.take_denials() else why_no_spill(devices):
        details.append(f"Overflow into host memory could not help: {no_overflow}.")
    if step.waited:
        details.append(f"Not enough came free in a wait of {step.waited:.0f} s.")
    fixes = ["Raise host_memory, so that the guard may keep more in the host's memory."]
    fixes = fixes * ("host_memory" in str(details))
    if failure is not None:
        reading, holders, changes = failure.reading, list[str](), list[str]()
        diagnosis = _diagnosis(reading)
        had_room = diagnosis.cause == "host_memory" and reading.kind is not Kind.HOST_OOM
        if not had_room and not reading.is_corrupt:
            holders, changes = advise(step, place, reading, unwound, diagnosis.fixes)
        fixes = [*changes, *fixes, *(fix for fix in diagnosis.fixes if fix not in changes)]
        lead = [holders.pop(0), f"Try: {fixes.pop(0)}"] if holders and fixes else []
        details = [*lead, *holders, *details, diagnosis.summary, *diagnosis.evidence]
    details += [_state(step.phase, place), *(f"Try: {fix}" for fix in fixes)]
    if step.phase in (Phase.OPTIMIZER, Phase.NEXT_OPTIMIZER, Phase.CLOSURE):
        step.phase = Phase.STEPPED  # the error is leaving the optimizer, which no hook will show
    step.reporter.event("failed", verdict, log=False, where=place)
    return guard_error(failure, verdict, *details)


def _state(phase: Phase, place: str) -> str:
    if place == "optimizer.step()":
        return "The weights may be partly updated: do not step again, but load a checkpoint."
    weights = "An optimizer has already stepped" if phase is Phase.STEPPED else _UNCHANGED
    if place == "backward":
        return f"{weights}. The gradients are incomplete: zero them before the next step."
    if phase in (Phase.BACKWARD, Phase.STEPPED):
        return f"{weights}. The gradients hold what backward has added so far."
    return f"{weights}. Earlier gradients are intact."


def _diagnosis(reading: Reading) -> Diagnosis:
    cards, free = accelerators_in_use(), host.available()
    if cards and not any(map(cap.is_the_users, cards)):
        reading = replace(reading, allowed=None)
    crowded = next(((card, who) for card in cards if (who := other_holders(card))), None)
    facts = Facts(
        guarded=True,
        windows=os.name == "nt",
        holders=crowded and crowded[1],
        freer_card=crowded and freer_card(crowded[0]),
        host_available=free,
        host_is_short=free is not None and free < 2 * host.SPARE,
        is_advised=True,
    )
    return diagnose(reading, facts)
