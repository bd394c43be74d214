"""A stand-in for ``pynvml`` that fails, and withholds figures, as the real one does."""

from types import SimpleNamespace

GiB = 2**30


class NVMLError(Exception):
    pass


def card(uuid, free, processes=(), name="NVIDIA Test Card"):
    """``processes`` maps ids to bytes or None. None instead of it makes the query unsupported."""
    return SimpleNamespace(uuid=uuid, free=free, processes=processes, name=name)


def library(cards, driver=True):
    sessions = []

    def start():
        if not driver:
            raise NVMLError("Driver Not Loaded")
        sessions.append(1)

    def query(function):
        def checked(*arguments):
            if not sessions:
                raise NVMLError("Uninitialized")
            return function(*arguments)

        return checked

    def handle(index):
        if cards()[index] is None:
            raise NVMLError("GPU is lost")
        return cards()[index]

    def computing(card):
        if card.processes is None:
            raise NVMLError("Not Supported")
        held = dict(card.processes).items()
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held]

    def memory(card):
        return SimpleNamespace(total=8 * GiB, free=card.free, used=8 * GiB - card.free)

    functions = {
        "Shutdown": sessions.pop,
        "SystemGetDriverVersion": lambda: "580.00",
        "DeviceGetCount": lambda: len(cards()),
        "DeviceGetHandleByIndex": handle,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses": computing,
        "DeviceGetGraphicsRunningProcesses": lambda card: [],
    }
    queries = {f"nvml{name}": query(function) for name, function in functions.items()}
    return SimpleNamespace(NVMLError=NVMLError, nvmlInit=start, sessions=sessions, **queries)
