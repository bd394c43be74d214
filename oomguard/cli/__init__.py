"""The ``oomguard`` command. Each subcommand imports torch only once it runs."""

import argparse
import os
import sys

from .. import __version__
from . import demo, doctor, explain, report, run
from ._text import plain


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="oomguard", description="Carry PyTorch training through out-of-memory errors."
    )
    parser.add_argument("--version", action="version", version=f"oomguard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, demo, explain, doctor, report):
        command.add_parser(commands)
    typed = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(typed, argparse.Namespace(typed=typed))
    if arguments.execute is run.execute:  # whose output and errors are the script's
        return int(run.execute(arguments))
    try:
        status = int(arguments.execute(arguments))
        sys.stdout.flush()
    except OSError as error:
        # Python flushes once more as it ends, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as head has all that it wants
            print(f"oomguard: cannot go on: {plain(str(error.strerror))}", file=sys.stderr)
        return 2
    return status
