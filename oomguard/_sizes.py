"""Sizes in bytes, to and from text."""

import re

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {_prefix: 1024**_power, f"{_prefix}ib": 1024**_power, f"{_prefix}b": 1000**_power}


def parse_size(size: float | str, name: str = "size", least: int = 1) -> int:
    """Return the bytes in a number or in text such as ``"2GiB"`` or ``"1.5 GB"``."""
    value, least_meant = size, 512  # a card's smallest block
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            value, least_meant = float(match[1]) * _UNITS[match[2]], 0 if match[2] else 2**17
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and 0 < float(value) < least_meant:
        meant = f"{value:g}{'GiB' if float(value) < 256 else 'MiB'}"
        raise ValueError(f"{name} is in bytes, and {value:g} is too few. Did you mean {meant}?")
    if not is_number or not least <= float(value) < 2**63:
        raise ValueError(f"{name} must be a number of bytes or text such as '2GiB', not {size!a}")
    return int(value)


def format_size(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} bytes"
