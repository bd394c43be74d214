"""Errors that are not about memory pass through untouched, at once."""

import threading

import pytest
import torch
from torch import nn

from oomguard import OOMGuardError, events, oomguard

from parts import Spy, assert_same, mlp

CUDNN = "Unable to find a valid cuDNN algorithm to run convolution"


class Raises(nn.Linear):
    def __init__(self, error, above=0):
        super().__init__(8, 4)
        self.error, self.above, self.calls = error, above, Spy()

    def forward(self, x):
        self.calls.note(len(x))
        if len(x) > self.above:
            raise self.error
        return super().forward(x)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("CUDA out of memory is only quoted here"),
        KeyboardInterrupt(),
        MemoryError(),
        RuntimeError("shapes cannot be multiplied"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError(
            "CUDA error: an illegal memory access was encountered\nafter CUDA out of memory"
        ),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory."),
    ],
    ids=repr,
)
def test_the_very_error_comes_out_after_one_call(error):
    model = Raises(error)
    with pytest.raises(type(error)) as caught, oomguard():
        model(torch.randn(8, 8))
    assert caught.value is error
    assert model.calls.take() == [8] and events() == []


def test_an_error_in_backward_comes_out_of_a_split_too():
    def fail_later(*_):
        if is_late.is_set():
            raise ZeroDivisionError

    model, is_late = mlp(), threading.Event()
    model[1].register_forward_hook(fail_later)
    with pytest.raises(ZeroDivisionError), oomguard(micro_batch=2):
        loss = model(torch.randn(8, 8)).sum()
        is_late.set()
        loss.backward()
    assert [(event.kind, event.plan) for event in events()] == [("planned", "split")]
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("message", [CUDNN, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_library_failure_is_a_shortage_for_as_long_as_a_smaller_plan_cures_it(message):
    model, x = Raises(RuntimeError(message), above=8), torch.randn(64, 8)
    with oomguard():
        out = model(x)
    assert_same(out, nn.Linear.forward(model, x))
    assert events()[0].micro_batch == 8


def test_a_library_failure_that_was_not_about_memory_comes_out_as_it_was():
    model = Raises(RuntimeError(CUDNN))
    with pytest.raises(RuntimeError) as caught, oomguard():
        model(torch.randn(64, 8))
    assert caught.value is model.error and not isinstance(caught.value, OOMGuardError)
    assert len(model.calls.take()) < 12
