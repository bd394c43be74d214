"""``oomguard report``: which steps ran under which plan, and what that cost."""

import argparse
import itertools
from collections import Counter, defaultdict
from typing import Any

from .._report import event_log
from .._report.summary import from_log
from .._sizes import format_size
from ._text import parts_of, plain, print_table

Entries = list[dict[str, Any]]
_MOST_RANGES = 4


def add_parser(commands: Any) -> None:
    summary = "summarise a log written by --log"
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.add_argument("file", help="the log, or - for standard input")
    parser.add_argument("--plot", metavar="PICTURE", help="also draw memory and micro-batch")
    parser.set_defaults(execute=execute, parser=parser)


def execute(arguments: argparse.Namespace) -> int:
    parser = arguments.parser
    try:
        entries = list(event_log.entries("".join(parts_of(arguments.file, parser))))
    except ValueError as error:
        parser.exit(2, f"oomguard: {error}.\n")
    if not any(entries):
        parser.exit(2, f"oomguard: {arguments.file!a} is not a log written by --log.\n")
    runs: dict[str, Entries] = defaultdict(list)
    for entry in filter(None, entries):
        runs[entry["run"]].append(entry)
    named = {}
    for number, run in enumerate(runs.values(), start=1):
        rank = next((each["rank"] for each in run if each["rank"] is not None), None)
        named[f"Run {number}" + ("" if rank is None else f", rank {rank}")] = run
    for name, run in named.items():
        _summarise(name, run)
    if None in entries:
        print(f"Damaged lines skipped: {entries.count(None)}.")
    if arguments.plot:
        try:
            from ._plot import draw

            draw(named, arguments.plot, arguments.file)
        except ImportError:
            parser.exit(2, "oomguard: --plot needs the 'plot' extra, or: pip install matplotlib\n")
        except (OSError, ValueError) as error:
            parser.exit(2, f"oomguard: cannot write the plot: {plain(str(error))}\n")
    return 0


def _summarise(name: str, run: Entries) -> None:
    import statistics

    steps = [each for each in run if each["kind"] == "step"]
    groups: dict[tuple[Any, ...], Entries] = defaultdict(list)
    for step in steps:
        size = None if step["plan"] == "whole" else step["micro_batch"]
        groups[step.get("training", True), step["plan"], size, step["exact"]].append(step)
    seconds = {key: statistics.median(s["seconds"] for s in group) for key, group in groups.items()}
    rows = []
    for key, group in groups.items():
        training, plan, size, exact = key
        whole = seconds.get((training, "whole", None, True))
        ratio = f" ({seconds[key] / whole:.2f} x)" if whole else ""
        held = max(step["memory"] or 0 for step in group)
        label = plan + ("" if training else " (no gradients)")
        row = _ranges([step["step"] for step in group]), label, size or "all"
        cost = f"{seconds[key] * 1000:.1f} ms{ratio}", format_size(held) if held else None
        rows.append((*row, "yes" if exact else "NO", *cost))
    counts = Counter(each["kind"] for each in run)
    approximate = sum(not step["exact"] for step in steps)
    title = (
        f"{name}: steps {len(steps)}, approximate {approximate}, recoveries {counts['recovered']}"
    )
    print_table(title, ["steps", "plan", "micro-batch", "exact", "median time", "memory"], rows)
    for each in [each for each in run if each["kind"] in ("failed", "waiting", "growing")][-10:]:
        print(f"step {each['step']}, {each['kind']}: {plain(each['message'])}")
    if (summary := from_log(run)).affected_steps:
        print(*map(plain, str(summary).splitlines()), sep="\n")


def _ranges(numbers: list[int]) -> str:
    runs = [
        [number for _, number in group]
        for _, group in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    more = sum(map(len, runs[_MOST_RANGES:]))
    return ", ".join(parts[:_MOST_RANGES]) + (f" and {more} more" if more else "")
