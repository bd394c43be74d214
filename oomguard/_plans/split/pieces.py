"""Find the batch in a call's arguments, cut it, and run the forward on one piece."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._errors import Unfit
from ..._tree import Leaves, Path, Tree, dict_type_of, parts_of
from ..call import Forward

Layout = tuple[tuple[Path, int], ...]  # the tensors that hold samples, and along which dimension
_MOST_LAYOUTS = 24


def layouts(tensors: dict[Path, Tensor], batch_dim: int | None) -> list[Layout]:
    """List those that the shapes allow, likeliest first. Only a trial can tell them apart."""
    shapes = {path: tensor.shape for path, tensor in tensors.items() if tensor.dim()}
    leads = (0, 1) if batch_dim is None else (batch_dim,)
    sizes = [(shape[dim], dim) for dim in leads for shape in shapes.values() if dim < len(shape)]
    streams = [_of_size(size, dim, shapes) for size, dim in dict.fromkeys(sizes) if size > 1]
    # Each size's first guess is tried before any size's second.
    rounds = itertools.zip_longest(*(itertools.islice(s, _MOST_LAYOUTS) for s in streams[:6]))
    return list(dict.fromkeys(filter(None, itertools.chain(*rounds))))[:_MOST_LAYOUTS]


def _of_size(size: int, lead: int, shapes: dict[Path, Any]) -> Iterator[Layout]:
    choices = {
        path: [dim for dim in dict.fromkeys((lead, 0, 1)) if shape[dim : dim + 1] == (size,)]
        for path, shape in shapes.items()
    }
    first: dict[Path, int | None] = {path: dims[0] for path, dims in choices.items() if dims}
    others = [(path, dim) for path in first for dim in (*choices[path][1:], None)]
    for count in range(len(first) + 1):  # fewest departures from the first guess first
        for changes in itertools.combinations(others, count):
            if len(dict(changes)) == count:
                yield tuple(
                    (p, dim) for p, dim in (first | dict(changes)).items() if dim is not None
                )


def samples_in(tensors: dict[Path, Tensor], layout: Layout) -> int | None:
    """Return None if ``tensors`` do not have this layout."""
    shapes = ((tensors[path].shape if path in tensors else ())[dim:][:1] for path, dim in layout)
    sizes = set(shapes)
    return next(iter(sizes.pop()), None) if len(sizes) == 1 else None


def cut(tensors: dict[Path, Tensor], layout: Layout, window: range) -> dict[Path, Tensor]:
    """A contiguous tensor stays so: cuDNN insists on that for an RNN's state, as does view()."""
    piece = dict(tensors)
    with torch.enable_grad():  # or a copy would forget that it needs a gradient
        for path, dim in layout:
            part = tensors[path].narrow(dim, window.start, len(window))
            piece[path] = part.contiguous() if tensors[path].is_contiguous() else part
    return piece


def as_leaves(tensors: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """Cut them off from the graph that made them."""
    return {p: t.detach().requires_grad_() if t.requires_grad else t for p, t in tensors.items()}


def is_bare(tensor: Tensor) -> bool:
    """Say whether a cut or a join would lose nothing of it."""
    is_marked = any(not name.startswith("_dynamo") for name in vars(tensor))
    return type(tensor) is nn.Parameter or (type(tensor) is Tensor and not is_marked)


def are_alike(first: Any, second: Any) -> bool:
    """Compare what two pieces have left. Tensors are known not to depend on the samples."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape
    # Another object's == may mean anything: that of a metric makes a new metric.
    is_value = type(first) is type(second) and not Tree(first).opaque()
    same = first is second or (is_value and first == second)
    return bool(same.all() if hasattr(same, "all") else same)


class Given(NamedTuple):
    """Stands in a result for one of the call's own tensors or containers."""

    path: Path


def run_piece(forward: Forward, arguments: Tree, piece: dict[Path, Tensor]) -> Tree:
    """Return all that the forward hands back: its result, and the dicts and lists that it fills."""
    args, kwargs = arguments.build(piece)
    containers = {p: c for p, c in Tree((args, kwargs)).containers.items() if len(p) > 1}
    before = {path: _parts(each) for path, each in containers.items()}
    result, filled = forward(args, kwargs), {}
    for path, container in containers.items():
        now, old = _parts(container), before[path]
        if [*now] != [*old] or any(now[key] is not old[key] for key in now):
            if not isinstance(container, dict | list) or getattr(container, "__dict__", None):
                raise Unfit(f"changes the {type(container).__name__} that it was given")
            filled[path] = now
    paths = {id(each): path for path, each in (piece | containers).items()}
    outcome = Tree((result, filled), objects=True, shut=paths)
    outcome.containers = {}
    for path, leaf in outcome.leaves.items():
        if id(leaf) in paths:
            outcome.leaves[path] = Given(paths[id(leaf)])
        elif isinstance(leaf, Tensor) and not is_bare(leaf):
            raise Unfit("returns a tensor that carries more than its values")
    return outcome


def _parts(container: Any) -> dict[Any, Any]:
    return (parts_of(container) or (None, {}))[1]


def deliver(outcome: Tree, joined: Leaves, arguments: Tree) -> Any:
    """Return the whole batch's result, and leave in its ``arguments`` what the forward would."""
    own = arguments.leaves | arguments.containers
    given = {path: own[leaf.path] for path, leaf in joined.items() if type(leaf) is Given}
    result, filled = outcome.build(joined | given)
    for path, parts in filled.items():
        if isinstance(container := own[path], list):
            container[:] = parts.values()
        else:
            dict_type_of(container).clear(container)
            dict_type_of(container).update(container, parts)
    return result
