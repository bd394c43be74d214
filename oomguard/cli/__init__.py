"""The ``oomguard`` command. Each subcommand imports torch only once it runs."""

import argparse
import sys

from .. import __version__
from . import demo, doctor, explain, report, run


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
    return int(arguments.execute(arguments))
