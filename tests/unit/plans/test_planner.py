import random

import pytest

from oomguard._plans.planner import WHOLE, Choices, History, Sizes, ladder


def _ladder(samples=64, exact=True, **others):
    can = Choices.of(samples, None, 1)._replace(exact=exact, split_below=0.51, droppable=0.9)
    return ladder(can._replace(offload=True, **others))


@pytest.mark.parametrize("smallest", [1, 2, 5])
def test_the_pieces_cover_the_batch_in_two_sizes(smallest):
    for samples in range(smallest, 130):
        for plan in ladder(Choices.of(samples, None, smallest)):
            windows = plan.windows(samples)
            sizes = [*map(len, windows)]
            assert [index for window in windows for index in window] == [*range(samples)]
            assert min(sizes) >= smallest and len(set(sizes)) <= 2
            assert max(sizes) == sizes[-1] == plan.largest_piece(samples)


@pytest.mark.parametrize("hidden", [1 / 16, 0.5])
def test_the_bus_has_no_say_in_whether_or_how_a_batch_is_split(hidden):
    timed, untimed = _ladder(hidden=hidden), _ladder()
    assert [(p.pieces, p.share) for p in timed] == [(p.pieces, p.share) for p in untimed]


def test_the_order_of_preference():
    names = [*dict.fromkeys(plan.name for plan in _ladder(2))]
    assert names[:4] == ["whole", "recompute", "split", "split+recompute"]
    assert [*dict.fromkeys(plan.name for plan in _ladder(hidden=0.25))][:4] == [
        *("whole", "offload", "recompute+offload", "split")
    ]
    assert [*dict.fromkeys((p.name, p.exact) for p in _ladder(2, False, overflow=True))] == [
        ("whole", True),
        ("recompute", True),
        ("recompute+offload", True),
        ("offload", True),
        ("offload+overflow", True),
        ("split+recompute", False),
        ("split+offload+overflow", False),
    ]


@pytest.mark.parametrize("overflow", [True, False])
@pytest.mark.parametrize("exact", [True, False])
def test_a_step_that_never_fits_is_offered_ever_smaller_plans_down_to_the_last(exact, overflow):
    history, plans, tried = History(), _ladder(exact=exact, overflow=overflow), []
    while (plan := history.choose(plans, 100, tried)) is not None:
        tried.append(plan)
    shares = [plan.share for plan in tried]
    assert shares == sorted(set(shares), reverse=True) and len(tried) < 20
    assert tried[-1] == plans[-1]
    assert [p.exact for p in tried] == sorted((p.exact for p in tried), reverse=True)


@pytest.mark.parametrize("elements", [60, 100, 1000, 10**6])
def test_no_guess_leads_to_an_approximation(elements):
    history, plans = History(), _ladder(exact=False)
    for _ in plans:
        history.ran(history.choose(plans, 100, []), 100)
        history.note_spill(None)
        history.begin_step()
    assert history.choose(plans, elements, []).exact


def _simulate(
    history, steps, capacity, elements=lambda: 6400, exact=True, size=lambda n: n, free=None
):
    """Return the failures, and the plan of each step. ``free`` is what the planner can read."""
    failures, ran, plans = 0, [], _ladder(exact=exact)
    for _ in range(steps):
        history.begin_step()
        now, tried = elements(), []
        if not history.sizes.knows(now):
            history.sizes.add(now, int(size(now)))
        while size(now) * (plan := history.choose(plans, now, tried, free)).share > capacity:
            failures += 1
            tried.append(plan)
        history.ran(plan, now, free)
        ran.append(plan)
    return failures, ran


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("percent", range(15, 100, 6))
def test_where_memory_can_be_read_only_the_whole_batch_fails(percent, exact):
    history, free = History(), 64 * percent
    failures, ran = _simulate(history, 20, 0.92 * free, exact=exact, free=free)
    assert failures == 1 and len(set(ran)) == 1 and ran[0].share > 0.005 * percent
    for free in (20 * percent, 40 * percent, 640 * percent):  # a neighbour comes and goes
        failures, ran = _simulate(history, 1, 0.92 * free, exact=exact, free=free)
        assert failures == 0 and ran[0].share > min(0.5 * free / 6400, 0.99)


@pytest.mark.parametrize("percent", range(27, 100, 6))
def test_elsewhere_recomputing_settles_soon_and_close_under_what_fits(percent):
    failures, ran = _simulate(History(), 24, 64 * percent, exact=False)
    assert len(set(ran[8:])) == 1 and 0.89 * percent < 100 * ran[-1].share <= percent
    assert failures <= 5


@pytest.mark.parametrize("small_for", [1, 300, 777, 5000])
def test_it_fails_rarely_and_always_grows_back(small_for):
    history = History()
    failures, ran = _simulate(history, small_for, capacity=100)
    assert ran[-1].pieces == 64 and failures <= 10 + small_for / 400
    failures, ran = _simulate(history, 440, capacity=6400)
    assert (failures, ran[-1]) == (0, WHOLE)


def test_it_follows_a_card_that_shrinks_or_partly_comes_back():
    history = History()
    for percent in (80, 30, 62):
        failures, ran = _simulate(history, 450, 64 * percent, exact=False)
        assert failures <= 9 and 0.89 * percent < 100 * ran[-1].share <= percent


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_it_predicts_plans_for_sizes_that_it_has_not_seen(seed, exact):
    def size(elements):
        return elements + elements * elements / 2000

    draw, capacity = random.Random(seed), 0.3 * size(6400)
    inputs = [draw.randrange(400, 6400) for _ in range(1000)]
    failures, ran = _simulate(
        History(), 1000, capacity, iter(inputs).__next__, exact, size, capacity / 0.92
    )
    used = [
        plan.share * size(elements) / capacity
        for plan, elements in zip(ran, inputs, strict=True)
        if plan != WHOLE
    ]
    # Equal pieces come only in whole numbers, so they fill the card less well than recomputing.
    assert failures <= 20 and sum(used) / len(used) > (0.7 if exact else 0.8)


def test_a_failure_on_a_size_that_never_returns_does_not_slow_the_others_for_long():
    history = History()
    _simulate(history, 1, 6300)
    failures, ran = _simulate(history, 30, 6300, lambda: 6200)
    assert failures == 0 and ran[0] != WHOLE and ran[-1] == WHOLE


def test_its_memory_is_bounded():
    history, sizes = History(), random.Random(0)
    for capacity in range(3000, 200, -10):
        _simulate(history, 10, capacity, lambda: sizes.randrange(100, 6400))
    assert 0 < len(history.limits) + len(history.sizes.points) < 32


def test_sizes_follow_a_power_and_never_fall():
    sizes = Sizes()
    sizes.add(10, 100)
    assert sizes.estimate(30) == 300 and sizes.knows(11) and not sizes.knows(13)
    sizes.add(40, 1600)
    assert [sizes.estimate(elements) for elements in (5, 20, 80)] == pytest.approx([25, 400, 6400])
    sizes.add(20, 2000)
    assert sizes.points == [(10, 100), (20, 2000)] and sizes.estimate(40) == pytest.approx(8000)


def _spilling(spill, steps=12):
    """Return each step's plan, where ``spill`` gives the bytes that a share puts on the host."""
    history, plans, ran = History(), _ladder(exact=False), []
    history.sizes.add(100, 1000)
    for _ in range(steps):
        history.begin_step()
        ran.append(history.choose(plans, 100, []))
        history.ran(ran[-1], 100)
        if size := spill(ran[-1].share):
            history.note_spill(size)
    return ran


@pytest.mark.parametrize("room", [550, 700, 900])
def test_a_spill_shrinks_the_next_plan_by_its_size(room):
    ran = _spilling(lambda share: max(1000 * share - room, 0))
    assert len(set(ran[1:])) == 1 and 0.85 * room < 1000 * ran[-1].share <= room


def test_a_plan_that_does_not_lower_the_spill_is_dropped():
    ran = _spilling(lambda share: 200)
    assert ran[1] != WHOLE and set(ran[3:]) == {WHOLE}
