"""What CUDA's kernels do that the CPU's do not: cuDNN's RNNs, switches and streams."""

from contextlib import contextmanager, nullcontext, suppress
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from oomguard import oomguard, suspended
from oomguard._memory.host import HostCopy

from cards import (
    convolutions,
    error,
    error_in,
    flat,
    gradients,
    held_and,
    only_real,
    only_soft,
    peak_of,
    plans,
    refusing,
    softcard,
)
from parts import Spy, Step, build, mlp

aten = torch.ops.aten


def in_pieces():
    return oomguard(micro_batch=4, exact=True)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, width=16, flattens=False, **options):
        super().__init__()
        self.rnn, self.flattens = kind(width, width, num_layers=2, **options), flattens

    def forward(self, x, state=None):
        if self.flattens:
            self.rnn.flatten_parameters()
        return self.rnn(x, state)[0]


def recurrent(*, training=True, with_state=False, **options):
    def make():
        model, x = Recurrent(**options).train(training), torch.randn(5, 12, 16)
        state = (torch.randn(2, 12, 16), torch.randn(2, 12, 16)) if with_state else None
        return Step([model], lambda: model(x, state).square().sum().backward())

    return make


@pytest.mark.parametrize("options", [{"flattens": True}, {"with_state": True}], ids=str)
def test_an_lstm_is_split(options):
    make = recurrent(**options)
    assert error(gradients(make, in_pieces), gradients(make)) < 5e-3 and plans() == {"split"}


def test_an_rnn_with_dropout_is_split_in_eval_mode():
    model, x = Recurrent(nn.GRU, dropout=0.5).eval(), torch.randn(5, 12, 16)
    with torch.no_grad():
        with in_pieces():
            found = model(x)
        assert error(found, model(x)) < 5e-3 and plans() == {"split"}


def test_the_repeat_of_an_rnn_draws_the_same_dropout():
    """With ReLU and no bias, the loss is the last weight times its gradient."""
    model = Recurrent(nn.RNN, dropout=0.5, nonlinearity="relu", bias=False)
    x, weight = torch.randn(5, 12, 16), model.rnn.weight_ih_l1
    model(x)  # its dropout has a state from before
    with in_pieces():
        loss = model(x).sum()
        loss.backward()
    assert plans() == {"split"}
    assert (weight * weight.grad).sum().item() == pytest.approx(loss.item(), rel=5e-3)


def test_the_backward_of_an_rnn_spills_and_spends_its_reserve_space_once():
    def step(guard):
        model, x = build(lambda: Recurrent(width=64)), torch.randn(256, 128, 64)
        loss = model(x).square().sum()
        with refusing(held_and(0)) if guard is oomguard else nullcontext(), guard():
            loss.backward(retain_graph=True)
        return flat(each.grad for each in model.parameters())

    assert error(step(oomguard), step(nullcontext)) < 1e-5
    assert "overflow" in plans()


@only_real
def test_a_deep_rnn_in_half_its_memory():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Recurrent(width=256, flattens=True) for _ in range(6))

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return x

    def make():
        model, x = Stack(), torch.randn(128, 256, 256)
        return Step([model], lambda: model(x).square().mean().backward())

    assert error_in(0.5, make) < 1e-2 and "split" in plans()


def test_a_repeat_runs_under_the_switches_of_the_first_run():
    spy = Spy()

    class Attention(nn.Linear):
        def forward(self, x):
            spy.note(
                (torch.backends.cuda.mem_efficient_sdp_enabled(), torch.backends.cudnn.enabled)
            )
            return F.scaled_dot_product_attention(*[super().forward(x)] * 3)

    model = Attention(16, 16)
    with in_pieces():
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            out = model(torch.randn(12, 2, 8, 16))
        out.sum().backward()
    assert (
        plans() == {"split"}
        and set(spy.take()) == {(False, False)}
        and torch.backends.cudnn.enabled
    )


def _normalised(block=nn.Identity):
    """BatchNorm rules out a split, so its blocks are recomputed."""

    def make():
        model = convolutions(lambda width: nn.Sequential(nn.BatchNorm2d(width), block()))
        x = torch.randn((32, 3, 48, 48) if softcard else (256, 3, 64, 64))
        return Step([model], lambda: model(x).logsumexp(1).mean().backward())

    return make


def test_a_replayed_product_runs_under_the_switches_of_the_first():
    seen = set()

    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.convolution.default:
                seen.add(torch.backends.cudnn.deterministic)
            return func(*args, **(kwargs or {}))

    def make():
        model, x = convolutions(nn.BatchNorm2d, 24), torch.randn(64, 3, 32, 32)

        def body():
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                out = model(x)
            with Convolutions():
                out.logsumexp(1).mean().backward()

        return Step([model], body)

    assert error_in(0.45, make) < 1e-2 and seen == {True}


class OnSideStream(nn.Module):
    def forward(self, x):
        main, side = torch.cuda.current_stream(), _side_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            if not softcard:
                torch.cuda._sleep(10**6)  # so that a missing wait shows
            x.record_stream(side)
            x = x.tanh()
        main.wait_stream(side)
        x.record_stream(main)
        return x


@cache
def _side_stream():
    return torch.cuda.Stream()


@pytest.mark.usefixtures("either_fallback")
def test_a_model_that_uses_a_side_stream_is_recomputed():
    assert error_in(0.6, _normalised(OnSideStream)) < 1e-2 and "recompute" in plans()


def test_record_stream_on_the_input_is_no_edit():
    def make():
        model, x = nn.Sequential(OnSideStream(), mlp()), torch.randn(12, 8)
        return Step([model], lambda: model(x).square().sum().backward())

    assert error(gradients(make, in_pieces), gradients(make)) < 1e-4 and plans() == {"split"}


def test_what_a_side_stream_is_still_making_is_waited_for_before_it_is_moved():
    side, x = _side_stream(), torch.zeros(2**22)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), softcard.hollow() if softcard else nullcontext():
        busy = torch.empty(8192, 8192)
        busy @ busy @ busy
    with torch.cuda.stream(side):
        x.fill_(1)
    stored = HostCopy(x.untyped_storage(), side.cuda_stream)
    assert side.query() and x.new_empty(0).set_(stored.fetch()).all()


@pytest.mark.parametrize(("norm", "plan"), [(nn.Identity, "split"), (nn.BatchNorm1d, "recompute")])
@pytest.mark.usefixtures("either_fallback")
def test_cudnns_attention_is_split_and_recomputed(norm, plan):
    class Attention(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).unflatten(-1, (1, 64)).transpose(1, 2)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # with no other to fall back on
                out = F.scaled_dot_product_attention(heads, heads, heads)
            return x + out[:, 0].tanh()

    def make():
        blocks = (nn.Sequential(norm(64), Attention(64, 64)) for _ in range(12))
        model, x = nn.Sequential(*blocks).half(), torch.randn(384, 64, 64).half()
        return Step([model], lambda: model(x).float().square().mean().mul(256).backward())

    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuDNN's attention needs a later card")
    assert error_in(0.6, make) < 1e-2 and any(plan in each for each in plans())


def test_a_mixture_of_experts_with_grouped_products_runs_whole():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        use_cache=False, experts_implementation="grouped_mm", **sizes
    )

    def make():
        model, text = transformers.MixtralForCausalLM(config), torch.randint(64, (12, 16))
        return Step([model], lambda: model(text, labels=text).loss.backward())

    with Names() as names:
        expected = gradients(make)
    assert aten._grouped_mm.default in names.seen
    assert error(gradients(make, in_pieces), expected) < 1e-6 and plans() == {"whole"}


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func)
        return func(*args, **(kwargs or {}))


@only_soft
@pytest.mark.parametrize(("norm", "width"), [(nn.Identity, 12), (nn.BatchNorm2d, 20)])
def test_a_repeat_on_another_of_cudnns_engines_is_not_another_result(norm, width, monkeypatch):
    """A neighbour takes the card between the passes, so that the repeat gets the lean engine."""

    def step(model, squeeze=nullcontext):
        loss = model(x).logsumexp(1).mean()
        with squeeze():
            loss.backward()
        return flat(each.grad for each in model.parameters())

    monkeypatch.setattr(softcard.card, "engine_error", 3e-4)
    x, before = torch.randn(32, 3, 64, 64), softcard.card.lean_engines
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, peak = peak_of(lambda: step(build(lambda: convolutions(norm, 8, width))))
        with refusing(0.6 * peak), oomguard(exact=True):
            found = step(build(lambda: convolutions(norm, 8, width)), taking_the_rest)
    assert softcard.card.lean_engines > before and error(found, expected) < 2e-2
    assert plans() & {"split", "recompute"}


@contextmanager
def taking_the_rest():
    with suspended(), suppress(torch.OutOfMemoryError):
        ballast = []
        while True:
            ballast.append(torch.empty(2**20 + 512, dtype=torch.uint8))
    yield
