"""While a guard is on, no allocation fails while the host has room. Otherwise nothing changes."""

import gc
import io
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, _fallback, events, install, oomguard, suspended, uninstall
from oomguard import _torch_private as private
from oomguard._fallback import budget
from oomguard._machine import host as machine
from oomguard._patches import intercept

from cards import (
    address,
    capacity,
    convolutions,
    error,
    flat,
    held_and,
    on_host,
    only_soft,
    peak_of,
    plans,
    python,
    refusals,
    refusing,
    softcard,
    start,
)
from parts import Multiplications, Spy, build, mlp, without_fallback

MiB = 2**20
host = _fallback.state


@pytest.fixture(autouse=True)
def uninstalled(all_goes_back):
    yield
    uninstall()


def large(size=32):
    return torch.ones(size * MiB, dtype=torch.uint8, device="cuda")


def fails(work=large):
    try:
        work()
    except torch.OutOfMemoryError as error:
        return type(error) is torch.OutOfMemoryError
    return False


def on_a_thread(work):
    return ThreadPoolExecutor(1).submit(work).result()


def train(model, x, guard=nullcontext, steps=3, autocast=None):
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    for _ in range(steps):
        with guard():
            optimizer.zero_grad()
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
    return flat(model.parameters())


def test_any_thread_spills_under_a_guard_and_none_does_without_or_when_suspended():
    with capacity(held_and(0)):
        assert fails()
        with oomguard():
            kept = [large(), on_a_thread(large)]
            with suspended():
                assert fails() and on_a_thread(fails)
                with oomguard():
                    assert not fails()
                assert fails()
            assert not fails()
        assert fails() and on_a_thread(fails)
    assert all(on_host(each) and each.add_(1).max() == 2 for each in kept)


def test_a_suspension_holds_in_backward_which_runs_on_another_thread():
    loss = torch.ones(1, requires_grad=True).sin().sum()
    loss.register_hook(lambda _: large() is None or None)
    with capacity(held_and(0)), oomguard(), suspended():
        assert fails(loss.backward)


def test_a_worker_thread_trains_to_the_same_bits_and_the_user_is_told():
    def work():
        return train(build(lambda: mlp(width=128).cuda()), torch.randn(12288, 8, device="cuda"))

    expected, peak = peak_of(lambda: on_a_thread(work))
    with refusing(0.4 * peak):
        install()
        found = on_a_thread(work)
        assert "in another thread" in events()[0].message
    assert torch.equal(found, expected)


@pytest.mark.parametrize("around", [nullcontext, Multiplications], ids=["compiled", "skipped"])
def test_a_compiled_step_finishes(around):
    """Under a dispatch mode, Dynamo runs the step's frames as they are."""

    def run():
        model, x = build(lambda: mlp(width=128)), torch.randn(12288, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend="aot_eager")
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        with around():
            step(), step()
        torch.compiler.reset()
        return flat(model.parameters())

    expected, peak = peak_of(run)
    with refusing(0.4 * peak), oomguard():
        assert error(run(), expected) < 1e-6


def test_the_first_optimizer_step_after_many_roomy_backwards_spills():
    def run():
        model = build(lambda: mlp(width=1024, depth=6))
        for _ in range(64):
            model(torch.randn(2, 8)).square().mean().backward()
        torch.optim.AdamW(model.parameters(), eps=1e-3).step()
        return flat(model.parameters())

    expected, peak = peak_of(run)
    with refusing(0.7 * peak), oomguard():
        assert torch.equal(run(), expected)
    assert [(event.where, event.plan) for event in events()] == [("optimizer.step()", "overflow")]


def test_batch_norm_under_autocast_ends_on_a_card_that_is_too_small_for_its_weights():
    def run(guard):
        with guard():
            model = build(lambda: convolutions(nn.BatchNorm2d, 6, 256))
        return train(model, torch.ones(2, 3, 8, 8).cumsum(0).cumsum(3), guard, 3, torch.bfloat16)

    expected = run(nullcontext)
    with refusing(held_and(4 * MiB)):
        assert error(run(oomguard), expected) <= (0 if softcard else 1e-2)


def test_a_spill_is_an_alarm_and_the_next_steps_do_without():
    x, spills = torch.randn(32, 512, 8), []

    @contextmanager
    def guard():
        with oomguard():
            yield
        spills.append(host.spills)

    def run(guard):
        model = build(lambda: mlp(width=64, depth=24))
        model.register_forward_hook(lambda _, args, out: out.repeat(1, 1, 48))  # for a heavy loss
        return train(model, x, guard, steps=6)

    expected, peak = peak_of(lambda: run(nullcontext))
    before = host.spills
    with refusing(0.9 * peak):
        assert error(run(guard), expected) < 1e-5
    assert before < spills[0] <= spills[2] == spills[-1] and "split" in plans()


@pytest.mark.parametrize("stepped", [False, True])
def test_past_the_budget_comes_an_error_with_both_sizes_and_the_state(stepped):
    model = nn.Linear(1, 1)
    with capacity(held_and(0)), pytest.raises(OOMGuardError) as caught:  # noqa: SIM117
        with oomguard(host_memory="48MiB"):
            torch.optim.SGD(model.parameters()).step() if stepped else None
            kept = large()
            large()
    first, *rest = str(caught.value).splitlines()
    assert first == str(caught.value.__cause__).splitlines()[0] and host.pinned <= 48 * MiB
    assert "at least 64.00 MiB of host memory, and host_memory allows 48.00 MiB" in "".join(rest)
    assert ("has already stepped" if stepped else "has not reached the optimizer") in "".join(rest)
    del caught, kept


def test_under_install_pytorchs_own_error_passes_and_ours_is_logged(caplog):
    model = nn.Linear(1, 1)
    install(host_memory="16MiB")
    with capacity(held_and(0)):
        assert fails()
    model(torch.ones(1))
    assert "32.00 MiB of host memory, and host_memory allows 16.00 MiB" in caplog.text
    assert "weights are unchanged" in caplog.text and events()[-1].kind == "failed"


def test_an_error_that_ends_the_program_is_explained_after_its_traceback():
    code = "import oomguard, sys, torch\nsys.stderr = sys.stdout\noomguard.install()\n"
    with start(code + "torch.empty(2**44, device='cuda')") as process:
        before, explanation = process.communicate()[0].split("\noomguard: ", 1)
    assert process.returncode == 1 and "torch.OutOfMemoryError: CUDA out of memory" in before
    assert explanation.count("can safely be taken") == 1


@pytest.fixture
def free_memory(tmp_path, monkeypatch):
    """A file that says how much the host has free."""
    file = tmp_path / "meminfo"
    monkeypatch.setattr(machine, "gauges", lambda: [[(file, "MemAvailable:", 1024)]])
    budget.watch_the_host()
    yield lambda size: file.write_text(f"MemFree: 1 kB\nMemAvailable:  {size // 1024} kB\n")
    monkeypatch.undo()
    budget.watch_the_host()


def test_the_hosts_free_memory_is_read_at_each_new_pin(free_memory):
    with capacity(held_and(0)), pytest.raises(OOMGuardError) as caught, oomguard():
        free_memory(1000 * MiB)
        kept = large()
        free_memory(276 * MiB)  # of which 256 stay free
        large()
    assert "at least 64.00 MiB of host memory, and only 52.00 MiB can safely" in str(caught.value)
    del caught, kept


@only_soft
def test_a_driver_that_pins_no_more_gives_an_error_that_says_so(monkeypatch):
    monkeypatch.setattr(softcard.card, "pinnable", softcard.card.pinned + 40 * MiB)
    with capacity(held_and(0)), oomguard():
        kept = [large(12), large(24)][:1]
        kept += [large(8), large(18)]  # for which the spare block has to go, or to serve
        with (
            pytest.raises(OOMGuardError, match="of pinned host memory, and the driver"),
            oomguard(),
        ):
            large(8)


def test_a_request_that_no_machine_could_meet_fails_at_once():
    class Vast(nn.Linear):
        def forward(self, x):
            calls.note(len(x))
            return x.new_empty(2**44)

    calls, model, before = Spy(), Vast(1, 1), refusals()
    with pytest.raises(OOMGuardError, match="more memory than the card and the host"), oomguard():
        model(torch.ones(8, 1))
    assert calls.take() == [8] and refusals() == before + 1 and host.pinned == 0


def test_a_growing_tensor_pins_a_small_multiple_of_what_is_alive():
    model, most = nn.Linear(1, 1), 0
    with capacity(held_and(0)), oomguard():
        model(torch.ones(1))
        pile = large(2)
        for _ in range(40):
            pile = torch.cat([pile, pile[: 2 * MiB]])
            most = max(most, host.pinned)
    assert pile.min() == 1 and most <= 5 * pile.nbytes


@only_soft
def test_a_block_is_reused_only_after_a_wait_and_not_every_spill_waits():
    model, waits_when_freed, reused = nn.Linear(1, 1), {}, 0
    with capacity(held_and(0)), oomguard():
        model(torch.ones(1))
        kept, before = large(8), softcard.card.syncs
        for _ in range(100):
            block = large(8)
            assert on_host(block) and softcard.card.syncs > waits_when_freed.get(address(block), -1)
            reused += address(block) in waits_when_freed
            waits_when_freed[address(block)] = softcard.card.syncs
            del block
    assert reused > 50 and softcard.card.syncs - before <= 55 and kept.min() == 1


def test_a_block_that_a_side_stream_still_reads_is_not_overwritten():
    model, side = nn.Linear(1, 1), torch.cuda.Stream()
    total = torch.zeros((), dtype=torch.uint8)
    with capacity(held_and(0)), oomguard():
        model(torch.ones(1))
        block = large()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            if not softcard:
                torch.cuda._sleep(10**8)
            total.copy_(block.max())
        block.record_stream(side)
        del block
        large().fill_(9)
        assert side.query() and total == 1


def test_pinned_memory_goes_back_when_the_model_is_deleted():
    install()
    with refusing(held_and(24 * MiB)):
        model = mlp(width=1024, depth=4)
        train(model, torch.randn(4, 8))
        assert host.pinned > 0
        del model
        gc.collect()
        assert host.pinned == 0


@only_soft
def test_nothing_spills_or_waits_while_a_graph_is_captured(monkeypatch):
    with capacity(held_and(0)), oomguard():
        earlier = large()
        with monkeypatch.context() as patch:
            patch.setattr(softcard.card, "capturing", 1)
            del earlier
            assert fails(lambda: torch.empty(32 * MiB))
        assert not softcard.card.lost and on_host(large())


def test_inside_a_users_pool_it_works():
    code = """
import torch
from cards import *
pool = torch.cuda.MemPool()
with refusing(held_and(4 * 2**20)), oomguard(), torch.cuda.use_mem_pool(pool):
    large = torch.ones(2**23, device="cuda")
print(on_host(large), int(large.sum()) == 2**23)
"""
    assert python(code).split() == ["True", "True"]


def test_a_forked_child_leaves_its_parents_blocks_alone():
    with capacity(held_and(0)), oomguard():
        spilled = [large()]
        if not (child := os.fork()):
            spilled.clear()
            os._exit(int(bool(_fallback.is_on or host.is_on or host.pinned)))
        assert os.waitpid(child, 0)[1] == 0 and spilled[0].min() == 1


def test_sending_a_spilled_tensor_to_another_process_says_what_to_do():
    with capacity(held_and(0)), oomguard():
        spilled = large()
    with pytest.raises(RuntimeError, match=r"Send tensor.cpu\(\) instead"):
        ForkingPickler.dumps([spilled])


@only_soft
def test_backward_finds_room_for_its_handle_on_a_card_that_the_forward_has_filled():
    code = """
import torch
from cards import *
from parts import Spy, mlp
model, x = mlp(width=1024, depth=6).cuda(), torch.randn(4096, 8, device="cuda")
out = model(x)
size, softcard.card.handle = torch.cuda.memory_reserved(), 2**21
del out
with card_of(size + 2**20), oomguard():
    model(x).sum().backward()
print(all(each.grad is not None for each in model.parameters()))
"""
    assert python(code).split() == ["True"]


def test_with_no_fallback_a_forward_is_split_and_another_shortage_says_how_to_get_it():
    def run(guard):
        return train(build(lambda: mlp(width=64, depth=24)), torch.randn(32, 512, 8), guard)

    expected, peak = peak_of(lambda: run(nullcontext))
    with without_fallback(), refusing(0.6 * peak):
        assert error(run(oomguard), expected) < 1e-5 and plans() == {"split"}
        with pytest.raises(OOMGuardError, match=r"Install g\+\+"), oomguard():
            large(200)


class Stop(Exception):
    """What a scheduler's signal handler may raise."""


@pytest.mark.parametrize(
    ("raised", "make", "shape", "room"),
    [
        (KeyboardInterrupt, lambda: mlp(width=1024, depth=3), (2, 8), 4),
        (SystemExit, lambda: mlp(width=64, depth=12, extra=nn.BatchNorm1d), (2**14, 8), 44),
        (Stop, lambda: mlp(width=64, depth=12), (2**14, 8), 44),
    ],
    ids=["overflow", "recompute", "split"],
)
def test_a_signal_at_any_moment_comes_through_and_training_can_go_on(raised, make, shape, room):
    def handler(*_):
        fired.append(True)
        raise raised

    def step():
        with oomguard():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    fired, draw, before = [], random.Random(0), signal.signal(signal.SIGALRM, handler)
    with refusing(held_and(room * MiB)):
        with oomguard():
            model, x = make(), torch.randn(shape)
        weights, optimizer = list(model.parameters()), torch.optim.Adam(model.parameters())
        for _ in range(3):
            began = time.perf_counter()
            step()
        seconds = time.perf_counter() - began
        for _ in range(int(os.environ.get("SIGNALS", 15))):
            with pytest.raises(raised):
                signal.setitimer(signal.ITIMER_REAL, draw.random() * seconds + 1e-4)
                while not fired:
                    step()
            fired.clear()
            torch.set_grad_enabled(True)  # as an unguarded optimizer may leave it
            assert [*map(id, model.parameters())] == [*map(id, weights)]
            assert private.saved_hooks_are_free() and not torch._C._len_torch_dispatch_stack()
            assert len(private.function_modes()) == 1 and torch._C._is_torch_function_enabled()
            assert not _fallback.is_on and intercept.current() is None
            torch.save(model.state_dict(), io.BytesIO())
        step()
    signal.signal(signal.SIGALRM, before)


BESIDE_A_THREAD = """
import threading, torch
from cards import *

def watch():
    while not done:
        torch.cuda.memory_stats_as_nested_dict()

done, x = False, torch.ones(2**20, device="cuda")
thread = threading.Thread(target=watch)
thread.start()
try:
    with memory_limit(torch.cuda.memory_reserved() + 1), oomguard(wait=0):
        kept = [x.repeat(6) * index for index in range(8)]
    print([int(each[-1]) for each in kept], on_host(kept[-1]))
finally:
    done = True
    thread.join()
"""


@pytest.mark.parametrize(
    "setting", ["expandable_segments:True,max_split_size_mb:64", "backend:cudaMallocAsync"]
)
def test_under_other_settings_beside_a_thread_that_holds_the_gil_and_up_to_a_clean_exit(setting):
    assert python(BESIDE_A_THREAD, PYTORCH_CUDA_ALLOC_CONF=setting).strip() == f"{[*range(8)]} True"


JOB = """
import subprocess, sys, softcard, torch

def spill():
    with softcard.capacity(0):
        return torch.empty(40 * 2**20, dtype=torch.uint8, device="cuda")

if sys.argv[1:] == ["child"]:
    try:
        print(len(spill()) > 0)
    except torch.OutOfMemoryError:
        print(False)
else:
    child = [sys.executable, __file__, "child"]
    subprocess.run(child)
    held = spill()
    subprocess.run(child)
"""


@only_soft
def test_the_processes_of_a_job_share_one_budget_and_a_dead_one_holds_none(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    code = "import sys, oomguard.cli; oomguard.cli.main(['run', *sys.argv[1:]])"
    assert python(code, "--host-memory", "64MiB", tmp_path / "job.py").split() == ["True", "False"]
