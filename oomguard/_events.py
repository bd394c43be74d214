"""The record of what the guard did, and its log lines."""

import logging
import sys
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

_logger = logging.getLogger("oomguard")


@dataclass(frozen=True)
class Event:
    """One thing the guard did. Plain data: it holds no tensor and no exception."""

    kind: Literal["recovered", "planned", "grew", "waiting", "failed"]
    step: int
    message: str
    where: str = ""
    model: str = ""
    plan: str = ""
    batch: int | None = None
    micro_batch: int | None = None
    exact: bool = True
    rank: int | None = None


_recent: deque[Event] = deque(maxlen=1000)


def events() -> list[Event]:
    """Return what has happened in this process so far, oldest first: the last 1,000 events."""
    return list(_recent)


def record(event: Event, *, log: bool) -> None:
    _recent.append(event)
    if not log or not _logger.isEnabledFor(logging.WARNING):
        return
    rank = "" if event.rank is None else f"rank {event.rank}, "
    # A warning reaches stderr even when logging is not set up. tqdm lifts its bars meanwhile.
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    with bars.external_write_mode(file=sys.stderr) if bars else nullcontext():
        _logger.warning("oomguard: %sstep %d: %s", rank, event.step, event.message)
