"""Where an operator puts the samples of its operands: the rules by which `lineage` follows them.

An operator that no rule covers is taken to mix samples, and so is never given a piece of a batch.
A rule takes the arguments by name, an operand's name, that operand, the dimension of its samples,
and the first result. It returns the dimension of the samples in that, or raises `Unfit`.
"""

import re
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._errors import Unfit
from ..._tree import tensors_in

MIXES = "lets the samples of a batch affect each other"
FAILS = "fails when it is given part of the batch"
REDUCED: Any = None  # in place of a dimension: the operator has summed the samples up
Given = dict[str, Any]


def _require(holds: Any) -> None:
    if not holds:
        raise Unfit(MIXES)


def _broadcast(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    if "ignore_index" in given:  # a loss over classes, which are dimension 1 of its scores
        _require(name != "weight" and (name == "target" or dim != 1) and given["self"].dim() > 1)
        return dim - (name == "self" and dim > 1)
    return dim - operand.dim() + (result if result.dim() else given["self"]).dim()


def _before(last: Any, given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    """For an operator that works on the ``last`` dimensions, or with None on all but the first."""
    count = len(given[last]) // (1 + (last == "pad")) if type(last) is str else last
    free = 1 if last is None else operand.dim() - count
    _require(name not in ("weight", "bias") and dim < free)
    return dim


def _product(spec: str, given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    """``spec`` is as for einsum. A third operand is added to the product."""
    *factors, product = spec.split()
    names = [key for key, value in given.items() if isinstance(value, Tensor)]
    letters = dict(zip(names[::-1], (*factors[::-1], product), strict=False))[name]
    letter = letters[dim - operand.dim()]
    return product.index(letter) if letter in product else REDUCED


def _dims(given: Given, rank: int) -> list[int]:
    named = given.get("dim", given.get("dims"))
    return [each % rank for each in ([named] if type(named) is int else named or range(rank))]


def _reduction(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    dims, shrinks = _dims(given, operand.dim()), result.dim() < operand.dim()
    return REDUCED if dim in dims else dim - sum(each < dim for each in dims) * shrinks


def _along(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    """For an operator that works along the dimensions that it is told."""
    if name == "index" and operand.dim() < result.dim():  # as for index_select
        _require("source" not in given and "value" not in given)
        return _dims(given, result.dim())[0]
    dims = _dims(given, max(operand.dim(), result.dim()))
    if result.dim() > operand.dim():  # as for stack
        return dim + (dims[0] <= dim)
    _require(dim not in dims)
    return dim - (dims[0] < dim) * (result.dim() < operand.dim())


def _indexing(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    """Indices may pick within each sample, or from a shared table. One mask may pick rows."""
    used = {at: index for at, index in enumerate(given["indices"]) if index is not None}
    (at, index), *others = used.items()
    is_put = "values" in given
    _require(not is_put or given["has_samples"](given["self"]) or index.dtype is torch.bool)
    if any(each.dtype is torch.bool for each in used.values()):
        _require(not others and name != "values" and (not is_put or given["values"].numel() == 1))
        dim += at * (name == "indices")
        return dim if is_put or dim < at else max(dim - index.dim() + 1, at)
    rank = max(each.dim() for each in used.values())
    first = at if max(used) - at < len(used) else 0  # where the picked dimensions go
    if is_put:
        _require(name != "indices" and (name != "self" or dim < at))
        return dim + (given["self"].dim() - len(used) + rank - operand.dim()) * (name == "values")
    if name == "self" and dim in used:
        _require(given["is_range"](used[dim], operand.shape[dim]))
        name, operand, dim = "indices", used[dim], used[dim].shape.index(operand.shape[dim])
    if name == "indices":
        return first + dim + rank - operand.dim()
    return dim - sum(each < dim for each in used) + rank * (dim >= first)


def _batch_norm(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    """Instance norm comes here too, with each sample's channels as channels of their own."""
    _require(not name.startswith("running"))
    return dim if name == "input" else 1


def _recurrent(given: Given, name: str, operand: Tensor, dim: int, result: Tensor) -> Any:
    place = 0 if given["batch_first"] and "weight_stride0" in given else 1
    wanted = operand.dim() - 2 if name.startswith(("hx", "cx")) else place
    _require(dim == wanted and not given["batch_sizes"] and not name.startswith("weight"))
    return place


_LOSSES = "(mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy.*|nll_loss(2d)?_forward"
_RULES: dict[str, Any] = {
    f"""{_LOSSES}|copy|clone|_to_copy|where|masked_fill|fill|native_dropout|bernoulli|normal|repeat
    |complex|polar|_prelu_kernel|log_sigmoid_forward|hard.*|softplus|softshrink|c?elu|leaky_relu
    |gelu|mish|threshold|floor_divide|__.*|isnan|isinf|equal|allclose|_local_scalar_dense
    |_assert_async""": _broadcast,
    """(nan)?sum|mean|prod|a?max|a?min|aminmax|(std|var)(_mean)?|median|any|all|logsumexp|argm..
    |linalg_vector_norm|count_nonzero""": _reduction,
    "(add)?mm|_addmm_activation": partial(_product, "ik kj ij"),
    "(badd)?bmm": partial(_product, "bik bkj bij"),
    "(add)?mv": partial(_product, "ik k i"),
    "dot": partial(_product, "k k -"),
    "index(_put)?": _indexing,
    "embedding": partial(_before, 0),
    "constant_pad_nd": partial(_before, "pad"),
    "native_layer_norm|_fused_rms_norm": partial(_before, "normalized_shape"),
    "tri[lu]|_scaled_dot_product_.*|_cdist_forward": partial(_before, 2),
    """.*convolution|.*_pool[123]d.*|_?upsample_.*|.*grid_sampler.*|native_group_norm|im2col|col2im
    |re(flec|plica)tion_pad.d|pixel_(un)?shuffle|_thnn_fused_.*_cell|affine_grid_generator
    |_transformer_encoder_layer_fwd|_native_multi_head_attention""": partial(_before, None),
    ".*batch_norm.*": _batch_norm,
    "_cudnn_rnn|miopen_rnn|mkldnn_rnn_layer": _recurrent,
}
_SHAPE_ONLY = "new_.*|.*_like|sym_.*|is_same_size|_assert_tensor_meta.*|.*sdp_choice|record_stream"


class Operator:
    """What is known of an operator. Get one by `operator_of`."""

    def __init__(self, func: Any) -> None:
        name = self.name = func.overloadpacket.__name__.removesuffix("_")
        self.is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        self.is_loss = bool(re.fullmatch(_LOSSES, name))
        self.reads, self.writes = not re.fullmatch(_SHAPE_ONLY, name), private.is_mutable(func)
        listed = (rule for names, rule in _RULES.items() if re.fullmatch(names, name, re.VERBOSE))
        is_told = not {"dim", "dims"}.isdisjoint(private.argument_names(func))
        rule = _broadcast if torch.Tag.pointwise in func.tags else next(listed, is_told and _along)
        self.rule = (func.namespace == "aten" and rule) or None


operator_of = lru_cache(maxsize=4096)(Operator)


def with_fixed_draws(func: Any, given: Given) -> tuple[Any, int]:
    """Run it so that dropout keeps every unit and any other draw is one number. Count the draws."""
    name, rates = operator_of(func).name, {"dropout_p", "dropout"} & {*private.argument_names(func)}
    is_seeded = torch.Tag.nondeterministic_seeded in func.tags and given.get("train") is not False
    if rates or not is_seeded or "rnn" in name:
        return private.call_by_name(func, given | dict.fromkeys(rates, 0.0)), 0
    if name == "native_dropout":
        result: Any = given["input"].clone(), torch.ones_like(given["input"], dtype=torch.bool)
    elif name == "bernoulli":  # its kernel asserts on the probabilities
        result = (given["self"] if operator_of(func).writes else given["self"].clone()).fill_(1)
    elif re.match("rand(?!perm)|uniform|normal|exponential", name):
        value = (given.get("low") or given.get("from") or 0) + 0.75
        result = private.call_by_name(func, given).fill_(value)
    else:
        raise Unfit(f"draws random numbers ({name}) in a way that cannot be checked")
    return result, next(tensors_in(result)).numel()


def check_values(name: str, given: Given) -> None:
    """Raise for values on which a kernel would assert, which on a card ends the process.

    The whole batch has none, but a forward may compute them from the size of its batch.
    """
    source: Any = given.get("weight") if name == "embedding" else given.get("self")
    checks: list[tuple[Any, float, float]] = []
    if name in ("index", "index_put"):
        has_mask = any(each.dtype is torch.bool for each in tensors_in(given["indices"]))
        pairs = zip(given["indices"], source.shape, strict=False)
        checks = [(i, -n, n - 1) for i, n in pairs if i is not None and not has_mask]
    elif name == "embedding" or isinstance(given.get("index"), Tensor) and name != "take":
        size, index = (source.shape or [1])[given.get("dim", 0)], given.get("indices")
        checks = [(given.get("index", index), -size * (name == "index_fill"), size - 1)]
    elif "ignore_index" in given:
        labels = given["target"]
        checks = [(labels[labels != given["ignore_index"]], 0, source.shape[source.dim() > 1] - 1)]
    elif name == "binary_cross_entropy":
        checks = [(source, 0, 1), (given["target"], 0, 1)]
    elif name == "_assert_async":
        checks = [(source != 0, 1, 1)]
    for values, low, high in checks:
        if values.numel() and not low <= values.min() <= values.max() <= high:
            raise Unfit(FAILS)
