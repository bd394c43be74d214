"""A hand-written loop on CUDA tensors, in each precision."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard, suspended

from cards import (
    convolutions,
    error,
    flat,
    group_norm,
    only_real,
    peak_of,
    plans,
    refusing,
    softcard,
)
from parts import build, mlp

SHAPE = (32, 3, 48, 48) if softcard else (256, 3, 64, 64)


def train(guard=nullcontext, dtype=None, scale=None, norm=group_norm, wrap=lambda model: model):
    """Return the change of the weights, and the loss scales."""
    model = build(lambda: convolutions(norm))
    before, x, run = flat(model.parameters()), torch.randn(SHAPE), wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler, scales = torch.amp.GradScaler(init_scale=scale or 1.0, enabled=bool(scale)), []
    for _ in range(2):
        with guard():
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = run(x).float().logsumexp(1).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    return flat(model.parameters()) - before, scales


def in_half(plan, **options):
    """Return the guarded run's change of the weights, the uncapped run's, and their scales."""
    (expected, scales), peak = peak_of(partial(train, **options))
    with refusing(0.5 * peak):
        found, found_scales = train(lambda: oomguard(exact=True, wait=0), **options)
    assert any(plan in each.split("+") for each in plans()) and found_scales == scales
    return found, expected, scales


def test_float32(either_fallback):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert error(*in_half("split")[:2]) < 1e-3


@only_real
@pytest.mark.parametrize(("tf32", "benchmark"), [(True, False), (True, True), (False, True)])
def test_tf32_and_the_workspaces_that_cudnn_tries(tf32, benchmark):
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=tf32):
        assert error(*in_half("split")[:2]) < (1e-2 if tf32 else 1e-3)


@only_real
def test_torch_compile():
    torch.compiler.reset()
    assert error(*in_half("split", wrap=torch.compile)[:2]) < 1e-2


def test_batch_norm_in_float16(either_fallback):
    found, expected, _ = in_half("recompute", dtype=torch.float16, scale=256.0, norm=nn.BatchNorm2d)
    assert error(found, expected) <= (0 if softcard else 2e-2)


def test_bfloat16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")
    assert error(*in_half("split", dtype=torch.bfloat16, scale=256.0)[:2]) < 5e-2


def test_float16():
    found, expected, scales = in_half("split", dtype=torch.float16, scale=256.0)
    assert error(found, expected) < 2e-2 and scales == [256.0] * 2


def test_an_overflowing_step_is_skipped_as_it_is_unguarded():
    found, _, scales = in_half("split", dtype=torch.float16, scale=2.0**60)
    assert not found.any() and scales[-1] == 2.0**58


def test_both_passes_draw_the_same_dropout_masks():
    model, x = nn.Sequential(nn.Linear(1, 512), nn.Dropout()), torch.ones(64, 1)
    with oomguard(micro_batch=8):
        out = model(x)
        out.sum().backward()
    assert events()[0].plan == "split" and len(out.unique(dim=0)) == 64
    torch.testing.assert_close(model[0].bias.grad, 2.0 * (out != 0).sum(0))


def test_nothing_synchronises_when_nothing_fails():
    model = mlp(depth=2, extra=lambda n: nn.Sequential(nn.BatchNorm1d(n), nn.Dropout()))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(64, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(60):
            with oomguard():
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert events() == []


def test_the_forward_of_a_settled_split_does_not_wait_for_the_card():
    model, x = mlp(), torch.randn(64, 8)
    for mode in ("default", "error"):
        with oomguard(micro_batch=8):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                out = model(x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            out.sum().backward()
    assert plans() == {"split"}


def test_a_mismatch_in_a_settled_step_is_raised_in_that_step():
    model, x = mlp(), torch.randn(64, 8)
    with pytest.raises(OOMGuardError, match="another result"):
        for step in range(25):
            with oomguard(micro_batch=16):
                loss = model(x).sum()
                with suspended():
                    model[-1].bias.data.add_(step == 5)
                loss.backward()
    assert step == 5


def test_logits_in_the_hundreds_do_not_overflow_the_checks_in_float16():
    def gradient(guard):
        model = build(lambda: mlp(depth=2, outputs=20_000))
        nn.init.constant_(model[-1].bias, -400)
        with guard(), torch.autocast("cuda", torch.float16):
            out = model(torch.randn(16, 4, 8))
            assert out.norm(dtype=torch.float32) > 2 * 65504
            (1024 * out.float().logsumexp(-1).mean()).backward()
        return flat(p.grad for p in model.parameters())

    found = gradient(lambda: oomguard(micro_batch=4))
    assert plans() == {"split"} and error(found, gradient(nullcontext)) < 1e-2
