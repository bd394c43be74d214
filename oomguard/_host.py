"""The host's memory."""

import os

import psutil

SPARE = 256 * 2**20  # bytes that we leave to everybody else


def available() -> int:
    """Return the bytes that can be allocated without swapping, or on Windows without failing."""
    ram = int(psutil.virtual_memory().available)
    return min(ram, _commit_left()) if os.name == "nt" else ram


def _commit_left() -> int:
    """Windows promises only RAM plus the page file, and CUDA's libraries claim gigabytes."""
    import ctypes

    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own length
    ctypes.windll.kernel32.GlobalMemoryStatusEx(status)  # type: ignore[attr-defined]
    return int(status[4])  # ullAvailPageFile
