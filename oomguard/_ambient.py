"""What a call depends on besides its arguments: random state, autocast, kernels and defaults."""

import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from . import _device
from . import _torch_private as private

TF32 = torch.float16  # has the same ten bits
TF32_KINDS = ("matmul", "conv", "rnn")


def generator_saver(source: Any) -> Callable[[], object] | None:
    """If ``source`` is a random generator, return a function that rewinds it to this moment."""
    kind = type(source)
    if issubclass(kind, torch.Generator):
        with private.unobserved():
            return partial(torch.Generator.set_state, source, torch.Generator.get_state(source))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(random.Random.setstate, source, random.Random.getstate(source))
    if str(kind.__module__).startswith("numpy.random"):
        if hasattr(source, "bit_generator"):
            return partial(setattr, source.bit_generator, "state", source.bit_generator.state)
        if hasattr(source, "get_state"):
            return partial(source.set_state, source.get_state())
    return None


class TorchRandom:
    """PyTorch's generators at one moment."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        with private.unobserved():
            # Held as bytes, so that a split's many copies are not counted among the tensors.
            state = torch.get_rng_state()
            self._cpu = ctypes.string_at(state.data_ptr(), state.nbytes)
            devices = _device.accelerators(devices)
            devices = [] if devices and _device.is_capturing() else devices
            self._devices = {device: _device.generator_state(device) for device in devices}

    def restore(self) -> None:
        with private.unobserved():
            torch.set_rng_state(torch.frombuffer(bytearray(self._cpu), dtype=torch.uint8))
        self.restore_devices()

    def restore_devices(self) -> None:
        with private.unobserved():
            for device, state in self._devices.items():
                _device.set_generator_state(device, state)


class Random(TorchRandom):
    """Every global generator at one moment: models also draw from ``random`` and from NumPy."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__(devices)
        self._python = random.getstate()
        self._numpy_module = sys.modules.get("numpy.random")
        self._numpy = self._numpy_module and self._numpy_module.get_state(legacy=False)

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        if self._numpy_module:
            self._numpy_module.set_state(self._numpy)

    def drawn_outside_torch(self) -> bool:
        """Say whether ``random`` or NumPy has been drawn from since."""
        if random.getstate() != self._python:
            return True
        module = self._numpy_module
        return module is not None and _plain(module.get_state(legacy=False)) != _plain(self._numpy)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tobytes() if hasattr(state, "tobytes") else state


def autocast_settings(devices: Iterable[torch.device]) -> tuple[tuple[str, bool, torch.dtype], ...]:
    names = sorted({"cpu", *(device.type for device in _device.accelerators(devices))})
    return tuple((n, torch.is_autocast_enabled(n), torch.get_autocast_dtype(n)) for n in names)


def coarsest(devices: Iterable[torch.device]) -> list[torch.dtype]:
    """Return the formats that float32 may now be rounded to inside a call."""
    devices = list(devices)
    tf32 = any(_device.uses_tf32(device, kind) for device in devices for kind in TF32_KINDS)
    return [TF32] * tf32 + [dtype for _, enabled, dtype in autocast_settings(devices) if enabled]


class Ambient:
    """The surroundings of a call, kept so that backward can run the call again."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = list(devices)
        self._random = Random(self._devices)
        # cuDNN's RNNs draw their dropout from a state of their own, which they seed anew whenever
        # the generator has been set. The repeat will set it, so the first run has to as well.
        self._random.restore_devices()
        self._autocast = autocast_settings(self._devices)
        self._modes = private.function_modes()  # the default device is one, and backward drops it
        self._dtype = torch.get_default_dtype()  # Lightning sets it around the forward alone
        self._switches = private.kernel_switches()
        self.coarsest = coarsest(self._devices)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Bring the surroundings back for a while. The present random streams are not disturbed."""
        with ExitStack() as stack:
            stack.callback(Random(self._devices).restore)
            self._random.restore()
            stack.enter_context(default_dtype(self._dtype))
            stack.enter_context(private.switched_to(self._switches))
            stack.callback(private.set_function_modes, private.function_modes())
            private.set_function_modes(self._modes)
            for name, enabled, dtype in self._autocast:
                if enabled or torch.is_autocast_enabled(name):
                    stack.enter_context(torch.autocast(name, dtype, enabled, cache_enabled=False))
            with torch.enable_grad(), eagerly():
                yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Keep autocast from caching weight casts: they would outlive the piece that made them."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled code uncompiled: a smaller plan must see and retry single operations.

    It also spares a compilation for each size of piece. PyTorch 2.5 cannot do this.
    """
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()
