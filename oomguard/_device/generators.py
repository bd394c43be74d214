"""The state of random generators, so that a second run draws what the first drew."""

import ctypes
import pickle
import random
import sys
import threading
from collections.abc import Container, Iterable
from typing import Any

import torch

from .. import _torch_private as private
from .accelerator import accelerators, is_capturing


def is_generator(value: Any) -> bool:
    kind = type(value)
    is_numpys = kind.__name__ in ("Generator", "RandomState") and "numpy" in str(kind.__module__)
    is_pythons = issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)
    return is_numpys or is_pythons or issubclass(kind, torch.Generator)


def generator_state(source: Any) -> Any:
    """Return a generator's state, in a form that can be compared."""
    if isinstance(source, torch.Generator):
        with private.unobserved():  # as bytes, so that many copies are not counted among tensors
            state = torch.Generator.get_state(source)
            return ctypes.string_at(private.address(state.untyped_storage()), state.nbytes)
    if isinstance(source, random.Random):
        return random.Random.getstate(source)
    is_new = hasattr(source, "bit_generator")
    return pickle.dumps(source.bit_generator.state if is_new else source.get_state(legacy=False))


def set_generator_state(source: Any, state: Any) -> None:
    if issubclass(type(source), torch.Generator):
        with private.unobserved():
            torch.Generator.set_state(source, torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif issubclass(type(source), random.Random):
        random.Random.setstate(source, state)
    elif hasattr(source, "bit_generator"):
        source.bit_generator.state = pickle.loads(state)
    else:
        source.set_state(pickle.loads(state))


class Random:
    """The global generators at one moment: PyTorch's, Python's and NumPy's.

    A loader's thread may be drawing from those on the host, and would get the same numbers twice.
    So they go back only for code that ``names`` one, or is seen to use it.
    """

    def __init__(self, devices: Iterable[torch.device], traits: Any, names: Container[str]) -> None:
        self._traits = traits
        self._cpu = generator_state(torch.default_generator)
        numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
        others = filter(None, (random.random.__self__, numpy))  # type: ignore[attr-defined]
        self._others = [(o, generator_state(o)) for o in others if "random" in names]
        with private.unobserved():
            cards = [card for card in accelerators(devices) if not is_capturing(card.device)]
            self._cards = {card: card.backend.get_rng_state(card.device) for card in cards}

    def restore(self) -> None:
        if self._traits.draws_on_cpu or threading.active_count() == 1:
            set_generator_state(torch.default_generator, self._cpu)
        for source, state in self._others:
            if generator_state(source) != state:
                set_generator_state(source, state)
        with private.unobserved():
            for card, state in self._cards.items():
                card.backend.set_rng_state(state, card.device)

    def has_drawn_outside_torch(self) -> bool:
        return any(generator_state(source) != state for source, state in self._others)
