"""Turn PyTorch's samples into cases. A case makes its own arguments, and returns the work to do."""

from functools import partial

import torch
from torch import nn
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

common_utils.extract_test_fn = lambda: None  # it searches the stack for each sample

# Their results hold whatever was in memory.
_UNDEFINED = ("empty", "resize")


def _copy(value, needs_grad=False):
    def copy(tensor):
        made = tensor.detach().clone()
        is_plain = made.layout is torch.strided and made.is_floating_point()
        return made.requires_grad_(needs_grad and tensor.requires_grad and is_plain)

    return tree_map_only(torch.Tensor, copy, value)


def _backward(result, leaves):
    outputs = [out for out in tree_leaves(result) if getattr(out, "requires_grad", False)]
    if outputs:
        sum(out.to_dense().abs().sum() for out in outputs).backward()
    return [leaf.grad for leaf in tree_leaves(leaves) if getattr(leaf, "requires_grad", False)]


class _Model(nn.Module):
    """Inside a model, the guard meets an operation by other means than outside one."""

    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.ones(1)), function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def _operation(op, sample, variant, in_model):
    args, kwargs = _copy(((sample.input, *sample.args), sample.kwargs), variant == "backward")
    function = op.inplace_variant if variant == "in place" else op.op
    if variant == "out":
        results = function(*_copy(args), **_copy(kwargs))
        kwargs["out"] = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), results)
    elif variant == "out is the input":
        result = function(*_copy(args), **_copy(kwargs))
        assert (result.shape, result.dtype) == (args[0].shape, args[0].dtype)
        kwargs["out"] = args[0]
    function = _Model(function) if in_model else function

    def work():
        with torch.set_grad_enabled(variant != "no_grad"):
            result = function(*args, **kwargs)
        found = result, args, kwargs.get("out"), _backward(result, (args, kwargs))
        if any(word in op.name for word in _UNDEFINED):
            return tree_map_only(
                torch.Tensor, lambda t: (t.shape, t.untyped_storage().nbytes()), found
            )
        return found

    return work


def _operator(op):
    supported = op.supported_dtypes("cpu")
    for dtype in [d for d in (torch.float32, torch.complex64, torch.int64) if d in supported][:1]:
        needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")

        def samples(dtype=dtype, needs_grad=needs_grad):
            return list(op.sample_inputs("cpu", dtype, requires_grad=needs_grad))

        yield "making its samples", lambda: lambda: [(s.input, s.args) for s in samples()], 0
        variants = ["no_grad", *["backward"] * needs_grad, *["in place"] * bool(op.inplace_variant)]
        variants += ["out", "out is the input"] * op.supports_out
        for index, sample in enumerate(samples()):
            for variant in variants:
                for in_model in (False, True):
                    case = partial(_operation, op, sample, variant, in_model)
                    yield (
                        f"sample {index}, {variant}{', in a model' * in_model}",
                        case,
                        1 if in_model else 3,
                    )


def _module_step(info, sample, training, mode):
    given = sample.constructor_input
    module = info.module_cls(*_copy(given.args), **_copy(given.kwargs)).train(training)
    args, kwargs = _copy((sample.forward_input.args, sample.forward_input.kwargs), True)

    def work():
        with mode():
            result = module(*args, **kwargs)
        return result, _backward(result, (args, list(module.parameters()))), module.state_dict()

    return work


def _module(info):
    for training in (True, False):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
        for index, sample in enumerate(info.module_inputs_func(info, training=training, **options)):
            name, given = f"sample {index}, training={training}", sample.constructor_input

            def construct(given=given):
                args, kwargs = _copy((given.args, given.kwargs))
                return lambda: info.module_cls(*args, **kwargs).state_dict()

            if not info.is_lazy:
                yield f"{name}, construction", construct, 2
            for mode in (torch.enable_grad, torch.no_grad) if sample.forward_input else ():
                case = partial(_module_step, info, sample, training, mode)
                yield f"{name}, {mode.__name__}", case, 2


def _optimizer_steps(info, options):
    weight, x = nn.Parameter(torch.randn(6, 5)), torch.randn(4, 6)
    options = _copy(options)

    def work():
        optimizer = info.optim_cls([weight], **options)

        def closure():
            optimizer.zero_grad()
            loss = (x @ weight).square().mean()
            loss.backward()
            if info.only_supports_sparse_grads:
                weight.grad = weight.grad.to_sparse()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        return weight, optimizer.state_dict()["state"]

    return work


def _optimizer(info):
    for sample in info.optim_inputs_func(device="cpu"):
        for way in (None, *(each for each in info.supported_impls if each != "differentiable")):
            options = sample.kwargs | ({way: True} if way else {})
            yield f"{sample.desc}, {way}", partial(_optimizer_steps, info, options), 8


def _initialiser(name):
    function = getattr(nn.init, name)
    extra = {"constant_": (2.0,), "sparse_": (0.5,)}.get(name, ())

    def case(shape, transposed):
        weight = nn.Parameter(torch.zeros(shape).mT if transposed else torch.zeros(shape))
        return lambda: function(weight, *extra)

    for shape in ((6, 4), (6, 4, 3)):
        for transposed in (False, True):
            yield f"{shape}, transposed={transposed}", partial(case, shape, transposed), 8


# Each subject's function yields a name, a case, and how many of its allocations to fail in turn.
SUBJECTS = {
    "operators": {op.full_name: partial(_operator, op) for op in op_db},
    "modules": {info.formatted_name: partial(_module, info) for info in module_db},
    "optimizers": {info.name: partial(_optimizer, info) for info in optim_db},
    "initialisers": {
        name: partial(_initialiser, name)
        for name in vars(nn.init)
        if name.endswith("_") and not name.startswith("_")
    },
}
