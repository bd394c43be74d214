"""Run part of a forward again in backward, as it ran the first time, and check that it did.

The pieces of a split and the blocks of a recompute are both repeated by this.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._device.accelerator import accelerators, uses_tf32
from .._device.generators import Random
from .._errors import guard_error
from .._memory.offload import is_plain
from .._report.summary import ledger
from .._weak import WeakSet
from .call import Call, Traits
from .snapshot import Snapshot, Values
from .watch import Watch

_TOLERANCES = {
    torch.bfloat16: 5e-2,
    torch.float16: 1e-2,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
}
_SAMPLED = 64  # values of each result
_MASKED = 1e30  # larger values, like NaN, would hide every difference beside them

pending: "WeakSet[Replays]" = WeakSet()  # those whose backward is yet to come


def autocast_settings(devices: Iterable[torch.device]) -> tuple[tuple[str, bool, torch.dtype], ...]:
    names = sorted({"cpu", *(each.device.type for each in accelerators(devices))})
    return tuple((n, torch.is_autocast_enabled(n), torch.get_autocast_dtype(n)) for n in names)


def tolerance(call: Call, dtypes: Iterable[torch.dtype]) -> float:
    """Return the relative error that rounding may now cause in results of these types.

    Near the limit cuDNN passes over engines whose workspace does not fit. Two of its engines can
    differ by as much as TF32 does, which has the ten bits of float16.
    """
    found = set(dtypes)
    if not found.isdisjoint(_TOLERANCES):  # autocast and TF32 leave float64 alone
        found |= {dtype for _, is_on, dtype in autocast_settings(call.devices) if is_on}
        found |= {torch.float16} if call.traits.convolves or uses_tf32(call.devices) else set()
    return max((_TOLERANCES.get(dtype, 1e-9) for dtype in found), default=0.0)


def differs(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """The answer stays on the device, so that asking does not wait for it."""
    both = torch.stack([first, second]).to(torch.promote_types(first.dtype, torch.float32))
    first, second = both.where(both.abs() < _MASKED, 0).unbind()
    return torch.dist(first, second).gt(tolerance * first.norm())


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled and optimised graphs, and autocast's cache, keep tensors where no plan reaches."""
    can_ask = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    stance: Any = torch.compiler.set_stance("force_eager") if can_ask else nullcontext()
    before = torch.is_autocast_cache_enabled()
    with stance, torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        try:
            torch.set_autocast_cache_enabled(False)
            yield
        finally:
            torch.set_autocast_cache_enabled(before)


class Replays:
    """What the replays of one call share."""

    def __init__(self, call: Call) -> None:
        self.name, self.traits, self.devices = call.name, call.traits, call.devices
        self._card, self.tolerance = call.card, tolerance(call, {w.dtype for w in call.weights.all})
        self._flags = [(each, each.requires_grad) for each in call.weights.all if each.is_leaf]
        self._held: dict[int | None, list[tuple[Tensor, int]]] = {}  # by storage, with versions
        self._originals: list[Tensor] = []
        self._copies: list[Values] = []
        self._doubts: dict[torch.device, tuple[Tensor, Any]] = {}  # and when each is known

    def expect_backward(self, tensors: Iterable[Tensor]) -> None:
        """Autograd lets the step overwrite what it has not saved, such as a teacher's weights.

        A replay needs those ``tensors`` as they were, so `before_write` copies them.
        """
        with private.unobserved():
            for each in filter(is_plain, tensors):
                held = self._held.setdefault(private.storage_id(each), [])
                held.append((each, private.version(each)))
        pending.add(self)

    def before_write(self, tensor: Tensor) -> None:
        if held := [each for each, _ in self._held.pop(private.storage_id(tensor), ())]:
            self._originals += held
            self._copies.append(Values(held, "cpu"))

    @property
    def are_untouched(self) -> bool:
        return not self._copies and self._are_as_held()

    def _are_as_held(self) -> bool:
        return all(private.version(t) == then for held in self._held.values() for t, then in held)

    @contextmanager
    def originals(self) -> Iterator[None]:
        """Bring back the weights and the inputs of the first run for a while."""
        self.require(self._are_as_held())
        with ledger.clock.helping(self._card), ExitStack() as stack:
            if self._copies:
                stack.callback(Values(self._originals, "cpu").restore)
            for each in self._copies:
                each.restore()
            for weight, flag in self._flags:
                if weight.requires_grad != flag:
                    stack.callback(weight.requires_grad_, not flag)
                    weight.requires_grad_(flag)
            yield

    def compare(self, first: list[Tensor], again: list[Tensor]) -> None:
        for old, new in zip(first, again, strict=True):
            doubt = differs(old, new, max(self.tolerance, _TOLERANCES.get(old.dtype, 0)))
            doubt |= self._doubts[old.device][0] if old.device in self._doubts else False
            ready = torch.cuda.current_stream(old.device).record_event() if old.is_cuda else None
            self._doubts[old.device] = doubt, ready

    def check(self) -> None:
        """Read what has been compared. A stream of its own waits for that, and not for backward."""
        doubts, self._doubts = self._doubts, {}
        for doubt, ready in doubts.values():
            with torch.cuda.stream(torch.cuda.Stream(doubt.device)) if ready else nullcontext():
                if ready:
                    ready.wait()
                self.require(not doubt)

    def require(self, is_same: bool) -> None:
        if not is_same:
            self.traits.runs_once = "gave another result when it was run again"
            raise guard_error(
                None,
                f"{self.name} {self.traits.runs_once} for backward, so its gradient would have "
                "been wrong.",
                "It draws from a random source that oomguard cannot rewind, or something that it "
                "reads was changed between forward and backward.",
                "The gradients are incomplete: zero them. Later steps will run it only once.",
            )


class Replay:
    """One piece or one block. Make it just before its first run, which ``snapshot`` describes."""

    def __init__(self, replays: Replays, snapshot: Snapshot) -> None:
        self._replays, self._snapshot = replays, snapshot
        self._random = self._generators()
        # cuDNN's RNNs draw their dropout from a state of their own, which they seed anew whenever
        # the generator has been set. The replay will set it, so the first run has to as well.
        self._random.restore()
        self._autocast, self._settings = autocast_settings(replays.devices), private.Settings()
        self._outline: Any = None
        self._samples: list[Tensor] = []

    def _generators(self) -> Random:
        return Random(self._replays.devices, self._replays.traits, self._snapshot.reach.names)

    def note(self, results: Iterable[Tensor], trace: list[Any]) -> None:
        """Take what the first run has given, and the part of its `Watch.trace`."""
        self._outline, self._samples = _fingerprint(results, trace)

    @contextmanager
    def again(self) -> Iterator[Watch]:
        """Bring back the state and the surroundings of the first run. Yield a watch for it."""
        with ExitStack() as stack:
            stack.enter_context(self._snapshot.again())
            stack.callback(self._generators().restore)
            self._random.restore()
            stack.enter_context(self._settings.again())
            for name, is_on, dtype in self._autocast:
                if is_on or torch.is_autocast_enabled(name):
                    stack.enter_context(torch.autocast(name, dtype, is_on, cache_enabled=False))
            with torch.enable_grad(), eagerly():
                yield Watch(Traits(), (), lambda: None)

    def compare(self, results: Iterable[Tensor], trace: list[Any]) -> None:
        """Take what the second run has given. `Replays.check` has the last word on that."""
        outline, samples = _fingerprint(results, trace)
        self._replays.require(outline == self._outline)
        self._replays.compare(self._samples, samples)


def _fingerprint(results: Iterable[Tensor], trace: list[Any]) -> tuple[Any, list[Tensor]]:
    with torch.no_grad(), private.without_autocast(), private.without_function_modes():
        plain = [each for each in results if is_plain(each) and each.requires_grad]
        outline = [each.shape for each in plain], hash(tuple(trace))
        return outline, [_sample(each.detach()) for each in plain if each.numel()]


def _sample(tensor: Tensor) -> Tensor:
    """Return evenly spread values and the typical size, without a temporary as large as it."""
    per_side = math.ceil(_SAMPLED ** (1 / max(sum(size > 1 for size in tensor.shape), 1)))
    spread = tensor[tuple(slice(None, None, -(-size // per_side)) for size in tensor.shape)]
    wide = torch.float32 if tensor.dtype is torch.float16 else None  # its norm would overflow
    typical = torch.linalg.vector_norm(tensor, dtype=wide).div_(math.sqrt(tensor.numel()))
    return torch.cat([spread.flatten(), typical[None].to(tensor.dtype)])
