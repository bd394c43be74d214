"""One step's line in the event log."""

import time
from typing import Any

from .. import _device, _journal, _ranks
from .._planner.ladder import WHOLE, Plan
from .._plans.call import Call
from .wording import fields_of


class Summary:
    def __init__(self, number: int) -> None:
        self._number, self._began = number, time.perf_counter()
        self._fields: dict[str, Any] = {}
        self._need = -1

    @property
    def micro_batch(self) -> int | None:
        return self._fields.get("micro_batch")

    def add_call(self, call: Call, plan: Plan, samples: int | None, *, training: bool) -> None:
        """Sum up the step by its first call, unless a later one needed more."""
        need = (plan != WHOLE) + (not plan.exact)
        if need > self._need:
            self._need = need
            self._fields |= {"training": training, **fields_of(plan, samples)}
        if _journal.is_on():
            held = max(_device.allocated(call.devices) or 0, self._fields.get("memory") or 0)
            self._fields |= {"memory": held or None, "room": _device.room(call.devices)}

    def cut_outside(self, plan: Plan, samples: int) -> None:
        """Sum up the step by how an observer cut its batch."""
        self._need = 1
        self._fields |= fields_of(plan, samples)

    def write(self) -> None:
        fields, self._fields, self._need = self._fields, {}, -1
        if "memory" in fields:
            seconds = round(time.perf_counter() - self._began, 6)
            stamp = {"kind": "step", "step": self._number, "rank": _ranks.rank()}
            _journal.write(stamp | {"seconds": seconds} | fields)
