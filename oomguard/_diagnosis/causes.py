"""Name the cause of a shortage, give the evidence, and put the likeliest fix first.

Pure logic. It serves the final error, the planner and the command line alike.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from .._sizes import format_size as size
from .reading import SIZES, Reading
from .wordings import ADVICE, FIXES, VERDICTS, Kind

_GIB = 2**30
_LARGE_BLOCK = 20 * 2**20  # what the allocator may round a request up to
OWN_OVERHEAD = 3 * 2**29  # more than a context and its libraries take outside the allocator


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
    wording, kind = reading.wording, reading.kind
    is_foreign = wording is not None and wording.program and not facts.is_advised
    cause = wording.cause if wording and is_foreign else _cause(reading, facts)
    name = cause or ("pinned" if kind is Kind.HOST_OOM else "undecided")
    if kind in (Kind.FATAL, Kind.OTHER) or (kind is Kind.MAYBE_OOM and not facts.host_is_short):
        cause, name = None, kind.value if wording or kind is not Kind.OTHER else "unknown"
    elif reading.is_corrupt:
        cause, name = None, "corrupt"
    elif is_foreign:
        name = {"pinned": "killed", "too_large": "undecided"}.get(name, name)
    elif cause == "host_memory" and kind is Kind.DEVICE_OOM:
        name = "card_had_room"
    verdict, known = VERDICTS[name], _known(reading, facts)
    evidence, fixes = ([*_filled(verdict[part], known)] for part in ("evidence", "fixes"))
    if wording and is_foreign and name not in ("corrupt", "maybe_oom"):
        evidence, fixes = [], [*FIXES[wording.program or ""]]  # all that can be known
    sizes = {name: getattr(reading, name) for name in SIZES}
    if listed := [f"{size(value)} {name}" for name, value in sizes.items() if value is not None]:
        evidence.insert(0, f"{', '.join(listed)}.")
    if not facts.is_advised and (siblings := _ranks_on_card_0(reading)):
        held = f"{size(siblings[0])} {'each ' * (len(siblings) > 1)}"
        evidence.append(f"The job's other ranks seem to hold {held}on card 0.")
        fixes.insert(0, ADVICE["card 0"])
    return Diagnosis(cause, verdict["summary"], evidence, fixes)


def _filled(lines: list[str], known: dict[str, str]) -> Iterator[str]:
    for line in lines:
        with suppress(KeyError):
            yield line.format(**known)


def _known(reading: Reading, facts: Facts) -> dict[str, str]:
    """Return what the lines of a verdict may name. A condition that holds is an empty text."""
    message, reserved, total = reading.message.lower(), reading.reserved, reading.total
    less = [ADVICE.get(f"add {reading.program}", ADVICE["add"]), ADVICE["smaller"]][facts.guarded :]
    less = [_subdivisions(*reading.darknet_batch)] if reading.program == "darknet" else less
    is_shared = "bus error" in message or "no space left" in message
    is_paged = facts.windows or reading.kind is not Kind.HOST_OOM or "1455" in message
    is_expandable = facts.is_advised or "expandable_segments" in message
    values = {
        "holders": facts.holders or ", ".join(f"pid {p} ({size(n)})" for p, n in reading.processes),
        "freer_card": facts.freer_card,
        "host_available": facts.host_available and size(facts.host_available),
        "idle": reserved and size(reserved - (reading.allocated or 0)),
        "outside": total and reserved is not None and size(total - (reading.free or 0) - reserved),
        "variable": f"PYTORCH_{'CUDA_' * ('pytorch_alloc_conf' not in message)}ALLOC_CONF",
        "setting": not facts.windows
        and ("expandable_segments:True" if is_expandable else "max_split_size_mb:128"),
        "guarded" if facts.guarded else "unguarded": True,
        "windows": facts.windows,  # which has no expandable segments
        "shared": is_shared,
        "paged": not is_shared and (is_paged or "paging" in message),
        "overflowed": "1eb" in message,
        **dict(zip(("first", "second"), [] if facts.is_advised else less, strict=False)),
    }
    return {name: "" if value is True else str(value) for name, value in values.items() if value}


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
        return reading.wording and reading.wording.cause
    if reading.kind is Kind.MAYBE_OOM:
        return "host_memory" if facts.host_is_short else None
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


def _subdivisions(batch: int | None, now: int | None) -> str:
    if batch is None:
        return "Raise subdivisions in the .cfg file, to a value that divides batch."
    larger = [count for count in range((now or 1) + 1, batch + 1) if batch % count == 0]
    if not larger:
        return f"subdivisions is already as large as batch ({batch}), so lower width and height."
    return f"Raise subdivisions in the .cfg file to {larger[0]}, which divides batch={batch}."
