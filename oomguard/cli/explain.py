"""``oomguard explain``: why a pasted error or a saved log ran out of memory."""

import argparse
import json
import sys
from typing import Any

from .._diagnosis.causes import diagnose
from .._diagnosis.reading import SIZES, read
from ._text import as_written, parts_of


def add_parser(commands: Any) -> None:
    summary = "say why an error or a log ran out of memory, and what to do"
    parser = commands.add_parser("explain", help=summary, description=summary)
    parser.add_argument("file", nargs="?", default="-", help="a log, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(execute=execute, parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.file == "-" and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D (Windows: Ctrl-Z and Enter).", file=sys.stderr)
    reading = read(parts_of(arguments.file, arguments.parser))
    diagnosis = diagnose(reading)
    if arguments.json:
        sizes = {f"{name}_bytes": getattr(reading, name) for name in SIZES}
        found = {"kind": reading.kind.value, "message": reading.message}
        recognised = {"recognised": reading.wording is not None}
        print(json.dumps(found | vars(diagnosis) | sizes | recognised))
        return 0
    label = ": ".join(filter(None, (reading.kind.value, diagnosis.cause)))
    print(f"{diagnosis.summary} [{label}]" if reading.wording else diagnosis.summary)
    quoted = [f"The log says: {reading.message[:120]}"] if reading.message else []
    for line in (*quoted, *diagnosis.evidence):
        print(f"  {as_written(line)}")
    if diagnosis.fixes:
        print("What to do, likeliest first:" if reading.wording else "What to check:")
    for number, fix in enumerate(diagnosis.fixes, start=1):
        print(f"  {number}. {fix}")
    return 0
