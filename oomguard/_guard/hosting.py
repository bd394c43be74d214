"""Between model calls, decide what lives in host memory, and tell the user of it.

Weights move only here, because inside a call an extension may have their addresses in hand.
"""

from typing import TYPE_CHECKING, Any

from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.accelerator import accelerators, is_capturing
from .._memory import slack
from .._memory.residents import GRADIENTS, STATE, WEIGHTS, residents
from .._plans.call import Call
from .._report.reporter import listed
from .._report.summary import takes_so_long
from .._sizes import format_size
from .records import Record

if TYPE_CHECKING:
    from .step import Step

_TO_TIME = 4  # beginnings of steps. The first step may also find its plan, and pin memory.
_LEAST_ROOM, _MOST_ROOM = 1 / 32, 1 / 2  # of the card, for a model that overflows to work in


def has_weights_on_host(call: Call) -> bool:
    if not fallback.state.overflowed or call.card is None:
        return False
    with private.unobserved():
        weights = filter(private.storage_id, call.weights.all)
        return any(fallback.holds(weight.untyped_storage()) for weight in weights)


def make_way(step: "Step", call: Call, record: Record) -> bool:
    """Prepare for overflow. Say whether moving the optimizer's state, which costs less, may do."""
    if call.card and not record.working_room and residents.clear(call.card, [STATE], 1.0):
        return True
    clear_the_card(step, call, record)
    return False


def clear_the_card(step: "Step", call: Call, record: Record) -> None:
    """Give the operations of a model that overflows room to work in, unless they have enough."""
    if call.card is not None and (residents.is_cramped or not record.working_room):
        wanted = _MOST_ROOM if call.has_graph else 2 * record.working_room or _LEAST_ROOM
        record.working_room = min(wanted, _MOST_ROOM)
        if not call.has_graph:
            residents.swap_for_first_weights(call.card)
        residents.clear(call.card, (STATE, GRADIENTS, WEIGHTS), record.working_room)
        step.measure_cap(call.devices)
        slack.make_handles(call.card, convolves=call.traits.convolves)
    residents.is_cramped = False


def count_step(step: "Step", model: Any, record: Record) -> None:
    peak = fallback.begin_step(model)
    overflowed = bool(peak) and residents.are_overflowing
    residents.count_step()
    cards = [each for each in accelerators(record.devices) if each.device.type == "cuda"]
    residents.models.add(model)
    if not cards or not (peak or residents.shortfall) or is_capturing(cards[0].device):
        record.overflowing_steps = 0
        return
    shortfall, residents.shortfall = residents.shortfall, 0
    residents.move_out(cards[0], (STATE, GRADIENTS), shortfall)
    if fallback.state.workspaces:
        slack.make_handles(cards[0], convolves=record.traits.convolves)
    if fallback.state.overflowed:
        step.reporter.overflowed()
    record.overflowing_steps = (record.overflowing_steps + 1) * overflowed
    if record.overflowing_steps == _TO_TIME and "host memory" not in record.announced:
        record.announced.add("host memory")
        sizes = residents.on_host()
        sizes["other tensors"] = max(peak - sum(sizes.values()), 0)
        takes = takes_so_long(*record.pace.times(True), is_helped=True) or ""
        message = f"host memory holds {listed(sizes)} for the card (exact). {takes}".strip()
        step.reporter.event("planned", message, model=record.name, plan="overflow")
    if moved := residents.bring_back(cards):
        message = f"moved {format_size(moved)} back from host memory to the card."
        log = not any(residents.on_host().values())
        step.reporter.event("grew", message, log=log, model=record.name, plan="overflow")
