"""Reading a user's file as it was saved, and printing from it as text that no terminal obeys."""

import argparse
import sys
from collections.abc import Iterable, Iterator

_PART = 2**20  # bytes


def parts_of(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield a file's text, or that of standard input for "-". Exits on a file that is no use."""
    from bs4.dammit import UnicodeDammit
    from xopen import xopen

    shown, has_text = "standard input" if name == "-" else ascii(name), False
    try:
        with xopen(sys.stdin.buffer if name == "-" else name, "rb", threads=0) as file:
            while data := file.read(_PART) + file.readline(_PART):
                text = UnicodeDammit(data, user_encodings=["utf-8", "gbk"]).unicode_markup or ""
                has_text |= bool(text.strip())
                yield text.replace("\0", "")
    except Exception as error:  # each kind of compression has errors of its own
        reason = getattr(error, "strerror", None) or error
        parser.exit(2, f"oomguard: cannot read {shown}: {plain(str(reason))}\n")
    if not has_text:
        parser.exit(2, f"oomguard: {shown} is empty.\n")


def plain(text: str) -> str:
    """Spell out control codes, and all that is not ASCII."""
    return as_written(text, "ascii")


def as_written(text: str, encoding: str | None = None) -> str:
    """Spell out control codes, and only the characters that this terminal lacks."""
    encoding = encoding or sys.stdout.encoding or "ascii"
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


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
