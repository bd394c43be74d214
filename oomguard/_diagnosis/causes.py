"""Name the cause of a shortage, give the evidence, and put the likeliest fix first.

Pure logic. It serves the final error, the planner and the command line alike.
"""

from dataclasses import dataclass

from .._sizes import format_size as size
from .advice import ON_CARD_0
from .reading import SIZES, Reading
from .wordings import FIXES, VERDICTS, Kind

_GIB = 2**30
_LARGE_BLOCK = 20 * 2**20  # what the allocator may round a request up to
OWN_OVERHEAD = 3 * 2**29  # more than a context and its libraries take outside the allocator
_SMALLER = "Use smaller samples or a smaller model, mixed precision, or a card with more memory."
_ADD_THE_GUARD = {
    "yolov5": "Add at the top of train.py: import oomguard.yolov5; oomguard.yolov5.patch()",
    "lightning": "Add oomguard.lightning.OOMGuard() to the Trainer's callbacks.",
    None: "Put the training step inside 'with oomguard():', or start it by: oomguard run train.py",
}


@dataclass(frozen=True)
class Facts:
    """What a live process knows besides the message. Sizes are in bytes."""

    guarded: bool = False
    windows: bool = False
    holders: str | None = None  # other processes on the card
    freer_card: str | None = None
    host_available: int | None = None
    host_is_short: bool = False
    is_advised: bool = False  # on how to use less, by one who knows what holds the memory


@dataclass
class Diagnosis:
    cause: str | None  # None where the evidence does not decide it
    summary: str
    evidence: list[str]
    fixes: list[str]


def diagnose(reading: Reading, facts: Facts | None = None) -> Diagnosis:
    facts = facts or Facts(guarded=reading.program == "oomguard", windows=reading.windows)
    if reading.kind in (Kind.FATAL, Kind.OTHER, Kind.MAYBE_OOM):
        return _not_certainly_memory(reading, facts)
    if (wording := reading.wording) and wording.program and not facts.is_advised:
        # For a program other than PyTorch, the table of wordings knows all that can be known.
        name = "killed" if reading.kind is Kind.HOST_OOM else "undecided"
        name = wording.cause if wording.cause in ("other_process", "host_memory") else name
        diagnosis = Diagnosis(wording.cause, VERDICTS[name][0], [], [*FIXES[wording.program]])
    else:
        diagnosis = _by_cause(_cause(reading, facts), reading, facts)
    sizes = {name: getattr(reading, name) for name in SIZES}
    if known := [f"{size(value)} {name}" for name, value in sizes.items() if value is not None]:
        diagnosis.evidence.insert(0, f"{', '.join(known)}.")
    if not facts.is_advised and (siblings := _ranks_on_card_0(reading)):
        held = f"{size(siblings[0])} {'each ' * (len(siblings) > 1)}"
        diagnosis.evidence.append(f"The job's other ranks seem to hold {held}on card 0.")
        diagnosis.fixes.insert(0, ON_CARD_0)
    return diagnosis


def _ranks_on_card_0(reading: Reading) -> list[int]:
    """Ranks that have all loaded one checkpoint there show as processes of one size."""
    held = sorted(each for _, each in reading.processes)
    if held and "this process has" not in reading.message.lower():  # in a container it is listed
        held.remove(min(held, key=lambda each: abs(each - (reading.reserved or 0))))
    alike = max(([b for b in held if a <= b <= 1.02 * a] for a in held), key=len, default=[])
    is_sizeable = sum(alike) > (reading.total or 0) / 10 and "gpu 0" in reading.message.lower()
    return alike if is_sizeable and len(alike) > (0 if reading.has_ranks else 2) else []


def _cause(reading: Reading, facts: Facts) -> str | None:
    requested, total, free = reading.requested or 0, reading.total, reading.free
    allocated, reserved, allowed = reading.allocated or 0, reading.reserved, reading.allowed
    message = reading.message.lower()
    if reading.kind is Kind.HOST_OOM:
        return None if "pin memory" in message else "host_memory"
    if "mps backend" in message or "buffer size" in message:
        return "too_large"
    if total and requested + allocated > total and not facts.holders:
        return "too_large"
    wanted = (reserved or allocated) + requested + _LARGE_BLOCK
    at_the_cap = allowed and total and allowed < min(total, 1.01 * wanted)  # figures are rounded
    if at_the_cap or "per_process_memory_fraction" in message:
        return "process_cap"
    if facts.holders:
        return "other_process"
    if not total or free is None or reserved is None:
        return None
    if free > 2 * requested + _GIB and "hip out of" not in message:  # ROCm has other limits too
        return "host_memory"
    if total - free - reserved > max(OWN_OVERHEAD, total / 5):
        return "other_process"
    if reserved - allocated > requested:
        return "fragmentation" if reserved - allocated > total / 10 else None
    others = sum(held for _, held in reading.processes if held < reserved)
    return "too_large" if reserved + requested > total / 2 and free + others < requested else None


def _use_less(reading: Reading, facts: Facts) -> list[str]:
    if facts.is_advised:
        return []
    if reading.program == "darknet":
        return [_subdivisions(*reading.darknet_batch)]
    add = _ADD_THE_GUARD.get(reading.program, _ADD_THE_GUARD[None])
    return [_SMALLER] if facts.guarded else [add, _SMALLER]


def _subdivisions(batch: int | None, now: int | None) -> str:
    if batch is None:
        return "Raise subdivisions in the .cfg file, to a value that divides batch."
    larger = [count for count in range((now or 1) + 1, batch + 1) if batch % count == 0]
    if not larger:
        return f"subdivisions is already as large as batch ({batch}), so lower width and height."
    return f"Raise subdivisions in the .cfg file to {larger[0]}, which divides batch={batch}."


def _verdict(name: str, cause: str | None, before: list[str], after: list[str]) -> Diagnosis:
    """The fixes that always apply come between those ``before`` and ``after``."""
    summary, *fixes = VERDICTS[name]
    return Diagnosis(cause, summary, [], [*before, *fixes, *after])


def _by_cause(cause: str | None, reading: Reading, facts: Facts) -> Diagnosis:
    less = _use_less(reading, facts)
    if cause == "host_memory":
        return _host_memory(reading, facts)
    if cause is None and reading.kind is Kind.HOST_OOM:
        return _verdict("pinned", None, [], _host_memory(reading, facts).fixes)
    if cause is None:
        look = ["Check whether another process is using the card: oomguard doctor"]
        return _verdict("undecided", None, less, [] if facts.guarded else look)
    found = _verdict(cause, cause, [], less if cause == "too_large" else less[:1])
    if cause == "fragmentation":
        idle = size((reading.reserved or 0) - (reading.allocated or 0))
        found.evidence += [f"{idle} is reserved but unused, in pieces too small for the request."]
        found.fixes.insert(0, f"Before starting Python, run: {_setting(reading.message, facts)}")
    elif cause == "other_process":
        listed = ", ".join(f"pid {pid} ({size(held)})" for pid, held in reading.processes)
        found.evidence += [f"On the card: {who}."] if (who := facts.holders or listed) else []
        if reading.total and reading.free is not None and reading.reserved is not None:
            outside = reading.total - reading.free - reading.reserved
            found.evidence.append(f"{size(outside)} is held outside this process's PyTorch.")
        found.fixes[1:] = ["Raise wait= to wait longer."] if facts.guarded else less[:1]
        found.fixes[:0] = [f"Use {facts.freer_card}."] if facts.freer_card else []
    return found


def _host_memory(reading: Reading, facts: Facts) -> Diagnosis:
    message, had_room, first = reading.message.lower(), reading.kind is Kind.DEVICE_OOM, []
    if "bus error" in message or "no space left" in message:
        first = ["Give the container more shared memory: docker run --shm-size=8g"]
    elif facts.windows or had_room or "1455" in message or "paging" in message:
        first = ["On Windows, enlarge the page file, or let Windows manage its size."]
    found = _verdict("card_had_room" if had_room else "host_memory", "host_memory", first, [])
    if facts.host_available is not None:
        found.evidence.append(f"The host can commit {size(facts.host_available)} more.")
    return found


def _setting(message: str, facts: Facts) -> str:
    """Return the command that suits the platform, and the version or the message's own advice."""
    expandable = facts.is_advised or "expandable_segments" in message
    name = "PYTORCH_ALLOC_CONF" if "PYTORCH_ALLOC_CONF" in message else "PYTORCH_CUDA_ALLOC_CONF"
    if facts.windows:  # which has no expandable segments
        return f'set {name}=max_split_size_mb:128 (PowerShell: $env:{name}="max_split_size_mb:128")'
    return f"export {name}={'expandable_segments:True' if expandable else 'max_split_size_mb:128'}"


def _not_certainly_memory(reading: Reading, facts: Facts) -> Diagnosis:
    if reading.kind is Kind.FATAL:
        return _verdict("fatal", None, [], [])
    if reading.kind is Kind.MAYBE_OOM:
        host = _host_memory(reading, Facts(windows=True, host_available=facts.host_available))
        maybe = _verdict("maybe_oom", None, [*_use_less(reading, facts)[:1], *host.fixes], [])
        return host if facts.host_is_short else maybe
    if reading.wording is None:
        return _verdict("unknown", None, [], [])
    overflow = ["Look for a negative or overflowed tensor size."] * (
        "1eb" in reading.wording.pattern
    )
    return _verdict("other", None, FIXES.get(reading.wording.program or "", []), overflow)
