"""Read the facts out of an error message, or out of a whole log."""

import re
import string
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .wordings import FIGURES, HINTS, SIGNS, WORDINGS, Kind, Wording

SIZES = "requested", "free", "allocated", "reserved", "allowed", "total"  # in a `Reading`
_SIZE = r"(\d{1,30}(?:\.\d{0,9})?) ?([kmgt]i?b|bytes|b)\b"
_COUNT = r"(\d[\d,]{0,26})()"  # of bytes
_FIELDS = {
    name: [each.replace("SIZE", _SIZE).replace("COUNT", _COUNT) for each in patterns]
    for name, patterns in FIGURES.items()
}
_NOISE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|\[(?:rank|default) ?\d{1,6}\]:|\x00")
_BREAKS = re.compile(r"[^\S ]\s*| \s+")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UNKNOWN = 2**63  # WSL, and the lack of a limit, are both reported as 2**64 bytes
_WINDOW = 900  # characters that one message may span
_LEAD_IN = 100  # of them before its decisive words
_CONTEXT = 2500  # that a pattern may look at, either way
_ENDING = 6000  # in which the error that ended a run is looked for
_ROWS = [(row, re.compile(row.pattern)) for row in (*WORDINGS, *HINTS)]
_VAGUE = re.compile(r"out.of.memory|(enough|insufficient|available) memory|\boom\b|to allocate")
_PROGRAMS = "oomguard", "darknet", "yolov5", "lightning"
_SETTINGS = {
    name: re.compile(rf"{name}(?<!\w{name}) ?= ?([1-9]\d{{0,4}})\b")
    for name in ("batch", "mini_batch", "subdivisions")  # Darknet's
}


@dataclass(frozen=True)
class Reading:
    """What a message says. Sizes are in bytes, and None where it does not say."""

    kind: Kind
    message: str = ""
    requested: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    allowed: int | None = None
    processes: tuple[tuple[int, int], ...] = ()  # ids and sizes
    wording: Wording | None = None  # None if nothing was recognised
    # From the text around it:
    has_ranks: bool = False
    program: str | None = None
    windows: bool = False
    darknet_batch: tuple[int | None, int | None] = (None, None)  # batch and subdivisions

    @property
    def is_corrupt(self) -> bool:
        """Whether the request is far beyond any card, and any mistake about a batch."""
        return self.kind is Kind.DEVICE_OOM and (self.requested or 0) > 2**44


class _Mention(NamedTuple):
    row: int
    at: int
    text: str  # from the decisive words on
    lead_in: str


def read(log: str | Iterable[str]) -> Reading:
    """Find the error that matters in a log, or in its consecutive parts. One is held at a time."""
    scan = _Scan()
    for part in [log] if isinstance(log, str) else log:
        scan.add(part)
    return scan.finish()


class _Scan:
    def __init__(self) -> None:
        self._mentions: dict[int, deque[_Mention]] = defaultdict(lambda: deque(maxlen=64))
        self._signs: set[str] = set()
        self._settings: dict[str, int] = {}
        self._text, self._dropped, self._searched = "", 0, 0

    def add(self, part: str) -> None:
        if len(self._text) > _ENDING + _CONTEXT:
            self._search(len(self._text) - _CONTEXT)
            cut = len(self._text) - _ENDING
            self._text, self._dropped = self._text[cut:], self._dropped + cut
            self._searched -= cut
        self._signs |= {"ranks"} if "[rank" in part else set()
        self._text = _BREAKS.sub(" ", _NOISE.sub("", self._text + part))

    def finish(self) -> Reading:
        self._search(len(self._text))
        found = sorted(each for mentions in self._mentions.values() for each in mentions)
        decisive = [each for each in found if each.row < len(WORDINGS)]
        found = decisive or [each for each in found if self._ended_the_run(each)]
        if not found:
            return Reading(Kind.OTHER)
        # A card's report with figures is the cause; the workers that die with it are not.
        kind = _kind(found[0])
        of_card = (each for each in found if _kind(each) is Kind.DEVICE_OOM)
        reports = [each for each in of_card if kind is not Kind.FATAL and "total" in _figures(each)]
        alike = reports or [each for each in found if _kind(each) is kind]
        best = max(alike, key=lambda each: (len(_figures(each)), each.at))
        near = (e for e in found if _kind(e) is _kind(best) and abs(e.at - best.at) < _WINDOW)
        return self._reading(best, _ROWS[next(near).row][0])

    def _search(self, stop: int) -> None:
        text, lower = self._text, _lower(self._text)
        for index, (_, pattern) in enumerate(_ROWS):
            starts = (match.start() for match in pattern.finditer(lower, self._searched))
            for at in deque((each for each in starts if each < stop), maxlen=64):
                lead_in = text[max(at - _LEAD_IN, 0) : at]
                if "Plan failed with" not in text[max(at - 200, 0) : at]:  # cuDNN tries the next
                    mention = _Mention(index, self._dropped + at, text[at : at + _WINDOW], lead_in)
                    self._mentions[index].append(mention)
        self._signs |= {name for name, parts in SIGNS.items() if any(p in lower for p in parts)}
        self._signs |= {"capital"} if "CUDA Error: out of memory" in text else set()
        for name, pattern in _SETTINGS.items():
            if values := pattern.findall(lower):
                self._settings[name] = int(values[-1])
        self._searched = stop

    def _ended_the_run(self, hint: _Mention) -> bool:
        """Runs survive many errors. So one clears memory only if no talk of memory follows it."""
        if _kind(hint) is not Kind.OTHER:
            return True
        at, ending = hint.at - self._dropped, max(len(self._text) - _ENDING, 0)
        # A handler of a shortage may well raise one of Python's own, so earlier talk counts too.
        start = ending if _ROWS[hint.row][0].program == "python" else at
        return at >= ending and not _VAGUE.search(_lower(self._text), start)

    def _reading(self, mention: _Mention, wording: Wording) -> Reading:
        sizes, window = _figures(mention), _window(_lower(mention.text))
        cached = sizes.pop("cached", None)
        if cached is not None and "allocated" in sizes:
            sizes["reserved"] = sizes["allocated"] + cached
        listed = re.findall(rf"process (\d{{1,10}}) has {_SIZE}", window)
        processes = ((int(pid), _bytes(number, unit)) for pid, number, unit in listed)
        # PyTorch's own message begins with its decisive words. Others are shown from further back.
        lead_in = mention.lead_in[-40:].rpartition(" ")[2]
        if wording.program is not None:
            lead_in = re.split(r"[.!] (?=[A-Z])", mention.lead_in[-60:])[-1]
            lead_in = lead_in.partition(" ")[2] if len(lead_in) == 60 else lead_in
        program = next((name for name in _PROGRAMS if name in self._signs), None)
        if "capital" in self._signs and "python" not in self._signs:  # PyTorch writes "error"
            program = "darknet"
        batch, piece, subdivisions = map(self._settings.get, _SETTINGS)
        return Reading(
            wording.kind,
            (lead_in + mention.text[: len(window)]).strip(),
            **sizes,  # type: ignore[arg-type]
            processes=tuple(each for each in processes if each[1] < _UNKNOWN),
            wording=wording,
            has_ranks="ranks" in self._signs,
            program=program,
            windows="windows" in self._signs,
            darknet_batch=(batch, (batch // piece if batch and piece else None) or subdivisions),
        )


def _kind(mention: _Mention) -> Kind:
    return _ROWS[mention.row][0].kind


def _lower(text: str) -> str:
    lower = text.lower()
    return lower if len(lower) == len(text) else text.translate(_LOWER)  # a few letters lengthen


def _figures(mention: _Mention) -> dict[str, int]:
    if _kind(mention) not in (Kind.DEVICE_OOM, Kind.HOST_OOM):
        return {}
    window = _window(_lower(mention.text))
    sizes = _sizes(window)
    if "requested" not in sizes and _ROWS[mention.row][0].program:  # some give the size first
        found = _sizes(_lower(mention.lead_in) + window)
        sizes |= {"requested": found["requested"]} if "requested" in found else {}
    return sizes


def _window(window: str) -> str:
    """Return one message, up to where the next begins."""
    following = re.compile(
        r"traceback \(most|during handling|(?:cuda|hip) out of memory|oomguard:"
    ).search(window, 45)
    return window[: following.start()] if following else window


def _sizes(window: str) -> dict[str, int]:
    sizes = {}
    for name, patterns in _FIELDS.items():
        match = next(filter(None, (re.search(pattern, window) for pattern in patterns)), None)
        if match and (size := _bytes(*match.groups())) < _UNKNOWN:
            sizes[name] = size
    return sizes


def _bytes(number: str, unit: str) -> int:
    return round(float(number.replace(",", "")) * 1024 ** "bkmgt".index(unit[:1]))  # type: ignore[no-any-return]
