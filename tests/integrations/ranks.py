"""What each rank runs for ``test_distributed.py``: ``python ranks.py SUITE RANK WORLD STORE``."""

import gc
import importlib
import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from oomguard import OOMGuardError, accumulate, events, oomguard

sys.path.insert(0, str(Path(__file__).parents[1]))

import smallcard
from harness import measure, room
from parts import Step, assert_same, mlp


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def counted(make, guard=nullcontext, card_state=nullcontext):
    before = collectives()
    return measure(make, guard, card_state), collectives() - before


def data(samples=512):
    return torch.randn(samples, 8, generator=torch.Generator().manual_seed(dist.get_rank()))


def ddp(*, no_sync=False, hook=False, norm=False, unused=False, one_pass=False, **options):
    def make():
        model, x = mlp(depth=12, extra=nn.BatchNorm1d if norm else None), data()
        if unused:
            model.spare = nn.Parameter(torch.ones(3))
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.02, **options)
        if hook:
            wrapped.register_comm_hook(None, allreduce_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def body():
            for _ in range(3):  # DDP rebuilds its buckets in the second
                optimizer.zero_grad()
                if no_sync:
                    with wrapped.no_sync():
                        wrapped(-x).square().mean().backward()
                if one_pass:
                    accumulate(lambda x: wrapped(x).square().mean(), x, micro_batch=100 + 90 * RANK)
                else:
                    wrapped(x).square().mean().backward()
                optimizer.step()

        return Step([model], body)

    return make


DDP_CASES = {
    "default": ddp(),
    "no_sync": ddp(no_sync=True),
    "bucket views": ddp(gradient_as_bucket_view=True),
    "bucket views and no_sync": ddp(gradient_as_bucket_view=True, no_sync=True),
    "unused parameters": ddp(unused=True, find_unused_parameters=True),
    "static graph": ddp(static_graph=True),
    "communication hook": ddp(hook=True),
    "broadcast buffers": ddp(norm=True),
}


def check(name, make, guard, card_state, expected):
    found, count = counted(make, guard, card_state)
    try:
        assert count == expected[1] > 0, f"{count} collectives, not {expected[1]}"
        assert_same(found.outcome, expected[0].outcome)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None
    return found


def exactly():
    return oomguard(exact=True)


def uneven_memory():
    for turn, (name, make) in enumerate(DDP_CASES.items()):
        expected, share = counted(make), (2.0, 0.6, 0.25)[(RANK + turn) % 3]
        size = expected[0].room(share)
        found = check(name, make, exactly, lambda size=size: room(size), expected)
        assert (found.refusals > 0) == (share < 1), name
    assert all(event.rank == RANK for event in events())


def one_rank_fails():
    for name, make in DDP_CASES.items():
        expected, allocations = counted(make), measure(make, exactly).allocations
        shared = torch.tensor(allocations)
        dist.broadcast(shared, 1)
        stride = 1 if os.environ.get("OOMGUARD_ALL") else int(shared) // 6
        for nth in range(len(name) % stride, int(shared), stride):
            fault = (lambda nth=nth: smallcard.fail_once(after=nth)) if RANK == 1 else nullcontext
            found = check(f"{name}, allocation {nth}", make, exactly, fault, expected)
            assert found.refusals == (RANK == 1)


class Gathers(nn.Module):
    """An all-gathered contrastive loss, inside the model."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(outputs=8), mlp(outputs=8)

    def forward(self, x):
        keys = torch.cat(differentiable.all_gather(self.first(x).mean(1)))
        scores = self.second(x).mean(1) @ keys.T
        return F.cross_entropy(scores, torch.arange(len(x)) + len(x) * RANK)


class SharedNorm(nn.Module):
    """Normalises over all ranks, as SyncBatchNorm does on CUDA, which is all that it runs on."""

    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return x - differentiable.all_reduce(x.mean(0)) / dist.get_world_size()


def collectives_in_forward():
    for build in (Gathers, lambda: mlp(depth=12, extra=SharedNorm)):

        def make(build=build):
            model, x = build(), data().view(32, 16, 8)
            wrapped = DistributedDataParallel(model)
            return Step([model], lambda: [wrapped(x).square().mean().backward() for _ in range(3)])

        expected = counted(make)
        for share in (0.6, 0.3):
            size = expected[0].room(share if RANK == 1 else 2.0)
            found = check("in forward", make, oomguard, lambda size=size: room(size), expected)
            assert (found.refusals > 0) == (RANK == 1)


def accumulating():
    check("accumulate", ddp(one_pass=True), nullcontext, nullcontext, counted(ddp()))
    check("no label", unlabelled(True), nullcontext, nullcontext, counted(unlabelled(False)))


def unlabelled(one_pass):
    """Rank 1 has no label at all, and rank 0 has none in its last piece."""

    def make():
        model, x, labelled = mlp(), data(), (torch.arange(512) < 300) * (1.0 - RANK)
        wrapped = DistributedDataParallel(model)

        def loss(x, labelled, least=0):
            return (wrapped(x).square().mean(1) * labelled).sum() / labelled.sum().clamp(min=least)

        def body():
            if one_pass:
                accumulate(loss, x, labelled, weight=lambda _, each: each.sum(), micro_batch=128)
            else:
                loss(x, labelled, least=1).backward()

        return Step([model], body)

    return make


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def make():
        model, x = nn.Sequential(*(mlp(depth=3, outputs=8) for _ in range(4))), data()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

        def body():
            for _ in range(3):
                model(x).square().mean().backward()
            return [weight.grad.to_local() for weight in model.parameters()]

        return Step([], body)

    expected = counted(make)
    for share in (0.95, 0.4):
        size = expected[0].room(share if RANK == 1 else 2.0)
        found = check("FSDP2", make, oomguard, lambda size=size: room(size), expected)
        assert (found.refusals > 0) == (RANK == 1)


def hopeless():
    wrapped, x = DistributedDataParallel(mlp()), data()
    try:
        with (
            smallcard.fail_always(after=3) if RANK == 1 else nullcontext(),
            oomguard(host_memory=0),
        ):
            wrapped(x).sum().backward()
    except OOMGuardError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    suite, RANK, world, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    torch.set_default_dtype(torch.float64)
    dist.init_process_group(
        "gloo", Path(store).as_uri(), timedelta(seconds=60), world_size=world, rank=RANK
    )
    importlib.import_module("torch._dynamo")
    gc.freeze()  # the harness collects garbage often
    globals()[suite]()
    dist.barrier()
    dist.destroy_process_group()
