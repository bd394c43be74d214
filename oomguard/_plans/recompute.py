"""Run a forward that keeps only part of what it saves: recompute some blocks, and offload the rest.

A block is recomputed as by non-reentrant ``checkpoint``, with saved-tensor hooks, and with two
differences. Blocks that feed each other form a segment that stores one input, so a flat stack of
layers gains too. And nothing is let go until the block has been seen to be safe to repeat.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _device
from .. import _torch_private as private
from .._errors import Unfit
from .._memory.host import finish_copies
from .._memory.offload import Offload, Saved, is_activation
from .._patches import intercept
from .._tree import Path, Tree
from .._weak import WeakSet
from .call import Call, Forward
from .planner import Plan
from .reach import Reach
from .replay import Replay, Replays
from .snapshot import Snapshot
from .watch import Watch

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_UNDER_WAY = 0.1  # of the card, that copies may hold
_SHORTEST = 0.03  # of what the forward saves: a segment need not be shorter than this


class Shedding:
    """Makes a call, or each of its pieces, save less. ``whole`` is what that would save, or 0."""

    def __init__(self, call: Call, plan: Plan, replays: Replays, whole: float) -> None:
        self.plan, self.replays, self.whole = plan, replays, whole
        key = hash(tuple(map(id, call.modules)))
        if plan.recompute and call.traits.layers[0] != key:
            call.traits.layers = key, _layers_by_block(call.modules)
        self.room = _device.room(call.devices) or 0
        self.to_drop = (1 - plan.kept - plan.hidden) * whole if whole else math.inf  # bytes
        self.total = self.replayed = self.largest = 0  # bytes, as last measured
        self.no_room: str | None = None
        self.is_known = False  # what it saves, so that only the blocks need hooks

    def run(self, forward: Forward, args: Any, kwargs: Any, watch: Any) -> Any:
        plan, traits, budget = self.plan, self.replays.traits, self.plan.kept * self.whole
        left = self.whole - min(self.to_drop, traits.droppable * self.whole) * plan.recompute
        offload = Offload(budget if plan.offload else None, left, _UNDER_WAY * self.room)
        blocks = _Blocks(self, offload, watch)
        try:
            handling = intercept.handling(blocks if plan.recompute else None)
            hooks = saved_tensors_hooks(offload.pack, offload.unpack)
            with hooks if plan.offload or not self.is_known else private.NO_MODE, handling:
                result = forward(args, kwargs)
            offload.finish()
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            traits.takes_hooks = False
            raise Unfit("calls torch.func, which allows no saved-tensor hooks") from None
        finally:
            finish_copies()
            self.no_room = offload.no_room
            total = int(self.whole) if self.is_known else blocks.saved()
            if plan.recompute and blocks.dropped < self.to_drop and total:
                traits.droppable = round(blocks.dropped / total, 2)
        self.total, self.largest = total, offload.largest
        self.replayed = offload.replayed = blocks.finish()
        return result


class _Slot:
    """What autograd holds in place of one tensor that a block has saved."""

    def __init__(self, tensor: Tensor, segment: "_Segment") -> None:
        self.packed: Any = Saved(tensor), 0  # None while it is dropped
        self._segment, self._link = segment, len(segment.links)

    def get(self) -> Tensor:
        if self.packed is None:
            self._segment.replay(self._link)
        packed, self.packed = self.packed, None if type(self.packed) is Saved else self.packed
        return packed.get() if type(packed) is Saved else self._segment.offload.unpack(packed)


class _Link(NamedTuple):
    """One block's call, as needed to make it again."""

    module: nn.Module
    arguments: Tree
    replay: Replay
    stored: dict[Path, tuple[Any, bool]]  # with requires_grad. Any other is the last link's result.
    chained: list[Path]
    slots: list[weakref.ref[_Slot] | None]  # None: it was kept


class _Segment:
    def __init__(self, replays: Replays, offload: Offload) -> None:
        self._replays, self.offload = replays, offload
        self.links: list[_Link] = []
        self.size = 0  # bytes that its replay will hold

    def replay(self, last: int) -> None:
        """Fill the slots of the links up to ``last``."""
        previous = None
        with self._replays.originals(), intercept.handling(None):
            for link in self.links[: last + 1]:
                previous = self._replay_link(link, previous)
        private.before_backward_ends(self._replays.check)  # so that all segments share one wait

    def _replay_link(self, link: _Link, previous: Any) -> Any:
        leaves, found = dict.fromkeys(link.chained, previous), list[Saved]()
        for path, (packed, flag) in link.stored.items():
            leaves[path] = self.offload.unpack(packed, checks=False).detach().requires_grad_(flag)

        def pack(tensor: Tensor) -> Saved:
            found.append(Saved(tensor))
            return found[-1]

        with link.replay.again() as watch, watch, saved_tensors_hooks(pack, Saved.get):
            result = intercept.call_plainly(link.module, *link.arguments.build(leaves))
        link.replay.compare(Tree(result).tensors().values(), watch.trace)
        self._replays.require(len(found) == len(link.slots))
        for reference, saved in zip(link.slots, found, strict=True):
            if reference and (slot := reference()):
                slot.packed = saved
        found.clear()  # the replayed graph holds on to pack
        return result


class _Blocks:
    """Handles the module calls inside one forward, until enough bytes have been dropped."""

    def __init__(self, shedding: Shedding, offload: Offload, watch: Watch) -> None:
        self._replays, self._offload = shedding.replays, offload
        self._layers = self._replays.traits.layers[1]
        self._watch, self._unsafe = watch, shedding.replays.traits.unsafe_blocks
        self._wanted = shedding.to_drop
        longest = shedding.room * 0.4 or max(shedding.plan.kept, _SHORTEST) * shedding.whole
        self._longest = longest or math.inf  # bytes in one replay
        # Shorter segments store more inputs, so a mere guess at the room does not cut them short.
        self._longest_chain = self._longest if shedding.room or shedding.plan.offload else math.inf
        self.dropped = self._layers_so_far = 0
        self._added = 0  # bytes of stored inputs that the model would not have saved
        self._segments: list[weakref.ref[_Segment]] = []
        self._counted: WeakSet[Any] = WeakSet()  # storages that were dropped
        self._last: tuple[_Segment, weakref.ref[Tensor], int] | None = None  # and its version

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_due = id(module) in self._layers and self.dropped < self._wanted
        if is_due and id(module) not in self._unsafe and torch.is_grad_enabled():
            # Under other hooks, the model checkpoints this part itself.
            is_ours = private.innermost_saved_hook() in (None, self._offload.pack)
            arguments = Tree((args, kwargs))
            if is_ours and not arguments.opaque() and not private.is_transforming():
                with intercept.handling(None):
                    return self._run(module, arguments, args, kwargs)
        return intercept.call_plainly(module, args, kwargs)

    def saved(self) -> int:
        """Return the bytes that the forward would have saved with no plan."""
        twice = sum(len(each) for each in self._counted if each in self._offload.users)
        return self._offload.total + self.dropped - twice - self._added

    def finish(self) -> int:
        """Return the largest replay's bytes. Raise `Unfit` if a block's input has been edited."""
        self._last, segments = None, [segment for each in self._segments if (segment := each())]
        links = (link for segment in segments for link in segment.links)
        edited = {id(k.module) for k in links if any(p[0].is_edited for p, _ in k.stored.values())}
        if edited:
            self._unsafe |= edited
            raise Unfit("edits the input of a block afterwards")
        return max((segment.size for segment in segments), default=0)

    def _run(self, module: nn.Module, arguments: Tree, *call: Any) -> Any:
        watch, slots = self._watch, list[_Slot]()
        start, doubts = len(watch.trace), len(watch.doubts)
        with private.without_function_modes():
            given = arguments.take_tensors()
            segment, chained = self._segment_for(module, given)
            stored = {path: each for path, each in given.items() if path not in chained}
            marks = private.edit_marks([*stored.values()])
            replay = Replay(self._replays, Snapshot(Reach([module])))

        def pack(tensor: Tensor) -> _Slot:
            slots.append(_Slot(tensor, segment))
            return slots[-1]

        try:
            with saved_tensors_hooks(pack, _Slot.get):
                result = intercept.call_plainly(module, *call)
            with private.without_function_modes():
                self._last, is_bare = None, not any(map(vars, given.values()))
                is_intact = marks == private.edit_marks([*stored.values()])
                if is_bare and is_intact and doubts == len(watch.doubts):
                    replay.note(Tree(result).tensors().values(), watch.trace[start:])
                    self._drop(
                        segment, _Link(module, arguments, replay, {}, chained, []), stored, slots
                    )
                    if isinstance(result, Tensor):
                        self._last = segment, weakref.ref(result), private.version(result)
        finally:
            slots.clear()  # the graph holds on to pack
        return result

    def _segment_for(self, module: nn.Module, given: Any) -> tuple[_Segment, list[Path]]:
        """Return the segment that ``module`` joins, and the arguments that come from that.

        Stored inputs and the one segment being replayed weigh least together when a segment holds
        about the geometric mean of an input and of all that the model saves.
        """
        if self._last and (last := self._last[1]()) is not None:
            per_layer, (segment, _, version) = self.dropped / self._layers_so_far, self._last
            best = min(math.sqrt(per_layer * self._layers[0] * last.nbytes), self._longest_chain)
            has_room = segment.size + per_layer * self._layers[id(module)] <= 1.25 * best
            chained = [path for path, each in given.items() if each is last]
            if chained and has_room and private.version(last) == version:
                return segment, chained
        segment = _Segment(self._replays, self._offload)
        self._segments.append(weakref.ref(segment))
        return segment, []

    def _drop(self, segment: _Segment, link: _Link, stored: Any, slots: list[_Slot]) -> None:
        inputs, size = set(map(private.storage_id, stored.values())), 0
        saved = {private.storage_id(slot.packed[0].unchecked()) for slot in slots}
        for path, tensor in stored.items():
            before = self._offload.total
            link.stored[path] = self._offload.pack(tensor), tensor.requires_grad
            if is_activation(tensor) and tensor.untyped_storage() in self._counted:
                self._counted.discard(tensor.untyped_storage())  # the block before had dropped it
                self.dropped -= len(tensor.untyped_storage())
            elif private.storage_id(tensor) not in saved:
                self._added += self._offload.total - before
        for slot in slots:
            tensor = slot.packed[0].unchecked()
            if private.storage_id(tensor) in inputs:
                slot.packed = self._offload.pack(tensor)
            elif is_activation(tensor) and not slot.packed[0].is_edited:
                slot.packed, storage = None, tensor.untyped_storage()
                size += len(storage) * (storage not in self._counted)
                self._counted.add(storage)
            link.slots.append(None if slot.packed else weakref.ref(slot))
        segment.links.append(link)
        segment.size, self.dropped = segment.size + size, self.dropped + size
        self._layers_so_far += self._layers[id(link.module)]
        if size > 1.25 * self._longest and private.children(link.module):
            self._unsafe.add(id(link.module))  # from now on, its parts are the blocks


def _layers_by_block(modules: list[nn.Module]) -> dict[int, int]:
    """Count the layers in each module that may be a block, by its id, and under 0 all of them.

    A block's own submodules are listed too. They get their turn when it cannot be one.
    """
    inside = {id(each): private.modules_of(each) for each in modules}
    layers = {key: sum(not private.children(m) for m in found) for key, found in inside.items()}
    total = sum(not private.children(each) for each in modules)
    # A shallow model's repeated units are large, but hold no stack of their own.
    stacks = [each for each in modules if isinstance(each, _CONTAINERS)]
    deep = {
        id(each) for each in stacks if sum(layers[id(unit)] > 1 for unit in each.children()) > 1
    }
    units = {id(unit) for each in stacks for unit in each.children()}
    units = {key for key in units if deep.isdisjoint(map(id, inside[key]))}
    most = max(2, round(math.sqrt(total)))
    blocks = {k: n for k, n in layers.items() if 2 * n <= total and (n <= most or k in units)}
    return blocks | {0: total}
