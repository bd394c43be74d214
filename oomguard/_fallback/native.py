"""Load ``allocator.cpp``, and put it in front of PyTorch's CUDA allocator."""

import ctypes
import filecmp
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from .. import _torch_private as private

_SOURCE, _BUILT = Path(__file__).with_name("allocator.cpp"), "_allocator.abi3.so"
NOT_BUILT = (
    "oomguard was installed without its C++ part. Install g++ (on Ubuntu: sudo apt install g++), "
    "and then install oomguard again with pip's --force-reinstall --no-deps --no-cache-dir"
)
_CUDA = "cudaHostAlloc", "cudaFreeHost", "cudaGetLastError", "cudaDeviceSynchronize"
_SHIM = "get_current_cuda_stream", "create_cuda_guard", "delete_cuda_guard"
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result first
    "state": (c_void_p, c_size_t),
    "attach": (c_int, c_void_p, c_void_p, c_void_p),
    "gauge": (None, c_int, c_char_p, c_char_p, c_int64),
    "allow": (c_int64, c_int64, c_int64),
    "holds": (c_int, c_void_p),
    "share": (None, c_void_p),
    "others": (c_int64, c_int64),
    "trim": (None, c_int64),
    "release": (None, ctypes.py_object),
}


class State(ctypes.Structure):
    """The settings and counters that ``allocator.cpp`` describes."""

    _fields_ = [
        (name, c_int64)
        for name in (
            *("is_on", "limit", "percent", "leave", "elsewhere", "keep", "batch", "lean", "job"),
            *("pinned", "held", "peak", "overflowed", "spills", "spilled", "overflowed_peak"),
            *("workspaces", "denials", "needed", "allowed", "unpinnable"),
        )
    ]


def _find() -> Path:
    """Inside a clone, Python imports the clone, while ``pip install .`` has built a copy of it."""
    for copy in (_SOURCE, *(Path(each, "oomguard/_fallback", _SOURCE.name) for each in sys.path)):
        built = copy.with_name(_BUILT)
        if built.exists() and (copy is _SOURCE or filecmp.cmp(copy, _SOURCE, shallow=False)):
            return built.absolute()
    raise FileNotFoundError(_BUILT)


def _load() -> tuple[Any, State]:
    """Return the library, or None if it is missing or was built from another version."""
    try:
        library = ctypes.CDLL(str(_find()))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"oomguard_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):
        return None, State()
    address = library.oomguard_state(ctypes.sizeof(State))
    return (library, State.from_address(address)) if address else (None, State())


library, state = _load()
calls: dict[str, Any] = {}  # of each kind of device whose allocator is attached


def attach(kind: str, allocator: int, functions: list[Any]) -> bool:
    """Stand in front of the allocator at this address. ``functions`` fill in a ``Calls``."""
    table = (c_void_p * len(functions))(*(ctypes.cast(each, c_void_p) for each in functions))
    if library and library.oomguard_attach(allocator, private.cpu_allocator(), table):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # tensors are freed during exit too
        calls[kind] = table
    return kind in calls


def attach_to_cuda() -> str | None:
    """Say why the fallback cannot serve CUDA, or else attach it. That does not start CUDA."""
    if sys.platform != "linux":
        return "it needs Linux or WSL"
    if library is None:
        return NOT_BUILT
    if not torch.version.cuda:
        return "it needs a build of PyTorch for NVIDIA cards"
    if torch.cuda.get_allocator_backend() not in ("native", "cudaMallocAsync"):
        return "it needs one of PyTorch's own CUDA allocators"
    try:
        runtime, shim = ctypes.CDLL(None), private.shared_library("torch_cuda")
        functions = [getattr(runtime, name) for name in (*_CUDA, "cudaStreamIsCapturing")]
        functions += [getattr(shim, f"aoti_torch_{name}") for name in _SHIM]
        if attach("cuda", private.cuda_allocator(), functions):
            return None
    except (OSError, AttributeError, ValueError):  # a library or a symbol is not there
        pass
    return f"it does not know the allocator of PyTorch {torch.__version__}. Try a later oomguard"
