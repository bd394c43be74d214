"""``oomguard doctor``: the cards, who holds their memory, the host, settings and the fallback."""

import argparse
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from .. import __version__
from .._sizes import format_size
from ._text import print_table

_SETTINGS = ("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def add_parser(commands: Any) -> None:
    summary = "show each card, who holds its memory, and the host's"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    found = _examine()
    if arguments.json:
        print(json.dumps(found))
        return 0
    sizes = ("total_bytes", "used_bytes", "free_bytes")
    cards = [
        [card["index"], card["name"], *(_size(card[s]) for s in sizes)] for card in found["cards"]
    ]
    holders = [
        [card["index"], each["pid"], each["name"], _size(each["used_bytes"])]
        for card in found["cards"]
        for each in card["processes"] or ()
    ]
    if cards:
        print_table(
            "Cards, as nvidia-smi numbers them", ["card", "name", "total", "used", "free"], cards
        )
    if holders:
        print_table("Processes", ["card", "pid", "name", "holds"], holders)
    host = (
        (name[: -len("_bytes")].replace("_", " "), _size(v)) for name, v in found["host"].items()
    )
    print_table("Host", ["", ""], host)
    settings = {name: "(not set)" if v is None else v for name, v in found["settings"].items()}
    print_table("Settings and versions", ["", ""], (settings | found["versions"]).items())
    reason = found["fallback"]["reason"]
    print(f"The fallback into host memory is {f'NOT active: {reason}' if reason else 'active'}.")
    for note in found["notes"]:
        print(note)
    return 0


def _examine() -> dict[str, Any]:
    import importlib.metadata

    import psutil

    from .._machine import host, nvml

    survey, ram, swap = nvml.survey(), psutil.virtual_memory(), psutil.swap_memory()
    cards = [asdict(card) for card in survey.cards]
    for process in (each for card in cards for each in card["processes"] or ()):
        process["name"] = None
        with suppress(psutil.Error):
            process["name"] = psutil.Process(process["pid"]).name()
    versions = {"oomguard": __version__, "python": platform.python_version(), "torch": None}
    with suppress(importlib.metadata.PackageNotFoundError):
        versions["torch"] = importlib.metadata.version("torch")
    sizes = {"ram_total_bytes": ram.total, "ram_available_bytes": host.available()}
    sizes |= {"swap_total_bytes": swap.total, "swap_free_bytes": swap.free}
    return {
        "cards": cards,
        "host": sizes,
        "settings": {name: os.environ.get(name) for name in _SETTINGS},
        "versions": versions | {"driver": survey.driver, "system": platform.platform()},
        "fallback": _fallback(),
        "notes": _notes(survey.problem, cards, swap.total),
    }


def _fallback() -> dict[str, Any]:
    try:
        from .._fallback import why_not_on_cuda
    except (ImportError, OSError) as error:  # the rest of the report is needed all the more
        reason: str | None = f"PyTorch does not load ({ascii(str(error))[1:-1]})"
    else:
        reason = why_not_on_cuda()
    return {"active": reason is None, "reason": reason}


def _notes(problem: str | None, cards: list[dict[str, Any]], swap: int) -> list[str]:
    processes = [each for card in cards for each in card["processes"] or ()]
    unlisted = any(not card["processes"] and (card["used_bytes"] or 0) > 2**30 for card in cards)
    notes = {
        f"No NVIDIA card can be seen ({ascii(problem or 'NVML lists none')[1:-1]}).": not cards,
        "This driver withholds each process's memory, as it does on Windows and WSL.": any(
            each["used_bytes"] is None for each in processes
        ),
        "Some holders cannot be named from here. In a container, they are outside it.": unlisted
        or any(each["name"] is None for each in processes),
        "The page file is small. CUDA fails when it fills, however empty the card is.": (
            os.name == "nt" and swap < 8 * 2**30
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)
