"""The CUDA and NVML code, against stand-ins that answer as their documentation says."""

import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from oomguard import OOMGuardError, _device, accumulate, events, oomguard
from oomguard._device import limits
from oomguard._device.accelerator import accelerator, accelerators_in_use, is_capturing
from oomguard._device.sharing import other_holders
from oomguard._machine import nvml
from oomguard.testing import memory_limit

import fake_nvml
import smallcard
from harness import room
from parts import assert_same, mlp

GiB = 2**30
CARD = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch, no_fallback):
    state = SimpleNamespace(
        free=GiB, reserved=2 * GiB, allocated=GiB, fraction=1.0, emptied=0, pids=[]
    )
    state.current, state.emptied_on = [0], []

    @contextmanager
    def entered(device):
        state.current.append(device.index)
        yield
        state.current.pop()

    def empty_cache():
        state.emptied += 1
        state.emptied_on.append(state.current[-1])

    stats = lambda index: {  # noqa: E731
        "allocated_bytes": {"all": {"current": state.allocated, "peak": state.allocated}},
        "reserved_bytes": {"all": {"current": state.reserved}},
    }
    for name, function in {
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device: None,
        "set_rng_state": lambda state, device: None,
        "get_allocator_backend": lambda: "cudaMallocAsync",
        "device": entered,
        "current_stream": lambda device: None,
        "Event": lambda enable_timing: mock.Mock(**{"elapsed_time.return_value": 1.0}),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "mem_get_info": lambda index: (state.free, 8 * GiB),
        "memory_stats_as_nested_dict": stats,
        "get_per_process_memory_fraction": lambda index: state.fraction,
        "set_per_process_memory_fraction": lambda value, index: setattr(state, "fraction", value),
        "empty_cache": empty_cache,
        "get_device_properties": lambda device: SimpleNamespace(uuid="abc", total_memory=8 * GiB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function, raising=False)

    def cards():
        processes = None if state.pids is None else dict.fromkeys(state.pids)
        return [
            fake_nvml.card("GPU-other", 7 * GiB),
            fake_nvml.card("GPU-abc", state.free, processes),
        ]

    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml.library(cards))
    state.pids = [os.getpid()]
    return state


def test_headroom_counts_our_cache_and_our_cap(cuda):
    assert (accelerator(CARD).memory().room, accelerator(CARD).memory().outside) == (
        3 * GiB,
        5 * GiB,
    )
    cuda.fraction = 1 / 8
    assert accelerator(CARD).memory().room == GiB


def test_an_allocator_without_counters_is_unknown_not_an_error(cuda, monkeypatch):
    def unsupported(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", unsupported)
    assert _device.allocated([CARD]) == 0 and accelerators_in_use() == []


def test_a_plugged_in_allocator_has_no_limit_to_read_and_says_that_it_takes_none(cuda, monkeypatch):
    def unsupported(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getMemoryFraction")

    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", unsupported)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert accelerator(CARD).memory().room == 3 * GiB
    with pytest.raises(RuntimeError, match="plugged in another"), memory_limit("1GiB"):
        pass


def test_the_limit_of_oomguard_run_asks_cuda_nothing_before_a_module_runs(cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("device_count", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("this can start CUDA"))
    with limits.limited_from_first_use(2 * GiB):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        assert cuda.fraction == 1
        torch.nn.Identity()(1)
        assert cuda.fraction == 0.25


def test_memory_limit_sets_the_real_limit_and_puts_it_back(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with memory_limit("2GiB"):
        assert (cuda.fraction, cuda.emptied) == (0.25, 1)
    assert cuda.fraction == 1.0


@pytest.mark.parametrize(
    ("pids", "expected"),
    [
        ([os.getpid()], None),
        ([os.getpid(), 7], "another process (pid 7)"),
        ([99], None),  # a container sees itself under the host's id
        ([98, 99], "another process"),
        (None, "another process"),
    ],
)
def test_who_else_holds_the_card(cuda, pids, expected):
    cuda.pids = pids
    assert other_holders(accelerator(CARD)) == expected


def test_neighbours_are_not_blamed_when_our_own_limit_binds(cuda):
    cuda.pids, cuda.fraction = [os.getpid(), 7], 1 / 8
    assert other_holders(accelerator(CARD)) is None


def test_the_real_nvml_without_a_driver_is_unknown_not_an_error():
    survey = nvml.survey()
    assert survey.cards or survey.problem


def test_a_card_that_is_not_the_current_one_is_asked_as_the_current_one(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cuda.current[-1] == 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert is_capturing(torch.device("cuda", 1)) and not is_capturing(CARD)
    _device.free_cache()
    assert cuda.emptied_on == [0, 1] and cuda.current == [0]


def test_the_cache_is_left_alone_when_nothing_fails(cuda):
    with oomguard():
        mlp()(torch.randn(8, 8)).sum().backward()
    assert cuda.emptied == 0


def test_it_waits_for_a_neighbour_to_give_memory_back(cuda, monkeypatch):
    model, x = mlp(), torch.randn(8, 8)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    cuda.pids.append(7)

    def leave(seconds):
        cuda.free, smallcard.card.fail_from = 5 * GiB, -1

    monkeypatch.setattr("time.sleep", leave)
    with oomguard(), smallcard.fail_always(after=3):
        model(x).sum().backward()
    assert_same(model[0].weight.grad, expected)
    assert events()[0].kind == "waiting" and "pid 7" in events()[0].message
    assert events()[1].where == "forward"


def test_accumulate_cuts_finer_before_it_waits_for_a_neighbour(cuda):
    model, x = mlp(depth=1), torch.randn(256, 8)
    cuda.pids.append(7)
    with room(2**21):
        accumulate(lambda x: model(x).repeat(1, 256).sin().mean(), x, wait=0.05)
    assert {event.kind for event in events()} == {"recovered"} and events()[-1].micro_batch < 256


@pytest.mark.parametrize("wait", [0, 0.05])
def test_the_wait_ends(cuda, wait):
    model, x = mlp(), torch.randn(8, 8)
    cuda.pids.append(7)
    with pytest.raises(OOMGuardError, match="pid 7"), oomguard(wait=wait), smallcard.fail_always(0):
        model(x)
    assert [event.kind for event in events()] == ["waiting"] * bool(wait) + ["failed"]


def _final_error(model, x):
    with pytest.raises(OOMGuardError) as caught, oomguard(wait=0), smallcard.fail_always(0):
        model(x)
    return str(caught.value)


def test_the_error_points_to_a_freer_card(cuda, monkeypatch):
    cuda.pids.append(7)
    assert "Try: Use card 0, which has 7.00 GiB free" in _final_error(mlp(), torch.randn(8, 8))


@pytest.mark.parametrize(
    ("local_rank", "others", "said"), [(1, [], True), (0, [7], True), (0, [], False)]
)
def test_the_error_says_when_ranks_share_card_0(cuda, monkeypatch, local_rank, others, said):
    cuda.pids += others
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    assert ("set_device(local_rank)" in _final_error(mlp(), torch.randn(8, 8))) == said
