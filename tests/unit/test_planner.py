import random

import pytest

from oomguard._planner.history import History
from oomguard._planner.ladder import WHOLE, Plan, ladder, piece_counts


def _ladder(samples=64, exact=True):
    return ladder(piece_counts(samples, 1, None), exact=exact, recompute=True, offload=True)


@pytest.mark.parametrize(
    ("samples", "smallest", "ceiling", "counts"),
    [(1, 1, None, [1]), (7, 1, None, [1, 2, 4, 7]), (10, 4, None, [1, 2]), (10, 2, 4, [3, 5])],
)
def test_piece_counts(samples, smallest, ceiling, counts):
    assert piece_counts(samples, smallest, ceiling) == tuple(counts)


def test_the_order_of_preference():
    assert [plan.name for plan in _ladder(2)][:3] == ["whole", "split", "split+recompute"]
    assert [(plan.name, plan.exact) for plan in _ladder(2, exact=False)] == [
        ("whole", True),
        ("recompute", True),
        ("split+recompute", False),
        ("recompute+offload", True),
        ("offload", True),
        ("split+offload", False),
    ]


def test_no_plan_is_offered_twice():
    history, plans, tried = History(), _ladder(), []
    while (plan := history.choose(plans, 100, tried)) is not None:
        tried.append(plan)
        history.failed(plan, 100, late=False)
    assert tried == list(plans)


def test_a_forward_that_fitted_is_offloaded_rather_than_approximated():
    history, plans = History(), _ladder(exact=False)
    history.failed(WHOLE, 100, late=False)
    history.failed(Plan(recompute=True), 100, late=True)
    assert history.choose(plans, 100, []).name == "recompute+offload"
    for _ in range(30):
        history.begin_step()
    assert history.choose(plans, 100, []).name == "recompute"


def _simulate(history, steps, capacity, load=lambda: 6400):
    failures = 0
    for _ in range(steps):
        history.begin_step()
        size, tried = load(), []
        plan = WHOLE if history.fits_whole(size) else history.choose(_ladder(), size, tried)
        while size / plan.pieces > capacity:
            failures += 1
            history.failed(plan, size, late=False)
            tried.append(plan)
            plan = history.choose(_ladder(), size, tried)
    return failures, plan


@pytest.mark.parametrize("small_for", [1, 300, 777, 5000])
def test_it_fails_rarely_and_always_grows_back(small_for):
    history = History()
    failures, plan = _simulate(history, small_for, capacity=100)
    assert plan.pieces == 64 and failures <= 10 + small_for / 400
    assert _simulate(history, 420, capacity=6400) == (0, WHOLE)


def test_its_memory_is_bounded():
    history, sizes = History(), random.Random(0)
    for capacity in range(3000, 200, -10):
        _simulate(history, 10, capacity, lambda: sizes.randrange(100, 6400))
    assert 0 < len(history.learned.failures) <= 64
