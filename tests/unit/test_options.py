import dataclasses
import threading

import pytest
import torch

import oomguard as package
from oomguard import OOMGuardError, events, oomguard
from oomguard._options import Options, checked

from harness import squeezed
from parts import Spy, assert_same, mlp
from zoo import ZOO


@pytest.mark.parametrize(
    "options",
    [
        {"exact": "yes"},
        {"micro_batch": 0},
        {"micro_batch": 2.5},
        {"micro_batch": True},
        {"min_micro_batch": None},
        {"micro_batch": 2, "min_micro_batch": 4},
        {"batch_dim": -1},
        {"wait": -1},
        {"wait": float("nan")},
        {"wait": "long"},
        {"on_event": []},
        {"host_memory": -1},
        {"host_memory": "plenty"},
        {"host_memory": False},
        {"microbatch": 4},
    ],
    ids=str,
)
def test_a_bad_option_fails_at_once_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        oomguard(**options)


def test_the_public_surface():
    assert all(hasattr(package, name) for name in package.__all__)
    assert package.testing.__all__ == ["memory_limit"]


def test_as_a_decorator():
    model = mlp()

    @oomguard(micro_batch=2)
    def step(x, *, depth):
        """Documented."""
        return step(x, depth=depth - 1) if depth else model(x)

    x = torch.randn(6, 8)
    assert_same(step(x, depth=2), model(x))
    assert (step.__name__, step.__doc__, events()[0].micro_batch) == ("step", "Documented.", 2)


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="after the guard has ended"):
        oomguard()(lambda: (yield))


def test_min_micro_batch_is_a_floor_under_the_pieces(no_fallback):
    found, expected = squeezed(ZOO["plain"], 0.4, min_micro_batch=100)
    assert_same(found.outcome, expected.outcome)
    assert [event.micro_batch for event in events()] == [128]


def test_batch_dim_chooses_between_two_valid_dimensions():
    model, spy = mlp(), Spy()
    model.register_forward_pre_hook(lambda _, args: spy.note(tuple(args[0].shape[:2])))
    with oomguard(micro_batch=3, batch_dim=1):
        model(torch.randn(4, 6, 8))
    assert spy.take()[-2:] == [(4, 3), (4, 3)]


def test_an_inner_block_has_its_own_options():
    first, second, x = mlp(), mlp(), torch.randn(8, 8)
    with oomguard(micro_batch=4):
        with oomguard(micro_batch=2):
            first(x)
        second(x)
    assert [event.micro_batch for event in events()] == [2, 4]


def test_another_threads_model_is_left_alone():
    model, x, results = mlp(), torch.randn(8, 8), []
    with oomguard(micro_batch=2):
        thread = threading.Thread(target=lambda: results.append(model(x)))
        thread.start()
        thread.join()
    assert events() == [] and torch.equal(results[0], model(x))


def hear(event):
    return event


SETTINGS = {
    "exact": ("True", True, False),
    "micro_batch": (" 8 ", 8, None),
    "min_micro_batch": ("2", 2, 1),
    "batch_dim": ("1", 1, None),
    "wait": ("2.5", 2.5, 60),
    "on_event": (f"{__name__}:hear", hear, None),
    "host_memory": ('"2GiB"', "2GiB", None),
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Options)])
def test_the_environment_sets_an_option_and_an_argument_wins(monkeypatch, name):
    written, value, default = SETTINGS[name]
    cases = (written, {}, value), (written, {name: default}, default), ("", {}, default)
    for text, given, expected in cases:
        monkeypatch.setenv(f"OOMGUARD_{name.upper()}", text)
        assert getattr(oomguard(**given)._options, name) == expected
        assert getattr(checked(given), name) == expected


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("text", ["-1", "no.such:thing", "os:sep"])
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"OOMGUARD_{name.upper()}", text)
    with pytest.raises(ValueError, match=f"^OOMGUARD_{name.upper()} must be .*, not '{text}'$"):
        oomguard()


def test_every_way_in_reads_the_environment(monkeypatch):
    monkeypatch.setenv("OOMGUARD_MICRO_BATCH", "3")
    first, second, x = mlp(), mlp(), torch.randn(6, 8)
    package.accumulate(lambda x: first(x).mean(), x)
    assert package.in_pieces(len, x) == [3, 3]
    package.install()
    second(x)
    package.uninstall()
    assert [event.micro_batch for event in events()] == [3, 3, 3]


def test_a_larger_host_memory_is_advised_where_that_is_the_limit():
    with pytest.raises(OOMGuardError, match="(?s)host_memory allows 1.00 KiB.*Raise host_memory"):
        squeezed(ZOO["one_long_sample"], 0.05, host_memory=1024)
    found, expected = squeezed(ZOO["one_long_sample"], 0.05, host_memory="1GiB")
    assert_same(found.outcome, expected.outcome)
