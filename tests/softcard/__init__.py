"""A CUDA card in software, for machines that have none. See README.md.

Import it before ``torch``. It needs Linux, ``g++`` and PyPI's CUDA 13 build of PyTorch, and
compiles once per PyTorch installation.
"""

import ctypes
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

if "torch" in sys.modules:
    raise ImportError("import softcard before torch")

_HERE = Path(__file__).parent
_COUNTS = "total others display used hollow spills lost launches syncs mallocs refusals queries"
_BYTES = "bytes_to_host bytes_to_device pinned"
_RATES = "flops half_flops bandwidth pinned_rate pageable_rate hidden waited"


class _Card(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in f"{_COUNTS} {_BYTES}".split()] + [
        (name, ctypes.c_double) for name in _RATES.split()
    ]


def _compile() -> Path:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    sources = [(_HERE / name).read_bytes() for name in ("card.h", "driver.cpp", "kernels.cpp")]
    key = hashlib.sha256(b"".join([*sources, (root / "version.py").read_bytes()])).hexdigest()
    folder = Path(tempfile.gettempdir()) / f"softcard-{key[:16]}"
    if folder.exists():
        return folder
    partial = Path(tempfile.mkdtemp(prefix="softcard-"))
    headers = [root / "include", root.parent / "nvidia/cu13/include"]
    headers.append(root.parent / "triton/backends/nvidia/include")  # it alone has crt/
    command = ["g++", "-O1", "-std=c++20", "-shared", "-fPIC", "-Wl,--no-as-needed", "-L."]
    command += [f"-I{folder}" for folder in headers]
    driver, torch = ["-l:libcuda.so.1"], [f"-L{root}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    for name, inputs in {
        "libcuda.so.1": [str(_HERE / "driver.cpp")],
        "libnvidia-ml.so.1": driver,
        "kernels.so": [str(_HERE / "kernels.cpp"), *driver, *torch],
    }.items():
        subprocess.run(
            [*command, *inputs, f"-Wl,-soname,{name}", "-o", name], cwd=partial, check=True
        )
    try:
        partial.rename(folder)
    except OSError:  # another process was quicker
        return partial
    return folder


_folder = _compile()
_driver = ctypes.CDLL(str(_folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)  # shadows the runtime
_nvml = ctypes.CDLL(str(_folder / "libnvidia-ml.so.1"))
_driver.softcard.restype = ctypes.POINTER(_Card)
_driver.softcard_clock.restype = ctypes.c_double

card = _driver.softcard().contents
"""The live state. ``card.h`` describes its fields. The sizes and the rates may be set."""

import torch  # noqa: E402

from . import library, recurrent  # noqa: E402

_kernels = ctypes.CDLL(str(_folder / "kernels.so"))
recurrent.install(_kernels.softcard_rnn_needs_seed)
library.install(_kernels.softcard_adopt)


def clock() -> float:
    """Wait for the card, and return the seconds that this process would have taken on it."""
    torch.cuda.synchronize()
    return float(_driver.softcard_clock())


@contextmanager
def capacity(size: float) -> Iterator[None]:
    """Leave this process ``size`` bytes of the card, beyond its context."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    card.total = total - free - card.used + int(size)
    try:
        yield
    finally:
        card.total = total


@contextmanager
def hollow() -> Iterator[None]:
    """Allocate and keep time as usual, but do no floating-point arithmetic: floats read as 0."""
    before, card.hollow = card.hollow, 1
    try:
        yield
    finally:
        card.hollow = before
