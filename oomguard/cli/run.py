"""``oomguard run``: an unedited script, guarded."""

import argparse
import builtins
import importlib.util
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .._options import NAMES, checked, from_environment
from .._patches.imports import when_imported
from .._report import event_log
from .._report.events import above_progress_bars
from .._report.summary import ledger
from .._sizes import parse_size

# They start the training in other processes, which a guard in theirs would not reach.
_LAUNCHERS = {"torchrun": "-m", "accelerate": "launch -m", "deepspeed": "--module"}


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
    add("target", help="the script, the module, or a command that pip installed, such as yolo")
    add("arguments", nargs=argparse.REMAINDER, default=[], help="passed on unchanged")
    parser.set_defaults(execute=execute, parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    target, refuse = arguments.target, arguments.parser.error
    is_script = os.path.isfile(target) or os.path.isfile(os.path.join(target, "__main__.py"))
    command = None if arguments.module or is_script else _installed_command(target)
    if not getattr(sys.flags, "safe_path", False) and not command:
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(target))
    options = {name: getattr(arguments, name) for name in NAMES if name in arguments}
    try:
        checked(options)
        limit = _flag(arguments.memory_limit, "memory_limit", "size", parse_size)
        steps = _flag(arguments.steps, "steps", "--steps", _count)
    except ValueError as error:
        refuse(str(error))
    if command and target in _LAUNCHERS:
        right = f"{target} {_LAUNCHERS[target]} oomguard run train.py"
        refuse(f"{target} starts other processes, so it goes first: {right}")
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

    with ExitStack() as stack:
        stack.callback(_sum_up, is_asked_for=bool(steps))
        # Scripts set CUDA_VISIBLE_DEVICES and the like first, and torch reads them on import.
        when_imported("torch", lambda _: _switch_on(options, limit, steps, stack))
        try:
            sys.exit(command()) if command else _run(target, arguments.module)
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            if "torch" in sys.modules:
                from .._guard.block import explain_uncaught

                explain_uncaught(error)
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


def _installed_command(name: str) -> Callable[[], Any] | None:
    from importlib.metadata import entry_points

    found = next(iter(entry_points(group="console_scripts", name=name)), None)
    return None if found is None else lambda: found.load()()


def _switch_on(
    options: dict[str, Any], limit: int | None, steps: int | None, stack: ExitStack
) -> None:
    from .. import install, uninstall
    from .._device import limits

    if limit is not None:
        stack.enter_context(limits.limited_from_first_use(limit))
    install(**options)
    stack.callback(uninstall)
    if steps is not None:
        stack.enter_context(_stopping_after(steps))


def _stopping_after(steps: int) -> Any:
    """Count for each optimizer apart, since a step may have several, or one inside another."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    made: Counter[tuple[type, int]] = Counter()

    def count(optimizer: Any, *_: object) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        key = type(optimizer), id(next(weights, None))  # it may be made anew in each epoch
        made[key] += 1
        if made[key] >= steps:
            raise SystemExit(0)

    # Compiled steps are counted too. Its import is slow, but any optimizer's step needs it anyway.
    return register_optimizer_step_post_hook(lambda *given: torch.compiler.disable(count)(*given))


def _sum_up(*, is_asked_for: bool) -> None:
    """Print it, because the script may have silenced logging."""
    if is_asked_for or ledger.is_news:
        with above_progress_bars():
            print(ledger.text(), file=sys.stderr)
        ledger.is_told = True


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
