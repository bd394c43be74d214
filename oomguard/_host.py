"""The host's memory."""

import os

SPARE = 256 * 2**20  # bytes that we leave to everybody else


def available() -> int | None:
    """Return the bytes that can be allocated without swapping, or on Windows without failing."""
    try:
        import psutil
    except ImportError:  # run from a bare checkout, as the GPU tests may be
        return None
    ram = int(psutil.virtual_memory().available)
    return min(ram, _commit_left()) if os.name == "nt" else ram


def _commit_left() -> int:
    """Windows promises only RAM plus the page file, and CUDA's libraries claim gigabytes."""
    import ctypes

    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own length
    ctypes.windll.kernel32.GlobalMemoryStatusEx(status)  # type: ignore[attr-defined]
    return int(status[4])  # ullAvailPageFile
