"""Offloading and spilling, under PyTorch's own detector of races between streams.

It stays on for the life of a process, so each test starts one.
"""

from cards import TESTS, python
from sampling import sample

CARELESS = """
import pytest, sanitizer, torch
from oomguard._memory import host

def offload():
    x = torch.zeros(2**20, device="cuda")
    kept = host.HostCopy(x.untyped_storage(), torch.cuda.current_stream().cuda_stream)
    host.finish_copies()
    x.add_(1)

with sanitizer.sanitized():
    offload()
    host.Copy.finish = lambda copy: None
    with pytest.raises(torch.cuda._sanitizer.CUDASanitizerErrors):
        offload()
print("found")
"""
CHOSEN = [
    "test_overflow.py::test_a_job_finishes_exactly_in_a_quarter_of_its_memory[own_cross_entropy]",
    "test_overflow.py::test_things_move_back_when_room_returns_and_the_user_is_told_once",
    "test_settled.py::test_outputs_that_nobody_reads_take_none_of_the_card_and_can_still_be_read",
    "test_settled.py::test_offloading_a_share_gives_the_same_bits_although_the_copies_lag",
]


def test_it_finds_a_wait_that_is_left_out():
    assert python(CARELESS) == "found\n"


def test_it_finds_no_race():
    code = "import pytest, sys; pytest.main(['-q', '-p', 'sanitizer', *sys.argv[1:]])"
    printed = python(code, *(TESTS / "gpu" / each for each in sample(CHOSEN, 2)))
    assert f"{len(sample(CHOSEN, 2))} passed" in printed, printed
