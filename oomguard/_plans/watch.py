"""Watch a forward for what could not be undone, and for what a second run must do alike.

This is a function mode, because under a dispatch mode PyTorch swaps some formulas for others that
round differently, and a call that may well fit has to keep its bits.
"""

import inspect
import re
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._device.sharing import rank
from .._errors import HOME, Unfit
from .._patches.addresses import hand_out
from .._tree import tensors_in
from .call import Traits

EDITS = "edits its input, a weight or a large buffer in place"
_HOOKS = "hooks into its own backward, which would see each piece alone"
_DOUBTS = dict.fromkeys(("register_hook", "retain_grad", "grad_fn"), _HOOKS)
_DOUBTS["grad"] = "reads the gradients of its weights"
_WRITES = "[a-z_]*[^_]_|numpy|__(setitem|i(add|sub|mul|.*div|mod|pow|and|or|xor|[lr]shift))__"
_PASSING = "overrides.py", "functional.py", "_tensor.py", "_device.py", "modes.py", "staging.py"


class Function:
    """What is known of a function as a mode meets it. Get one by `function_of`."""

    def __init__(self, func: Any) -> None:
        name, home = getattr(func, "__name__", ""), getattr(func, "__module__", None) or ""
        self.is_attribute, self.is_swap = name == "__get__", func == Tensor.data.__set__  # type: ignore[attr-defined]
        self.name = name = getattr(func.__self__, "__name__", "") if self.is_attribute else name
        operators = private.operators_behind(func)
        writes = re.fullmatch(_WRITES, name) or any(map(private.updates_an_argument, operators))
        is_harmless = name in ("requires_grad_", "detach_", "record_stream")
        self.writes = bool(writes or self.is_swap) and not is_harmless
        self.talks = home.startswith("torch.distributed") or "c10d" in home
        is_seeded = any(torch.Tag.nondeterministic_seeded in each.tags for each in operators)
        self.draws = is_seeded or bool(re.search("dropout|rrelu|gumbel|attention|frac", name))
        self.convolves = bool(re.match("conv|lstm|gru|rnn", name))
        signatures: list[Any] = [*map(private.argument_names, operators)]
        names = {argument for each in signatures for argument in each}
        signatures += [inspect.getfullargspec(func).args] if inspect.isfunction(func) else []
        # A norm updates its statistics, although neither its schema nor their version says so.
        self.norm_arguments = next((each for each in signatures if "running_mean" in each), ())
        self.takes_dims = not names.isdisjoint(("dim", "dims", "dim0")) or "soft" in name
        self.is_inert = name in ("shape", "dtype", "device", "ndim", "size", "dim", "numel")


function_of = lru_cache(maxsize=4096)(Function)


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a function is about to write to."""
    known = function_of(func)
    if known.norm_arguments:
        kwargs = dict(zip(known.norm_arguments, args, strict=False)) | kwargs
    is_updating = known.norm_arguments and kwargs.get("training", kwargs.get("use_input_stats", 1))
    statistics = [kwargs.get("running_mean"), kwargs.get("running_var")] if is_updating else ()
    is_in_place = known.writes or kwargs.get("inplace")
    first = (args or tuple(kwargs.values()))[:1] if is_in_place else ()
    table = args[1:2] if kwargs.get("max_norm") else ()  # which an embedding renormalises
    return list(tensors_in((first, table, statistics, kwargs.get("out"))))


class Watch(private.FunctionMode):
    """``writable`` are the tensors from before the call that a snapshot could put back.

    Ahead of what cannot be undone it calls ``on_lasting``, or else raises `Unfit`.
    """

    def __init__(self, traits: Traits, writable: Iterable[Tensor], on_lasting: Any = None) -> None:
        super().__init__()
        self._traits, self._on_lasting = traits, on_lasting
        self._writable, self._made = set(map(private.storage_id, writable)), set[int | None]()
        self._results: list[weakref.ref[Tensor]] = []
        self.lasting: str | None = None
        self.largest = 0  # bytes in one result
        self.doubts: list[str] = []  # against a second run
        self.trace: list[Hashable] = []  # what gradients pass through, with its real numbers
        self.answers: list[bool] = []  # of tensors, to "if"
        self.sites: set[Hashable] | None = None  # the lines that have run, if they are wanted
        self.site: Hashable = None  # that is running
        self.is_in_cudnn = False
        self.around: dict[Hashable, Any] = {}  # a mode to enter, at some sites

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Some collectives show only as operators."""
        with self, private.NO_MODE if rank() is None else _Collectives(self):
            yield

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = function_of(func)
        if known.is_inert:
            return func(*args, **kwargs)
        if known.talks:
            self.object("talks to other ranks")
        elif known.writes or known.norm_arguments or kwargs:
            written = written_by(func, args, kwargs)
            keys = set(map(private.storage_id, written)) - self._made - self._writable
            if keys and not (known.is_swap and private.storage_id(args[1]) in keys):
                self.object(EDITS)
        if self.sites is not None:
            self.sites.add(site := _site(known, args, kwargs))
            self.site, self.is_in_cudnn = site, known.convolves
        if self.site in self.around:
            with self.around[self.site]:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if known.name == "__bool__":
            self.answers.append(result)
        elif known.name in ("tolist", "numpy", "__array__"):
            hand_out(args[0])
        elif known.name in _DOUBTS and "checkpoint" not in sys._getframe(2).f_code.co_filename:
            self.doubts.append(_DOUBTS[known.name])
        elif not known.is_attribute:  # which, like a weight's .grad, is not made anew
            with private.without_function_modes():
                for tensor in [result] if type(result) is Tensor else tensors_in(result):
                    self._note(known, (*args, *kwargs.values()) if kwargs else args, tensor)
        return result

    def _note(self, known: Function, given: tuple[Any, ...], tensor: Tensor) -> None:
        key, made = private.storage_id(tensor), self._made
        if key and key not in made and key not in map(private.storage_id, tensors_in(given)):
            made.add(key)
            self.largest = max(self.largest, tensor.nbytes)
        if tensor.requires_grad:
            self.trace += known, *filter(float.__instancecheck__, given)
            if key in made:
                self._results.append(weakref.ref(tensor))
        if known.draws or known.convolves:
            self._traits.draws_on_cpu |= known.draws and tensor.is_cpu
            self._traits.convolves |= known.convolves and tensor.is_cuda

    def object(self, reason: str) -> None:
        self._traits.runs_once = reason
        if self._on_lasting is None:
            raise Unfit(reason)
        self.lasting = reason
        self._on_lasting()

    def has_made(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor) in self._made

    def has_survivors(self) -> bool:
        """Say whether somebody still holds a result that has a graph."""
        return any(each() is not None for each in self._results)


class _Collectives(private.DispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function_of(func).talks:
            self._watch.object("talks to other ranks")
        return func(*args, **kwargs)


def _site(known: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return the line that calls a function, and the dimensions it names. None: it is ours."""
    frame: Any = sys._getframe(3)
    while frame.f_code.co_filename.endswith(_PASSING):
        frame = frame.f_back
    if frame.f_code.co_filename.startswith(HOME):
        return None
    if not known.takes_dims:
        return id(frame.f_code), frame.f_lineno, known
    named: Any = *args[1:], kwargs.get("dim")
    dims = [d for each in named for d in (each if type(each) in (tuple, list) else [each])]
    return id(frame.f_code), frame.f_lineno, known, *(d for d in dims if type(d) is int and d < 2)
