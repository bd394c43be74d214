"""Every private PyTorch name that we rely on. ``tests/unit/test_torch_private.py`` covers each."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from .allocators import cpu_allocator as cpu_allocator
from .allocators import cuda_allocator as cuda_allocator
from .allocators import drop_cublas_workspaces as drop_cublas_workspaces
from .allocators import is_allocators_own as is_allocators_own
from .allocators import shared_library as shared_library
from .modes import DispatchMode as DispatchMode
from .modes import FunctionMode as FunctionMode
from .modes import add_mode as add_mode
from .modes import count_function_modes as count_function_modes
from .modes import function_modes as function_modes
from .modes import has_dispatch_mode as has_dispatch_mode
from .modes import is_symbolic
from .modes import remove_mode as remove_mode
from .modes import unobserved as unobserved
from .modes import without_our_modes as without_our_modes
from .switches import Settings as Settings
from .switches import allows_tf32 as allows_tf32
from .threads import ThreadState as ThreadState
from .threads import innermost_saved_hook as innermost_saved_hook
from .threads import saved_hooks_are_free as saved_hooks_are_free

_C: Any = torch._C
BatchNorm = _BatchNorm
NO_MODE: AbstractContextManager[Any] = nullcontext()
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")  # of an RNN's weights
MODULE_INTERNALS = frozenset((*vars(nn.Module()), *RNN_CACHES))

has_storage: Callable[[Tensor], bool] = _C._has_storage
without_function_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction
without_autocast: Callable[[], AbstractContextManager[Any]] = _C._DisableAutocast
multiply_all: Callable[[list[Tensor], Tensor], None] = torch._foreach_mul_
norm_of_each: Callable[[list[Tensor], float], Iterable[Tensor]] = torch._foreach_norm
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
as_cuda_starts: Callable[[Callable[[], None]], None] = torch.cuda._lazy_call

# Modules

children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
tables_of: Callable[[nn.Module], tuple[dict[Any, Any], ...]] = attrgetter(
    "_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
)


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Like ``model.modules()``, without building each one's name."""
    found, seen = [model], {id(model), id(None)}
    for table in filter(None, map(children, found)):
        for child in table.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def global_hooks() -> tuple[dict[Any, Any], ...]:
    """Return what any module's call uses, such as the weights under ``parametrize.cached()``."""
    home = nn.modules.module
    return home._global_forward_pre_hooks, home._global_forward_hooks, parametrize._cache


def is_compiled(module: nn.Module) -> bool:
    return "_compiled_call_impl" in vars(module) or "_orig_mod" in children(module)


def refresh_rnns(rnns: Iterable[nn.RNNBase]) -> None:
    """Point their caches at their present weights. Left to itself, each would also copy them."""
    for rnn in rnns:
        weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
        references = [None if weight is None else weakref.ref(weight) for weight in weights]
        vars(rnn).update(zip(RNN_CACHES, (weights, references), strict=True))


# Operators

is_mutable: Callable[[Any], bool] = attrgetter("_schema.is_mutable")


@cache
def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(operator), args, strict=False)) | kwargs


def call_by_name(operator: Any, given: dict[str, Any]) -> Any:
    places = {each.name: each for each in operator._schema.arguments if not each.kwarg_only}
    last = max((at for at, name in enumerate(places, 1) if name in given), default=0)
    args = (given.get(name, each.default_value) for name, each in list(places.items())[:last])
    return operator(*args, **{name: each for name, each in given.items() if name not in places})


@cache
def scalar_arguments(operator: Any) -> tuple[str, ...]:
    """Name those that may be a number to compute with, and not a size or a dimension."""
    kinds = "Tensor", "number", "float", "Optional[number]", "Optional[float]"
    return tuple(each.name for each in operator._schema.arguments if str(each.type) in kinds)


def updates_an_argument(operator: Any) -> bool:
    """Say whether it writes to an argument that is not there just to take its result."""
    written = (a for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write)
    return any(not argument.is_out for argument in written)


def operators_behind(func: Any) -> list[Any]:
    """Return an operator itself, or the operators that go by a built-in function's name."""
    if isinstance(func, torch._ops.OpOverload):
        return [func]
    name = getattr(func, "__name__", "")
    if not isinstance(func, torch._ops.OpOverloadPacket | FunctionType) and name:
        func = getattr(torch.ops.aten, name, None)
    if not isinstance(func, torch._ops.OpOverloadPacket):
        return []
    overloads = (getattr(func, overload) for overload in func.overloads())
    # TorchScript adds overloads for lists, strings and numbers.
    return [each for each in overloads if _C._dispatch_has_kernel(each.name())]


# Tensors


def version(tensor: Tensor) -> int:
    """Return the count of in-place edits. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def edit_marks(tensors: list[Tensor]) -> list[int | None]:
    """Return numbers that change when a tensor is edited, resized or given other data."""
    with without_function_modes():
        return [*map(version, tensors), *map(storage_id, tensors), *map(Tensor.numel, tensors)]


def aliases(tensors: list[Tensor]) -> list[Tensor]:
    """Detach them and keep sharing their version counters, even from inside a dispatch mode."""
    hidden = NO_MODE if any(map(has_kernels, set(map(type, tensors)))) else unobserved()
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False), hidden:
        return [tensor.detach() for tensor in tensors]


def has_kernels(kind: Any) -> bool:
    """Say whether a tensor subclass runs its operators itself, as DTensor does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_parameter_or_view(tensor: Tensor) -> bool:
    return issubclass(type(tensor if tensor._base is None else tensor._base), nn.Parameter)


def storage_id(tensor: Tensor) -> int | None:
    """Return what tensors on one storage have in common, or None for a tensor without one."""
    return _C._storage_address(tensor) if has_storage(tensor) else None  # type: ignore[no-any-return]


def address(storage: torch.UntypedStorage) -> int:
    """Return where the bytes are, without this counting as handing them out."""
    try:
        return int(_C.StorageBase.data_ptr(storage))
    except RuntimeError:  # it only stands for others, as a DTensor's does
        return 0


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Count the live tensors that use ``storage``."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def revive(storage: torch.UntypedStorage) -> None:
    """Make safe what came out of a weak reference while only C++ held it."""
    storage._fix_weakref()  # type: ignore[attr-defined]


def joined(tensors: list[Tensor], device: str | None) -> Tensor:
    """Return a flat copy of them all, with no Python for each."""
    flat: Tensor = _C._nn.flatten_dense_tensors(tensors)
    return flat.to(device or flat.device, copy=len(tensors) == 1)  # of which it is a view


def copy_from_joined(tensors: list[Tensor], flat: Tensor) -> None:
    torch._foreach_copy_(tensors, _C._nn.unflatten_dense_tensors(flat, tensors))


def stream_of(device: torch.device) -> int:
    """Return the address of the stream that ``device``'s work now goes to. It is quick."""
    return int(_C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


def hooks_of(tensor: Tensor, *, make: bool = False) -> dict[Any, Any] | None:
    """Return the table of its gradient's hooks. ``make`` has it exist, for those to come."""
    if make:
        tensor.register_hook(id).remove()
    return tensor._backward_hooks


# Autograd


@cache
def saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Node) -> Iterator[Tensor]:
    """Yield what ``node`` has saved with no hook. PyTorch before 2.7 does not show it."""
    for name in saved_names(type(node)):
        with suppress(RuntimeError, AttributeError):  # it may have been released
            found = getattr(node, name)
            for saved in found if isinstance(found, tuple) else (found,):
                if saved.unpack_hook is None and isinstance(saved.data, Tensor):
                    yield saved.data


def is_python_node(node: Node) -> bool:
    """Say whether it belongs to a custom ``autograd.Function``."""
    return isinstance(node, _C._FunctionBase)


def inside_function_forward() -> bool:
    """Say whether a custom Function's forward is running, as under reentrant checkpointing."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def before_backward_ends(work: Callable[[], None]) -> None:
    """Have the running backward call ``work`` last, and raise its error. With none, call it now."""
    if _C._current_graph_task_id() < 0:
        return work()
    torch.autograd.Variable._execution_engine.queue_callback(work)


def drop_failed_backward(device: torch.device) -> None:
    """A backward that fails leaves tasks in the device's queue, and they hold its graph.

    Wait for an empty task that is queued behind them all.
    """
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        start = torch.empty(0, device=device, requires_grad=True)
        last: Any = start.clone()
        last.grad_fn._set_sequence_nr(0)
        last.backward(start.detach())


def surround_backward(surround: Callable[[Callable[[], Any], Any], Any]) -> None:
    """From now on, call ``surround(run, inputs)`` in place of each backward.

    ``backward`` and ``grad`` both end in this one function, under whatever name they were imported.
    """
    original = torch.autograd._engine_run_backward  # type: ignore[attr-defined,assignment]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return surround(partial(original, *args, **kwargs), args[4])

    torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined,assignment]


# Compilers and process groups


def is_transforming() -> bool:
    """Say whether a tracer, a compiler or a function transform is looking at the code that runs."""
    # Dynamo would try to compile our functions, although it has skipped the caller.
    look = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return bool(
        _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or is_symbolic()
        or (look and look())
    )


def group_timeouts() -> list[float]:
    """Return the seconds after which each process group gives up on a collective."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    backends = (g._get_backend(device) for g in groups for device in g._device_types)
    options: list[Any] = [getattr(backend, "options", None) for backend in backends]
    return [each._timeout.total_seconds() for each in options if hasattr(each, "_timeout")]
