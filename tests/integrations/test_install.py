import gc

import pytest
import torch
from torch import nn

from oomguard import events, install, oomguard, suspended, uninstall

import smallcard
from harness import measure, room, settle
from parts import assert_same, build, mlp
from sampling import EVERYTHING
from smallcard import card
from zoo import ZOO


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    uninstall()


@pytest.mark.parametrize("share", [0.97, 0.3])
def test_an_installed_guard_needs_no_block(share):
    expected, step = measure(ZOO["plain"]), build(ZOO["plain"])
    install()
    with room(expected.room(share)):
        returned = step.body()
    assert_same(step.outcome(returned), expected.outcome)
    assert events()[0].kind == "recovered"


def test_suspended_and_uninstalled_code_meets_its_own_errors():
    model, x = mlp(), torch.randn(8, 8)

    def survives():
        try:
            with smallcard.fail_once(after=1):
                return model(x) is not None
        except torch.OutOfMemoryError:
            return False

    install()
    seen = [survives()]
    with suspended():
        seen.append(survives())
    model = mlp()
    seen.append(survives())
    uninstall()
    assert [*seen, survives()] == [True, False, True, False]


def test_installing_again_replaces_the_options_and_blocks_may_overlap_it():
    x = torch.randn(8, 8)
    install(micro_batch=1)
    install(micro_batch=4)
    with torch.device("cpu"), oomguard(micro_batch=2):
        uninstall()
        mlp()(x)
        install(micro_batch=4)
    mlp()(x)
    assert [event.micro_batch for event in events()] == [2, 4]


def test_a_bad_option_leaves_the_installed_guard_alone():
    install(micro_batch=4)
    with pytest.raises(TypeError, match="no option 'exactly'"):
        install(exactly=True)
    mlp()(torch.randn(8, 8))
    assert events()[0].micro_batch == 4


def test_memory_is_flat_over_thousands_of_steps_under_a_moving_cap():
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 1)

    def train(steps):
        for index in range(steps):
            with room(120_000 if index % 1000 < 20 else 10**9):
                optimizer.zero_grad()
                model(x[: 200 + index % 57]).square().mean().backward()
                optimizer.step()
        settle()
        return card.live, len(gc.get_objects())

    install()
    refusals, before, after = card.refusals, train(1000), train(9000 if EVERYTHING else 1000)
    assert card.refusals >= refusals + (10 if EVERYTHING else 2)
    assert after[0] == before[0] and after[1] - before[1] < 300
