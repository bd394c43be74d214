"""Each private PyTorch name does what we rely on it for."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from oomguard import _torch_private as private


class Names(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.aliases = [], []

    def run(self, func, args, kwargs):
        result = self.decomposed(func, args, kwargs)
        if result is not NotImplemented:
            return result
        self.seen.append(func.overloadpacket.__name__)
        self.aliases.append(private.aliases(args[:1])[0])
        return func(*args, **kwargs)


def test_composites_are_taken_apart_in_inference_mode():
    with torch.inference_mode():
        x = torch.ones(2, 2)
        with Names() as mode:
            nn.functional.linear(x, x)
    assert "mm" in mode.seen and "linear" not in mode.seen


def test_an_alias_shares_the_version_even_inside_a_mode_and_unobserved_hides_it():
    x = torch.ones(2)
    with Names() as mode:
        x.sin()
    x.add_(1)
    assert mode.seen == ["sin"] and private.version(mode.aliases[0]) == private.version(x) == 1


def test_schemas_name_the_arguments_and_say_what_is_written():
    add, x = torch.ops.aten.add.Tensor, torch.ones(2)
    given = private.named_arguments(add, (x, x), {"alpha": 2})
    assert private.argument_names(add) == private.scalar_arguments(add) == tuple(given)
    assert private.call_by_name(add, given).tolist() == [3, 3]
    assert private.updates_an_argument(torch.ops.aten.add_.Tensor)
    assert not private.updates_an_argument(torch.ops.aten.add.out)


def test_a_function_mode_can_be_lifted_from_under_another():
    seen = []

    class Records(private.FunctionMode):
        def run(self, func, args, kwargs):
            seen.append(func)
            return func(*args, **kwargs)

    with Records(), torch.device("meta"):
        with private.without_our_modes():
            assert torch.ones(1).is_meta
        torch.zeros(1)
    assert torch.zeros in seen and torch.ones not in seen


def test_storages_are_identified_and_their_users_counted():
    x = torch.ones(4)
    storage, view = x.untyped_storage(), x.detach()
    assert private.storage_id(x) == private.storage_id(view) != private.storage_id(x.clone())
    assert private.storage_id(x.to_sparse()) is None and private.tensors_on(storage) == 2
    private.revive(storage)
    del view
    assert private.tensors_on(storage) == 1


def test_a_node_shows_what_it_has_saved():
    x = torch.ones(2, requires_grad=True)
    y = x.exp()
    assert private.saved_names(type(y.grad_fn)) and not private.saved_names(type((-x).grad_fn))
    if torch.__version__ >= "2.7":
        assert [*map(private.storage_id, private.saved_by(y.grad_fn))] == [private.storage_id(y)]


def test_work_can_be_put_off_to_the_end_of_backward():
    x, seen = torch.ones((), requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda _: private.before_backward_ends(lambda: seen.append(x.grad)))
    private.before_backward_ends(lambda: seen.append("now"))
    y.backward()
    assert seen == ["now", x.grad]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_noticed(reentrant):
    seen = []

    def look(x):
        seen.append((private.inside_function_forward(), private.saved_hooks_are_free()))
        return x

    look(checkpoint(look, torch.ones(1, requires_grad=True), use_reentrant=reentrant))
    assert seen == [(reentrant, reentrant), (False, True)]


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append(private.is_transforming())
        return x.sum()

    look(torch.ones(2))
    torch.func.grad(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    with torch.autograd.forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [False, True, True, True]


def test_a_modules_tables_and_hooks():
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(norm)
    assert isinstance(norm, private.BatchNorm) and "training" in private.MODULE_INTERNALS
    assert private.children(model) == {"0": norm} and "running_mean" in private.buffers(norm)
    assert private.is_parameter_or_view(private.parameters(norm)["weight"][:1])
    norm.register_full_backward_hook(print)
    norm.register_forward_hook(print)
    assert [*map(len, private.tables_of(norm))] == [2, 3, 0, 0, 1, 1]
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert [*map(len, private.global_hooks())] == [1, 0, 0]


def test_compiled_modules_are_noticed():
    model = nn.Linear(1, 1)
    assert not private.is_compiled(model) and private.is_compiled(torch.compile(model))
    model.compile()
    assert private.is_compiled(model)


def test_an_rnn_uses_swapped_weights_without_copying_them():
    rnn = nn.GRU(2, 2)
    private.parameters(rnn)["weight_ih_l0"] = weight = nn.Parameter(torch.ones(6, 2))
    private.refresh_rnns([rnn])
    assert vars(rnn)[private.RNN_CACHES[0]][0] is weight and not rnn._weights_have_changed()


def test_retain_graph_is_visible_from_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.backward_keeps_graph()))
    y = x.sin()
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]


def test_modes_and_autocast_can_be_switched_off():
    seen, x = [], torch.ones(2, 2).float()

    class Records(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Records(), Names() as names, torch.autocast("cpu", torch.bfloat16):
        with private.unobserved():
            x.sin()
        with private.without_function_modes(), private.without_autocast():
            product = x @ x
    assert (seen, names.seen, product.dtype) == ([], ["mm"], torch.float32)


def test_marks_change_with_an_edit_and_with_other_data():
    tensors = [torch.ones(2), torch.ones(2).to_sparse()]
    for each in (tensors[:1], tensors):
        marks = [private.edit_marks(each), private.edit_marks(each)]
        private.aliases(each)[0].add_(1)
        marks.append(private.edit_marks(each))
        each[0].data = torch.zeros(2)
        marks.append(private.edit_marks(each))
        assert marks[0] == marks[1] != marks[2] != marks[3]


def test_marks_change_with_a_resize_that_failed():
    for others in ([], [torch.ones(2).to_sparse()]):
        tensors = [torch.ones(2), *others]
        before = private.edit_marks(tensors)
        with pytest.raises(RuntimeError, match="allocate|out of memory"):
            tensors[0].resize_(2**50)
        assert (private.edit_marks(tensors) != before) == (tensors[0].numel() != 2)


def test_backward_and_grad_end_in_one_function_that_is_told_their_inputs(monkeypatch):
    from torch.autograd import grad

    seen, x = [], torch.ones(2, requires_grad=True)
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    private.surround_backward(lambda run, inputs: seen.append(len(inputs)) or run())
    x.sum().backward()
    assert grad(x.sum(), x)[0].tolist() == [1, 1] and seen == [0, 1]


def test_the_hooks_of_a_tensor_are_seen_when_it_is_gone():
    y = torch.ones(2, requires_grad=True).sin()
    hooks = private.hooks_of(y, make=True)
    assert not hooks
    y.register_hook(print)
    del y
    assert len(hooks) == 1


def test_functions_are_traced_to_their_operators():
    def updates(func):
        return any(map(private.updates_an_argument, private.operators_behind(func)))

    assert updates(torch.Tensor.add_) and updates(torch.fused_moving_avg_obs_fake_quant)
    assert (
        not updates(torch.add) and not updates(torch.sort) and private.operators_behind(torch.add)
    )
    assert private.operators_behind(nn.functional.relu) == []


def test_kernel_switches_come_back():
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        inside = private.Settings()
    with torch._C.DisableTorchFunction(), inside.again():
        assert not torch.backends.cuda.flash_sdp_enabled() and torch.backends.cudnn.benchmark
        assert torch._C._is_torch_function_enabled()
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cudnn.benchmark
    assert not private.allows_tf32()


def test_a_storages_address_and_the_hosts_stream():
    x = torch.ones(2)
    assert private.address(x.untyped_storage()) == x.data_ptr() and private.stream_of(x.device) == 0


def test_each_checkpointed_part_has_a_hook_of_its_own():
    hooks, x = [], torch.ones(2, requires_grad=True)
    for _ in range(2):
        checkpoint(lambda x: hooks.append(private.innermost_saved_hook()), x, use_reentrant=False)
    assert None not in hooks and hooks[0] is not hooks[1]
    assert private.innermost_saved_hook() is None


def test_the_cache_of_parametrizations_is_among_the_global_tables():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with nn.utils.parametrize.cached():
        assert model.weight is next(iter(private.global_hooks()[-1].values()))


def test_a_custom_functions_node_is_told_from_pytorchs_own():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    x = torch.ones(2, requires_grad=True)
    nodes = Twice.apply(x).grad_fn, (2 * x).grad_fn
    assert [private.is_python_node(node) for node in nodes] == [True, False]


def test_many_tensors_are_scaled_and_measured_at_once():
    tensors = [torch.tensor([1.0, -4.0]), torch.tensor([[0.5]])]
    private.multiply_all(tensors, torch.tensor(2.0))
    assert [float(each) for each in private.norm_of_each(tensors, torch.inf)] == [8.0, 1.0]
    private.copy_from_joined(tensors, torch.tensor([0.0, 0.0, 1.0]))
    assert [each.tolist() for each in tensors] == [[0, 0], [[1]]]
    copies = private.joined(tensors, None), private.joined(tensors[1:], "cpu")
    tensors[1].neg_()
    assert [each.tolist() for each in copies] == [[0, 0, 1], [1]]
    assert private.has_storage(tensors[0]) and not private.has_storage(tensors[0].to_sparse())
