import json

import pytest
import torch

from oomguard._diagnosis.wordings import Kind, classify
from oomguard._errors import recognise


def test_messages_that_users_have_met(shared):
    lines = (shared / "oom-messages.jsonl").read_text(encoding="utf-8").splitlines()
    cases = [json.loads(line) for line in lines]
    cases = [c for c in cases if "paddle" not in c["id"]]  # which no PyTorch process raises
    assert {c["id"]: classify(c["message"]).value for c in cases} == {
        c["id"]: c["kind"] for c in cases
    }


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA out of memory. Tried to allocate 3.00 GiB", Kind.DEVICE_OOM),
        ("HIP error: out of memory", Kind.DEVICE_OOM),
        ("CUDA driver error: out of memory", Kind.DEVICE_OOM),
        ("MPS backend out of memory (MPS allocated: 1.00 GB)", Kind.DEVICE_OOM),
        ("FIND was unable to find an engine to execute this computation", Kind.MAYBE_OOM),
        (
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
            Kind.HOST_OOM,
        ),
        ("CUDA error: misaligned address", Kind.FATAL),
        ("CUDA out of memory.\nCUDA error: device-side assert triggered", Kind.FATAL),
        ("the cache ran out of memory slots", Kind.OTHER),
    ],
)
def test_kinds(message, kind):
    assert classify(message) is kind


def test_the_exception_type_decides_when_the_wording_is_new():
    assert recognise(torch.OutOfMemoryError("no more")).kind is Kind.DEVICE_OOM
    assert recognise(RuntimeError("no more")) is None


def test_wrapped_errors_are_looked_into():
    wrapper = RuntimeError("backend raised")
    wrapper.inner_exception = torch.OutOfMemoryError("CUDA out of memory.\nmore")
    replica = RuntimeError("Caught OutOfMemoryError in replica 0.\nCUDA out of memory.")
    assert recognise(wrapper).first_line == recognise(replica).first_line == "CUDA out of memory."
