"""The only caller of NVML. Every failure here means "unknown", never an error."""

import os


def other_processes(uuid: str) -> list[int] | None:
    """Return the ids of the other processes that compute on a card, or None if unknown.

    NVML ignores CUDA_VISIBLE_DEVICES and orders cards its own way, hence the UUID.
    """
    try:
        import pynvml
    except ImportError:
        return None

    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            pids = [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    if os.getpid() in pids:
        return [pid for pid in pids if pid != os.getpid()]
    # In a container NVML shows the host's ids or none, so ours cannot be told from the others.
    return [] if len(pids) == 1 else None
