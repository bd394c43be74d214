"""The tensors that stay from step to step, and which of them live in host memory.

What is cold goes first: the optimizer's state, then gradients, then weights. They come back in the
other order. A moved tensor has a new address, so none is moved whose address may be in use.
"""

import gc
import sys
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import accumulate, filterfalse
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _device
from .. import _fallback as fallback
from .. import _torch_private as private
from .._device.accelerator import Accelerator
from .._fallback import HostIsFull
from .._patches.addresses import exposed
from .._report.summary import ledger
from .._tree import tensors_in
from .._weak import WeakSet
from .host import if_it_fits
from .offload import is_plain

STATE, GRADIENTS, WEIGHTS = "optimizer state", "gradients", "weights"
KINDS = WEIGHTS, GRADIENTS, STATE
_FIRST_PATIENCE, _LAST_PATIENCE = 4, 512  # steps without a shortage before anything comes back
_SPARE = 0.1  # of the card, which coming back leaves free
_WORTH_MOVING, _MOST_SWAPPED = 0.03, 0.5  # of the card
_LARGE = 2**18  # bytes


class Residents:
    """Those of the whole process, since tensors outlive any guard."""

    def __init__(self) -> None:
        self.optimizers: WeakSet[Any] = WeakSet()  # that have stepped guarded
        self.models: WeakSet[nn.Module] = WeakSet()  # that have been called guarded
        self.is_cramped = False  # tensors have spilled since the card was last cleared
        self.shortfall = 0  # bytes that have spilled where no smaller plan would have helped
        self._roomy_steps, self._patience, self._has_come_back = 0, _FIRST_PATIENCE, False
        self._steps_to_calm = 0
        self._looked = (0, False)
        self._captures = (0, False)  # a stamp, and whether any were found then

    @property
    def are_overflowing(self) -> bool:
        """Whether the card is too small for the steps, and the host does not just hold copies."""
        return bool(fallback.state.overflowed or self._steps_to_calm)

    def have_weights_on_host(self) -> bool:
        """It looks again only when the bytes on the host have changed."""
        if self._looked[0] != fallback.state.overflowed:
            found = any(map(fallback.holds, self.storages(WEIGHTS)))
            self._looked = fallback.state.overflowed, found
        return self._looked[1]

    def storages(self, kind: str) -> list[UntypedStorage]:
        """Return those of one ``kind`` that are on a card, or overflow from one."""
        with private.unobserved():
            found = (t for t in self.tensors()[kind] if t.is_cuda and is_plain(t) and t.dim())
            return list(dict.fromkeys(each.untyped_storage() for each in found))

    def tensors(self) -> dict[str, list[Tensor]]:
        modules = [module for each in self.models for module in nn.Module.modules(each)]
        tables = filter(None, (*map(private.parameters, modules), *map(private.buffers, modules)))
        groups = [group["params"] for each in self.optimizers for group in each.param_groups]
        found = (*(t for table in tables for _, t in table.items()), *tensors_in(groups))
        weights = list({id(each): each for each in found if each is not None}.values())
        states = tensors_in([list(each.state.values()) for each in self.optimizers])
        with private.unobserved():
            grads = [each.grad for each in weights if each.is_leaf and each.grad is not None]
            return {WEIGHTS: weights, GRADIENTS: grads, STATE: [t for t in states if t.dim()]}

    def sizes(self, devices: set[torch.device]) -> dict[str, int]:
        """Return the bytes of each kind that exist now."""
        return {kind: _device.bytes_on(devices, found) for kind, found in self.tensors().items()}

    def clear(self, card: Accelerator, kinds: Iterable[str], share: float) -> int:
        """Move some out until ``share`` of the card is free. Never inside a model."""
        memory = card.memory()
        wanted = memory.allocated - (1 - share) * memory.room if memory else 0
        return self.move_out(card, kinds, wanted)

    def move_out(self, card: Accelerator, kinds: Iterable[str], wanted: float) -> int:
        """Move out about ``wanted`` bytes, of the first ``kinds`` first. Say how many went."""
        chosen: dict[UntypedStorage, None] = {}
        room = _device.room([card.device]) or 0
        for kind in kinds if wanted > 0 and fallback.covers(card.device) else ():
            here = (each for each in self._free_to_move(card, kind) if not fallback.holds(each))
            found = sorted(filter(private.is_allocators_own, here), key=lambda s: len(s) < _LARGE)
            for storage in found if sum(map(len, found)) > _WORTH_MOVING * room else ():
                if wanted > 0:
                    chosen[storage], wanted = None, wanted - len(storage)
        if chosen:
            with suppress(HostIsFull):
                _move(card, chosen, fallback.on_host)
            _device.free_cache()
        return sum(map(len, filter(fallback.holds, chosen)))

    def swap_for_first_weights(self, card: Accelerator) -> None:
        """A model that spills as it is loaded has its last weights on the host.

        Its first ones are better there: they cross the bus while Python is still queuing the rest
        of the forward, and an embedding is hardly read. Both sets are pinned for a moment.
        """
        large = [each for each in self._free_to_move(card, WEIGHTS) if len(each) >= _LARGE]
        large = [each for each in large if fallback.holds(each) or private.is_allocators_own(each)]
        size = sum(map(len, filter(fallback.holds, large)))
        if 0 < size < _MOST_SWAPPED * (_device.room([card.device]) or 0):
            count = bisect_left([*accumulate(map(len, large))], size) + 1
            with suppress(HostIsFull):
                _move(card, [*filterfalse(fallback.holds, large[:count])], fallback.on_host)
                _move(card, [*filter(fallback.holds, large[count:])][::-1], if_it_fits)

    def _free_to_move(self, card: Accelerator, kind: str) -> list[UntypedStorage]:
        here = [each for each in self.storages(kind) if each.device == card.device]
        free = [each for each in here if each.resizable() and each not in exposed and len(each)]
        return [] if free and self.may_be_captured() else free

    def may_be_captured(self) -> bool:
        """Say whether a CUDA graph exists, or a pool such as those that NCCL registers."""
        kinds = torch.cuda.CUDAGraph, torch.cuda.MemPool
        stamp = hash(tuple(map(sys.getrefcount, kinds)))  # each instance holds its class
        if stamp != self._captures[0]:
            self._captures = stamp, any(type(each) in kinds for each in gc.get_referrers(*kinds))
        return self._captures[1]

    def note_spills(self) -> None:
        self.note_shortage()
        self.is_cramped, self._steps_to_calm = True, 2

    def note_shortage(self) -> None:
        if self._has_come_back:  # too soon
            self._patience = min(2 * self._patience, _LAST_PATIENCE)
        self._roomy_steps, self._has_come_back = 0, False

    def count_step(self) -> None:
        self._roomy_steps += 1
        self._steps_to_calm = max(self._steps_to_calm - 1, 0)

    def bring_back(self, cards: Iterable[Accelerator]) -> int:
        """Fill the room that the last steps have left. Return the bytes moved."""
        before = fallback.state.overflowed
        if not before:
            self._patience, self._has_come_back = _FIRST_PATIENCE, False
        if not before or self._roomy_steps % self._patience:
            return 0
        for card in cards:
            memory = card.memory()
            spare = (1 - _SPARE) * memory.room - memory.reserved if memory else 0
            chosen: dict[UntypedStorage, None] = {}
            for kind in KINDS if spare > 0 else ():
                for storage in filter(fallback.holds, self._free_to_move(card, kind)):
                    if len(storage) <= spare:
                        chosen[storage], spare = None, spare - len(storage)
            if chosen:
                self._has_come_back = True
                _move(card, chosen, if_it_fits)
        return int(before - fallback.state.overflowed)

    def on_host(self) -> dict[str, int]:
        """Return the bytes of each kind that are in host memory."""
        return {kind: sum(map(len, filter(fallback.holds, self.storages(kind)))) for kind in KINDS}


def _move(card: Accelerator, storages: Iterable[UntypedStorage], placed: Any) -> None:
    """Move live storages. Views, version counters and what autograd saved do not notice."""
    card.synchronize()  # any stream may be using them
    try:
        with torch.cuda.device(card.device), private.unobserved(), ledger.clock.helping(card):
            for storage in storages:
                # Resizing allocates anew and copies, even to the same size.
                placed(partial(storage.resize_, storage.nbytes()))
    finally:
        card.synchronize()


residents = Residents()
