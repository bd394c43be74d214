"""How programs word a shortage of memory. ``wordings.json`` has the rows, each with its source.

A pattern is matched against lower-case text whose white space is collapsed to single spaces. It
begins with plain text, which lets the search skip through a long log, so a condition on what comes
before is written as a look-behind after that text. Every repeat is bounded.

The first row that matches wins: a lost context outranks any talk of memory, and a program's own
wording comes before the general one that it contains. The hints count only where no wording
matches. They are signs of a kill, and errors known to be something else. Errors that often follow a
shortage elsewhere, such as an NCCL timeout, are left out, and stay unrecognised.
"""

import json
import re
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple


class Kind(str, Enum):
    DEVICE_OOM = "device_oom"
    MAYBE_OOM = "maybe_oom"  # a library failure that is often memory in disguise
    HOST_OOM = "host_oom"
    FATAL = "fatal"  # the CUDA context is lost
    OTHER = "other"


class Wording(NamedTuple):
    kind: Kind
    pattern: str
    source: str  # an issue, a page, a source file, or the release whose binary holds the text
    program: str | None = None  # a key of FIXES. Rows without one also apply to live errors.
    cause: str | None = None  # only where the wording alone decides it


_DATA = json.loads(Path(__file__).with_suffix(".json").read_bytes())
WORDINGS, HINTS = (
    [Wording(**row | {"kind": Kind(row["kind"])}) for row in _DATA[table]]
    for table in ("wordings", "hints")
)
FIXES: dict[str, list[str]] = _DATA["fixes"]  # what to try, the likeliest first
VERDICTS: dict[str, Any] = _DATA["verdicts"]  # a line is left out unless all that it names is known
FIGURES: dict[str, list[str]] = _DATA["figures"]  # SIZE has a unit, and COUNT is of bytes
SIGNS: dict[str, list[str]] = _DATA["signs"]  # of what has written a log
# Each one's name, the modules that show it, and what it calls each change. YOLOv5 comes before
# Ultralytics, which it imports.
TRAINERS: dict[str, dict[str, Any]] = _DATA["trainers"]
ADVICE: dict[str, str] = _DATA["advice"]  # by the change
_LIVE = [(row.kind, re.compile(row.pattern)) for row in WORDINGS if row.program is None]


def classify(message: str, default: Kind = Kind.OTHER) -> Kind:
    """Return the kind of failure that a live error reports, or ``default`` for unknown wording."""
    lower = message.lower()
    return next((kind for kind, pattern in _LIVE if pattern.search(lower)), default)
