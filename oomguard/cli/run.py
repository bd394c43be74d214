"""``oomguard run``: an unedited script, guarded."""

import argparse
import builtins
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .. import _job
from .._options import NAMES, checked, from_environment
from .._report import event_log
from .._sizes import parse_size

_PYTHON = r"(python[\d.]*|py)(\.exe)?"


def add_parser(commands: Any) -> None:
    summary = "run a Python script or module under the guard"
    parser = commands.add_parser(
        "run",
        help=summary,
        description=summary,
        usage="oomguard run [options] (script.py | -m module | command) [arguments ...]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        epilog="Each option can also be set in the environment, as in OOMGUARD_MICRO_BATCH=8.",
    )
    add = parser.add_argument
    add(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="never use a plan that changes the result",
    )
    add("--micro-batch", type=int, metavar="N", help="split into pieces of at most N samples")
    add("--min-micro-batch", type=int, metavar="N", help="make no piece smaller than N")
    add("--batch-dim", type=int, metavar="D", help="the dimension that holds the samples")
    add("--wait", type=float, metavar="SECONDS", help="wait for another process's memory (60)")
    add("--host-memory", metavar="SIZE", help="the most to keep in the host's memory, or 0")
    add("--memory-limit", metavar="SIZE", default=None, help="rehearse a small card, such as 2GiB")
    add("--steps", metavar="N", default=None, help="stop after N optimizer steps, and sum them up")
    add("--log", metavar="FILE", default=None, help="append events, for 'oomguard report'")
    add("-m", dest="module", action="store_true", default=False, help="run a module, as python -m")
    add("target", help="the script, the module, or a command such as yolo or torchrun")
    add("arguments", nargs=argparse.REMAINDER, default=[], help="passed on unchanged")
    parser.set_defaults(execute=execute, parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    target, refuse = arguments.target, arguments.parser.error
    is_script = os.path.isfile(target) or os.path.isfile(os.path.join(target, "__main__.py"))
    is_script &= not re.fullmatch(_PYTHON, os.path.basename(target))
    command = None if arguments.module or is_script else _command(target)
    if not getattr(sys.flags, "safe_path", False) and not command:
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    options = {name: getattr(arguments, name) for name in NAMES if name in arguments}
    try:
        checked(options)
        limit = _flag(arguments.memory_limit, "memory_limit", "--memory-limit", parse_size)
        steps = _flag(arguments.steps, "steps", "--steps", _count)
    except ValueError as error:
        refuse(str(error))
    if arguments.module and importlib.util.find_spec(target.partition(".")[0]) is None:
        refuse(f"there is no module {target!a}")
    if not arguments.module and not command and not os.path.exists(target):
        refuse(f"there is no file {target!a}")
    if arguments.log is not None:
        try:
            open(arguments.log, "ab").close()
        except OSError as error:
            refuse(f"cannot write {arguments.log!a}: {error.strerror!a}")
        os.environ[event_log.VARIABLE] = os.path.abspath(arguments.log)
    # argparse swallows a "--" that follows the script's name, so take the arguments as typed.
    typed, count = arguments.typed, len(arguments.arguments)
    count += typed[-count - 1] == "--"
    sys.argv = [target, *typed[len(typed) - count :]]

    _job.begin(options, limit, steps)
    try:
        sys.exit(command()) if command else _run(target, arguments.module)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.last_value = error.with_traceback(frames)  # which the guard explains at exit
        sys.excepthook(type(error), error, frames)
        return 1
    return 0


def _flag(given: str | None, name: str, called: str, read: Callable[[str, str], int]) -> int | None:
    if given is not None:
        return read(given, called)
    variable, text = from_environment(name)
    return read(text, variable) if text else None


def _count(text: str, name: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{name} must be a whole number, 1 or more, not {text!a}")
    return int(text)


def _command(name: str) -> Callable[[], Any] | None:
    """One that pip has installed runs in this process. Any other is guarded as a child is."""
    from importlib.metadata import entry_points

    for found in entry_points(group="console_scripts", name=name):
        return lambda: found.load()()
    program = sys.executable if re.fullmatch(_PYTHON, name) else shutil.which(name)
    if program is None:
        return None
    if os.name == "nt":  # where a process cannot be replaced
        return lambda: subprocess.call([program, *sys.argv[1:]])
    return lambda: os.execv(program, [program, *sys.argv[1:]])


def _run(target: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif os.path.isdir(target):
        runpy.run_path(target, run_name="__main__")
    else:
        # Unlike runpy's, this __main__ stays, for exit handlers, and has an absolute __file__.
        path = os.path.abspath(target)
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
