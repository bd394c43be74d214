"""Follow a sum over the batch on its way to a loss, and weight the pieces' losses by what is found.

A loss adds up over pieces if it is a sum of *terms*: sums over the samples, each times a constant
and perhaps divided by the number of samples or by a count, such as that of the labelled tokens.
Only this structure shows it. Agreement in value, within bfloat16's rounding, does not.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._errors import Unfit
from ..watch import Watch
from .axes import Given, operator_of

NO_SUM = "returns a value that is neither a sum nor a mean over the batch"
_LINEAR = "neg", "clone", "_to_copy", "copy", "stack", "cat", "sum", "add", "sub", "rsub"
Amount = Any  # a float, or a count that is still on the device
Found = dict[Hashable, list[Any]]  # the counts of one piece, by the line that has made them


class Count(NamedTuple):
    """A sum over the batch that something is divided by, after ``max(count + offset, least)``."""

    site: Hashable  # the line that makes it
    number: int  # among those that this line makes
    is_labels: bool  # a piece that has none of them has a gradient of exactly 0
    offset: float = 0.0
    least: float = -math.inf

    def divisor(self, pieces: list[Found]) -> Amount:
        if any(self.number >= len(each[self.site]) for each in pieces):
            raise Unfit(NO_SUM)
        total: Amount = sum(each[self.site][self.number] for each in pieces)
        if self.is_labels and total.is_cuda:  # it may stay there, which spares a wait
            return total
        return max(float(total) + self.offset, self.least)


class Term(NamedTuple):
    factor: float | None  # None: it is a constant, and no sum over samples
    count: Count | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Total:
    """A value that depends on the whole batch. With no ``terms`` it cannot be had from pieces."""

    terms: tuple[Term, ...] = ()
    count: Count | None = None  # if it can serve as one


def total_after(name: str, given: Given, totals: dict[int, Total], result: Tensor) -> Total:
    """Return what an operator makes of ``totals``, which are some of its operands by their ids."""
    first, other = given.get("src", given.get("self")), given.get("other")
    if name == "mul" and id(first) not in totals:
        first, other = other, first
    mine, theirs = totals.get(id(first), Total()), totals.get(id(other))
    number, count = other if type(other) in (int, float) else None, mine.count
    if name in ("clamp", "clamp_min") and count and given.get("max") is None:
        return Total(
            (), None if torch.is_tensor(given["min"]) else count._replace(least=given["min"])
        )
    if name == "div" and theirs is not None and not given.get("rounding_mode"):
        is_sum = theirs.count and all(t.factor is not None and t.count is None for t in mine.terms)
        return Total(tuple(t._replace(count=theirs.count) for t in mine.terms if is_sum))
    if name in ("mul", "div", "mean") and theirs is None and not given.get("rounding_mode"):
        scale = abs(number or 1) ** (-1 if name == "div" else 1)
        return Total(tuple(t._replace(factor=t.factor and t.factor * scale) for t in mine.terms))
    parts = given.get("tensors") or [first, *([] if other is None or number == 0 else [other])]
    is_cut_off = not result.is_floating_point() and parts[0].is_floating_point()
    if name not in _LINEAR or is_cut_off or not all(each.terms for each in totals.values()):
        return Total()
    terms = (t for p in parts for t in (totals[id(p)].terms if id(p) in totals else [Term(None)]))
    if name == "add" and count and number is not None and count.least == -math.inf:
        count = count._replace(offset=count.offset + number * given.get("alpha", 1))
    elif name not in ("clone", "_to_copy", "sum"):
        count = None
    return Total(tuple(terms), count)


class Weighting(NamedTuple):
    """How one result is joined: for each kind of term, its power of the samples and its count."""

    kinds: tuple[tuple[int, Count | None], ...] = ()
    has_constant: bool = False

    @classmethod
    def of(cls, few: Total, many: Total, ratio: float) -> "Weighting":
        """Compare two trials, of which the second had ``ratio`` times the samples."""
        if not few.terms or [t.count for t in few.terms] != [t.count for t in many.terms]:
            raise Unfit(NO_SUM)
        pairs = [
            (a, b) for a, b in zip(few.terms, many.terms, strict=True) if a.factor and b.factor
        ]
        powers = [(math.log(a.factor / b.factor, ratio), a.count) for a, b in pairs]  # type: ignore[operator]
        if any(abs(power - round(power)) > 1e-6 for power, _ in powers):
            raise Unfit(NO_SUM)
        kinds = dict.fromkeys((round(power), count) for power, count in powers)
        return cls(tuple(kinds), len(pairs) < len(few.terms))

    def amount(self, samples: int, pieces: list[Found], kind: int = 0) -> Amount:
        """Return what the sum over these pieces is divided by."""
        power, count = self.kinds[kind]
        return samples**power * (count.divisor(pieces) if count else 1.0)

    def weights(self, sizes: list[int], pieces: list[Found]) -> list[Amount]:
        """Return what to multiply each piece's result by. Raises `Unfit` if its terms disagree."""
        found = []
        for kind in range(len(self.kinds)):
            total = nonzero(self.amount(sum(sizes), pieces, kind))
            found.append(
                [self.amount(n, [p], kind) / total for n, p in zip(sizes, pieces, strict=True)]
            )
        if len(found) > 1 or self.has_constant:
            first, *others = found = [[*map(float, weights)] for weights in found]
            agree = all(math.dist(first, each) < 1e-9 for each in others)
            if not agree or (self.has_constant and abs(sum(first) - 1) > 1e-6):
                raise Unfit("returns a loss whose terms are means over different things")
        return found[0]


def nonzero(total: Amount) -> Amount:
    """Return a total that can be divided by. Where it is 0, so is all that was summed."""
    return total.where(total != 0, 1) if isinstance(total, Tensor) else total or 1.0


class Counts(private.DispatchMode):
    """Collects what one piece's forward could divide by. It is on only at the lines that do."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self.found: Found = defaultdict(list)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (result := self.decomposed(func, args, kwargs)) is NotImplemented:
            self.note(func, args, result := func(*args, **kwargs))
        return result

    def note(self, func: Any, args: tuple[Any, ...], result: Any) -> Count | None:
        """Take an operator's result. Return the name of the count in it, if there is one."""
        known = operator_of(func)
        is_labels = known.name.startswith("nll_loss")
        if is_labels or (known.name == "sum" and result.numel() == 1):
            value = (result[1] if is_labels else result).detach().to(torch.float64, copy=True)
        elif known.is_loss or known.name == "mean":
            value = args[0].numel() / result.numel() if result.numel() else 0
        else:
            return None
        (values := self.found[self._watch.site]).append(value)
        return Count(self._watch.site, len(values) - 1, is_labels and args[2] is None)
