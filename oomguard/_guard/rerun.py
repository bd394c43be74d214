"""May a call be made a second time? If so take it back, and if not say why."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from .. import _device
from .. import _torch_private as private
from .._contents import any_lazy
from .._objects import Opaque
from .._ops.retry import Retry, retrying
from .._ops.watch import EDITS, Watch
from .._planner.ladder import WHOLE, Plan
from .._plans.call import Call, Irreversible, Leak, Start
from .._plans.trial import Strict
from .records import Record, known
from .step import Step

_MUCH = 0.01  # of the weights' size


class Spoiled(Exception):
    """The forward has done something that cannot be undone. The message says what."""


class Rerun:
    def __init__(self, step: Step, call: Call, record: Record) -> None:
        self._step, self._call, self._record = step, call, record
        self.start: Start  # only without an obstacle
        self._obstacle = self._find_obstacle() or self._take_start()
        if self._obstacle:
            call.forget_inputs()
        self._watch: Watch | None = None
        self._failed_unwatched = False  # an attempt was given up, and nobody saw what it did

    @property
    def refusal(self) -> str | None:
        """Why the call cannot be made a second time, if it cannot."""
        return self._obstacle or self._record.runs_once

    def cover(self, plan: Plan, stack: ExitStack, *, last: bool) -> bool:
        """Enter the modes that an attempt needs, and say whether it is watched.

        A model that is known and runs whole needs none.
        """
        step, call = self._step, self._call
        watch = self._watch = self._choose_watch(plan)
        if self.refusal and not plan.offload and not step.is_armed():
            self._watch = None
            return False
        if self.refusal or plan.offload or last:
            stack.enter_context(Retry(step))
        elif watch is not None and plan == WHOLE:
            # Nothing is known of this forward yet. Once it has done something that cannot be
            # undone, it is carried through operation by operation instead of being given up.
            edits = self.start.edits
            stack.enter_context(Retry(step, when=lambda: bool(watch.objection) or edits.seen()))
        if watch is not None:
            stack.enter_context(watch)
        return watch is not None and call.has_graph

    def _choose_watch(self, plan: Plan) -> Watch | None:
        # Watching a model that runs once lets it off if it only set itself up in its first forward.
        wanted = self._record.runs_once or not self._record.watched or self._failed_unwatched
        if self._obstacle or not wanted or (plan == WHOLE and self._call.is_compiled):
            return None
        if not self._record.watched:
            private.route_new_operators()
        lenient = self._record.runs_once or (plan == WHOLE and not self._failed_unwatched)
        return (Watch if lenient else Strict)(self.start.state.copied_storages(), self._call.inputs)

    def finish(self, plan: Plan) -> None:
        """Learn from an attempt whose forward came to its end."""
        record, watch = self._record, self._watch
        if watch is not None and not record.watched:
            known(self._call.model).keeps_much |= self._has_kept_much(watch)
        if watch is not None and not record.leaks:
            record.watched = True
            record.runs_once = watch.objection or (EDITS if self.start.edits.seen() else None)
        if plan.pieces > 1 or plan.recompute:
            self.check_edits()

    def _has_kept_much(self, watch: Watch) -> bool:
        with private.without_function_modes():
            kept = (each for each in self.start.kept() if watch.depends_on_inputs(each))
            return _size(kept) > _MUCH * _size(self._call.weights.all)

    def take_back(self) -> None:
        """Undo a failed attempt, or raise `Spoiled`."""
        watch, self._watch = self._watch, None
        if self.refusal:
            raise Spoiled(self.refusal)
        if watch is not None and watch.objection:
            raise self._spoiled(watch.objection)
        self.check_edits()
        self._failed_unwatched |= watch is None
        self.start.restore()
        _device.free_cache()
        if watch is not None and watch.leaked():
            self.stopped_before(Leak())

    def check_edits(self) -> None:
        if self.start.edits.seen():
            raise self._spoiled(EDITS)

    def stopped_before(self, action: Irreversible) -> None:
        """Note what a watched run was about to do. Raise `Spoiled` if it may already be done."""
        self._record.leaks |= isinstance(action, Leak)
        error = self._spoiled(str(action))
        if self._failed_unwatched or isinstance(action, Leak):
            raise error

    def _spoiled(self, reason: str) -> Spoiled:
        self._record.runs_once = reason
        return Spoiled(reason)

    def _take_start(self) -> str | None:
        """Remember how everything is now, or say why that cannot be done."""
        try:
            with private.without_function_modes():
                self.start = retrying(self._step, Start, (self._call,))
        except torch.OutOfMemoryError:
            raise
        except Opaque as kind:
            return f"holds an object that cannot be looked into ({kind})"
        except Exception as error:  # whatever it is, the model may well run without our looking
            return f"holds something that cannot be copied ({type(error).__name__})"
        return None

    def _find_obstacle(self) -> str | None:
        call, step = self._call, self._step
        if opaque := call.tree.opaque():
            return f"is given an object that it could change ({opaque})"
        if private.inside_function_forward() or not private.saved_hooks_are_free():
            return "runs under checkpointing or other saved-tensor hooks"
        if any_lazy(call.weights.all):
            return "has yet to create its weights"
        # A snapshot would keep the old ones alive, so it waits until it is known to be needed.
        is_needed = (
            self._record.history.learned.failures or step.observer or step.options.micro_batch
        )
        if not is_needed and known(call.model).keeps_much:
            return "replaces large tensors that it keeps"
        if self._record.watched:  # which none of the following ever is
            return None
        if any(map(_sets_scripted_attributes, call.modules)):
            return "changes attributes inside TorchScript"
        homes = {base.__module__ for module in call.modules for base in type(module).__mro__}
        sharded = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp", "deepspeed")
        return "is sharded" if any(home.startswith(sharded) for home in homes) else None


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _sets_scripted_attributes(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted and "prim::SetAttr" in str(getattr(module, "inlined_graph", ""))
