"""The ``oomguard`` command. Each subcommand imports torch only once it runs."""

import argparse

from .. import __version__
from . import demo


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="oomguard", description="Carry PyTorch training through out-of-memory errors."
    )
    parser.add_argument("--version", action="version", version=f"oomguard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo,):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    return int(arguments.execute(arguments))
