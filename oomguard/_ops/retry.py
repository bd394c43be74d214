"""Run one operation again after making room for it."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from .. import _device
from .. import _torch_private as private
from .._errors import Failure, OOMGuardError, recognise
from .._kinds import Kind
from .._spill import cap
from .._tree import tensors_in
from .effects import effects_of
from .evict import Graphs
from .undo import never, prepare_undo


class Context(Protocol):
    """What retrying needs from the step that it happens in."""

    graphs: Graphs

    def rescued(self, freed: int) -> None:
        """Note that an operation fitted after ``freed`` bytes were moved off the device."""

    def waits(self, failure: Failure | None) -> Iterator[None]:
        """Yield each time that more memory has come within reach."""

    def give_up(self, failure: Failure, verdict: str) -> OOMGuardError: ...


def retrying(
    context: Context,
    func: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    when: Callable[[], bool] | None = None,
) -> Any:
    """Call ``func``, freeing more each time that it runs out of memory.

    If ``when`` says no at the first failure, that error goes to the caller instead.
    """
    kwargs = kwargs or {}
    effects, undo, remedies = effects_of(func), None, None
    while True:
        try:
            if undo is None and (not effects.plain or "out" in kwargs or "inplace" in kwargs):
                undo = prepare_undo(func, effects, args, kwargs)
            with cap.holding(undo is not never):
                result = func(*args, **kwargs)
            break
        except RuntimeError as error:
            failure = recognise(error)
            if failure is None or (remedies is None and when is not None and not when()):
                raise
            if failure.kind is Kind.MAYBE_OOM and (remedies is not None or effects.once):
                raise  # it was not memory after all
        # Out here the exception is gone, and with it the failed attempt's tensors.
        name = getattr(func, "__name__", "an operation")
        if undo is not None and not undo():
            what = "is shared with other ranks" if effects.collective else "may be half done"
            raise context.give_up(
                failure, f"{name} ran out of memory and {what}, so it was not repeated."
            )
        context.graphs.host_is_short |= failure.cause == "host_memory"
        remedies = remedies or _Remedies(context, failure, (args, kwargs))
        if not remedies.apply_next():
            raise context.give_up(failure, f"{name} does not fit, even with all else moved aside.")
    if remedies is not None:
        context.rescued(remedies.freed)
    return result


class _Remedies:
    def __init__(self, context: Context, failure: Failure, operands: Any) -> None:
        context.graphs.note(operands)
        self._context = context
        self._applied = 0
        self._waits = context.waits(failure)
        self.freed = 0

    def apply_next(self) -> bool:
        self._applied += 1
        if self._applied > 2:
            return next(self._waits, False) is None
        if self._applied == 2:
            for resort in self._context.graphs.last_resorts:
                resort()
            _device.free_cache(collect=True)
        self.freed += self._context.graphs.evict()
        _device.free_cache()
        return True


class Retry(private.DispatchMode):
    """Retries each operator that runs out of memory. It follows backward onto other threads."""

    def __init__(
        self, context: Context, when: Callable[[], bool] | None = None, *, quiet: bool = True
    ) -> None:
        super().__init__()
        self.is_quiet = quiet
        self._context, self._when = context, when

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = retrying(self._context, func, args, kwargs, self._when)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)):
            self._context.graphs.note_results(result)
        return result
