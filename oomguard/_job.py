"""Guard each process of a job that ``oomguard run`` has started, all with the same options.

They find those in their environment. Until one imports torch, this is all that it loads. A
child gets its guard only as it starts CUDA or calls a model.
"""

import atexit
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import Any

from ._patches.imports import when_imported

_VARIABLE = "OOMGUARD_JOB"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cli", "_startup")


def begin(options: dict[str, Any], limit: int | None, steps: int | None) -> None:
    """Guard this process, and all that it starts."""
    table = json.loads(os.environ.get(_VARIABLE, "{}")).get("table")
    if table is None and hasattr(os, "memfd_create"):  # a file that leaves nothing behind
        table = f"/proc/{os.getpid()}/fd/{os.memfd_create('oomguard', 0)}"
    job = {"options": options, "limit": limit, "steps": steps, "table": table}
    os.environ[_VARIABLE] = json.dumps(job)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, os.getenv("PYTHONPATH"))))
    # Scripts set CUDA_VISIBLE_DEVICES and the like first, and torch reads them on import.
    when_imported("torch", lambda _: _switch_on(os.getpid()))


def guard_child() -> None:
    if _VARIABLE in os.environ:
        when_imported("torch", lambda _: _when_used())


def _when_used() -> None:
    import torch

    from . import _torch_private as private

    call: Any = torch.nn.Module.__call__

    def start() -> None:
        if torch.nn.Module.__call__ is first_call:
            torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        pending.clear()
        _switch_on(os.getpid())

    def first_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not pending or torch.compiler.is_compiling() or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        start()
        return module(*args, **kwargs)

    pending, torch.nn.Module.__call__ = [True], first_call  # type: ignore[method-assign,assignment]
    private.as_cuda_starts(start)


@cache
def _switch_on(pid: int) -> None:
    from multiprocessing.util import Finalize

    from ._device.limits import limited_from_first_use
    from ._fallback import budget
    from ._guard import block
    from ._report.summary import ledger

    job, stack = json.loads(os.environ[_VARIABLE]), ExitStack()
    ledger.clear()  # of what a fork has brought along
    budget.share(job["table"])
    stack.callback(lambda: ledger.close(_print, is_asked_for=bool(job["steps"] and ledger.steps)))
    if job["limit"]:
        stack.enter_context(limited_from_first_use(job["limit"]))
    block.install_beneath(job["options"])
    stack.callback(block.end)
    if job["steps"]:
        stack.enter_context(_stopping_after(job["steps"]))
    atexit.register(Finalize(None, stack.close, exitpriority=0))  # a forked worker has no atexit
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_when_used)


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


def _print(text: str) -> None:
    """The script may have silenced logging."""
    print(text, file=sys.stderr)
