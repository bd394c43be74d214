"""What only a real card has: mixed precision, TF32, its allocator, neighbours, and asserts."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from oomguard import events, oomguard
from oomguard.testing import memory_limit

from parts import build, mlp

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def float32(on_cuda):
    torch.set_default_dtype(torch.float32)


def convolutions(norm):
    blocks = (nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), norm(), nn.SiLU()) for _ in range(16))
    return nn.Sequential(nn.Conv2d(3, 32, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def train(guard=nullcontext, limit=2**62, dtype=None, scale=None, norm=lambda: nn.GroupNorm(4, 32)):
    """Return the change of the weights, the loss scales, and the peak."""
    model = build(lambda: convolutions(norm))
    before, x = nn.utils.parameters_to_vector(model.parameters()), torch.randn(64, 3, 64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler, scales = torch.amp.GradScaler(init_scale=scale or 1.0, enabled=bool(scale)), []
    with memory_limit(int(limit)):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            with guard():
                optimizer.zero_grad()
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = model(x).float().logsumexp(1).mean()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 10.0)
                scaler.step(optimizer)
                scaler.update()
            scales.append(scaler.get_scale())
    change = nn.utils.parameters_to_vector(model.parameters()) - before
    return change.detach(), scales, torch.cuda.max_memory_allocated()


def assert_recovers(plan, tolerance, **options):
    expected, scales, peak = train(**options)
    failures = torch.cuda.memory_stats()["num_ooms"]
    found, found_scales, _ = train(lambda: oomguard(exact=True, wait=0), 0.55 * peak, **options)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert any(event.plan.startswith(plan) for event in events()) and found_scales == scales
    assert (found - expected).norm() <= tolerance * expected.norm()
    return scales


@pytest.mark.parametrize("benchmark", [False, True])
@pytest.mark.parametrize("tf32", [False, True])
def test_float32(tf32, benchmark):
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=tf32):
        assert_recovers("split", 1e-2 if tf32 else 1e-3)


def test_batch_norm():
    assert_recovers("recompute", 1e-2, norm=lambda: nn.BatchNorm2d(32))


def test_bfloat16():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")
    assert_recovers("split", 5e-2, dtype=torch.bfloat16)


def test_float16_with_a_scaler():
    assert assert_recovers("split", 2e-2, dtype=torch.float16, scale=256.0) == [256.0] * 3


def test_an_overflowing_step_is_skipped_as_it_is_unguarded():
    assert assert_recovers("split", 0, dtype=torch.float16, scale=2.0**60)[-1] == 2.0**57


def test_both_passes_draw_the_same_dropout_masks():
    model, x = nn.Sequential(nn.Linear(1, 512), nn.Dropout()), torch.ones(64, 1)
    with oomguard(micro_batch=8):
        out = model(x)
        out.sum().backward()
    assert events()[0].plan == "split" and len(out.unique(dim=0)) == 64
    torch.testing.assert_close(model[0].bias.grad, 2.0 * (out != 0).sum(0))


def test_nothing_synchronises_when_nothing_fails():
    model, x = (
        mlp(extra=lambda n: nn.Sequential(nn.BatchNorm1d(n), nn.Dropout())),
        torch.randn(64, 8),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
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


def python(code, **environment):
    environment = os.environ | environment | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", f"import torch\nfrom oomguard import *\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes)


def test_no_context_is_created_for_a_model_on_the_cpu():
    code = "with oomguard(): torch.nn.Linear(2, 2)(torch.randn(4, 2)).sum().backward()\n"
    code += "print(torch.cuda.is_initialized())"
    assert python(code).communicate(timeout=120)[0] == "False\n"


def test_expandable_segments():
    code = (
        f"import pytest\nraise SystemExit(pytest.main(['-q', {__file__ + '::test_batch_norm'!r}]))"
    )
    child = python(code, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert "1 passed" in child.communicate(timeout=180)[0]


def test_a_device_side_assert_is_never_retried():
    code = """
model, calls = torch.nn.Embedding(4, 2).cuda(), []
model.register_forward_hook(lambda _, args, out: calls.append(1) or out.sum().item())
try:
    with oomguard():
        model(torch.tensor([0, 9], device="cuda"))
except RuntimeError as error:
    ours = isinstance(error, OOMGuardError)
    print("result:", ours, "assert" in str(error), len(calls) <= 1, events())
"""
    assert "result: False True True []" in python(code).communicate(timeout=120)[0]


def test_it_waits_for_a_second_process_to_return_memory():
    model, x = build(lambda: convolutions(nn.Identity)), torch.randn(1, 3, 1024, 1024)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    torch.cuda.empty_cache()
    code = "free = torch.cuda.mem_get_info()[0]\n"
    code += "held = torch.empty(free - 2**26, dtype=torch.uint8, device='cuda')\n"
    neighbour = python(code + "print('full', flush=True)\ninput()")
    try:
        assert neighbour.stdout.readline() == "full\n"

        def leave_soon(event):
            if event.kind == "waiting":
                threading.Timer(1, neighbour.communicate, ["\n"]).start()

        with oomguard(wait=60, on_event=leave_soon):
            model(x).sum().backward()
    finally:
        neighbour.kill()
    assert "waiting" in [event.kind for event in events()]
    assert (model[0].weight.grad - expected).norm() <= 1e-2 * expected.norm()
