"""Whole runs, first steps included, beside the ways that a user could take by hand."""

import logging
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import oomguard

from . import card, jobs
from .workloads import Workload

Steps = list[Callable[[], object]]


def _training(
    work: Workload, batches: list[Tensor], pieces: int = 1, blocks: Any = (), tool: str = ""
) -> Steps:
    model, optimizer, around = work.model, torch.optim.AdamW(work.model.parameters()), nullcontext
    if tool == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    elif tool == "trl":
        from trl.models.activation_offloading import get_act_offloading_ctx_manager

        hooks = get_act_offloading_ctx_manager(model, warn_if_no_head=False)
        around = lambda: hooks  # noqa: E731
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def step(batch: Tensor) -> None:
        for piece in batch.cuda().chunk(pieces):
            with around():
                (work.loss(model, piece) / pieces).backward()
        optimizer.step()
        optimizer.zero_grad()

    return [partial(step, batch) for batch in batches]


def padded_texts(**way: Any) -> Steps:
    draw = random.Random(0)
    lengths = [max(min(int(draw.lognormvariate(5.6, 0.35)), 512), 64) for _ in range(60)]
    return _training(jobs.gpt2(), [torch.ones(16, n, dtype=torch.long) for n in lengths], **way)


def changing_pictures(checkpointed: bool = False, **way: Any) -> Steps:
    work, draw = jobs.yolov5s(), random.Random(0)
    work.batch, pixel = (), torch.zeros((), device="cuda")
    sides = [32 * draw.randint(10, 30) for _ in range(60)]
    blocks = work.model.model[:-1] if checkpointed else ()
    return _training(work, [pixel.expand(16, 3, n, n) for n in sides], blocks=blocks, **way)


def generating() -> Steps:
    model, prompt = jobs.llama_1b(), torch.ones(1, 64, dtype=torch.long, device="cuda")
    return [partial(model.generate, prompt, max_new_tokens=16, min_new_tokens=16)] * 20


def second_derivatives() -> Steps:
    layers = [each for n in (2, 64, 64) for each in (nn.Linear(n, 64), nn.Tanh())]
    model, points = nn.Sequential(*layers, nn.Linear(64, 1)).cuda(), torch.rand(250_000, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def slope(value: Tensor) -> Tensor:
        return torch.autograd.grad(value.sum(), points, create_graph=True)[0]

    def step() -> None:
        optimizer.zero_grad()
        first = slope(model(points.requires_grad_()))
        (first[:, 1] - slope(first[:, 0])[:, 0]).square().mean().backward()
        optimizer.step()

    return [step] * 8


_PIECES = [{"pieces": count} for count in (2, 3, 4, 6, 8)]
_RUNS: dict[str, tuple[Callable[..., Steps], float | None, list[dict[str, Any]]]] = {
    "GPT-2, texts of changing length": (padded_texts, 0.5, _PIECES),
    "YOLOv5s, pictures of changing size": (changing_pictures, 0.5, [{"checkpointed": True}]),
    "generate on a 1B Llama": (generating, None, []),
    "the same": (generating, 0.88, []),
    "second derivatives of a small network": (second_derivatives, 0.5, []),
}


def _seconds(run: Callable[..., Steps], size: float | None, guarded: bool) -> tuple[float, int]:
    """Return the time, which is 0 if it dies, and the peak."""
    logging.getLogger("oomguard").setLevel(logging.ERROR)
    with suppress(torch.OutOfMemoryError), ExitStack() as stack:
        stack.enter_context(card.of_size(int(size)) if size else nullcontext())
        if guarded:
            stack.enter_context(oomguard.oomguard(exact=True, wait=0, batch_dim=0))
        steps, began = run(), card.now()
        for step in steps:
            step()
        return card.now() - began, torch.cuda.max_memory_allocated()
    return 0.0, 0


def _apart(run: Callable[..., Steps], size: float | None, guarded: bool = False) -> Any:
    """Each run gets a process of its own, since one that dies can leave tensors on the card."""
    first = partial(import_module, "softcard") if card.softcard else None
    with ProcessPoolExecutor(1, get_context("spawn"), first) as pool:
        return pool.submit(_seconds, run, size, guarded).result()


def whole_runs() -> Any:
    """job | memory | over the run with room: oomguard | by hand | torchao | TRL"""
    if not card.ON_GPU:
        yield ("needs a card, or else: python -m softcard benchmarks runs",)
        return
    for name, (run, share, ways) in _RUNS.items():
        plain, peak = _apart(run, None)
        size = share and share * peak
        found = [_apart(run, size, guarded=True)[0]]
        if ways:
            found += [next(filter(None, (_apart(partial(run, **w), size)[0] for w in ways)), 0)]
            for tool in ("torchao", "trl"):
                found.append(_apart(partial(run, tool=tool), size)[0] if find_spec(tool) else None)
        cells = {0: "dies", None: "not installed"}
        yield name, share or "room", *(cells.get(each) or f"{each / plain:.2f}" for each in found)
