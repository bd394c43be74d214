"""Reading a user's file, and printing what was in it as plain ASCII text."""

import argparse
import os
import sys
from collections.abc import Iterable

LARGEST = 256 * 2**20
# Python's, PowerShell's, Chinese Windows', and one that takes any bytes.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "gb18030", "latin_1"]


def read_text(name: str, parser: argparse.ArgumentParser) -> str:
    """Return a file's text, or that of standard input for "-". Exits on a file that is no use."""
    from charset_normalizer import from_bytes

    shown = "standard input" if name == "-" else ascii(name)
    try:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
            known_too_large = name != "-" and os.fstat(file.fileno()).st_size > LARGEST
            data = b"" if known_too_large else file.read(LARGEST + 1)
    except OSError as error:
        parser.exit(2, f"oomguard: cannot read {shown}: {plain(str(error.strerror))}\n")
    if known_too_large or len(data) > LARGEST:
        parser.exit(2, f"oomguard: {shown} is over 256 MiB. Give only its last part.\n")
    text = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf")).best())
    if not text.strip():
        parser.exit(2, f"oomguard: {shown} is empty.\n")
    return text


def plain(text: str) -> str:
    """Spell out control codes and other characters that a console might obey or lack."""
    return "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in text)


def print_table(title: str, columns: list[str], rows: Iterable[Iterable[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    headers = (Column(name, overflow="fold") for name in columns)
    table = Table(*headers, box=box.ASCII2, show_header=any(columns))
    for row in rows:
        table.add_row(*("?" if cell is None else plain(str(cell)) for cell in row))
    print(plain(title))
    Console(markup=False, emoji=False, highlight=False).print(table)
