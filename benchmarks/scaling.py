"""Does the guard's cost grow faster than the model? If not, these ratios do not rise."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from . import workloads
from .pairing import Ratio, Row, paired
from .training import Training, settled

_SIZES = {
    "36 modules, 512 samples, 10 shapes": (12, 512, 10),
    "ten times the modules": (120, 512, 10),
    "ten times the batch": (12, 5120, 10),
    "ten times the shapes": (12, 512, 100),
}


def tenfold() -> Iterator[Row]:
    """size | block over the plain step: idle | split, half the memory | recompute, the same"""
    for name, (layers, samples, shapes) in _SIZES.items():
        make = partial(workloads.mlp, layers, samples)
        cases = (make, None), (make, 0.5), (partial(make, batch_norm=True), 0.5)
        yield name, *(_ratio(*case, shapes) for case in cases)


def _ratio(make: Callable[[], workloads.Workload], share: float | None, shapes: int) -> Ratio:
    training = Training(make)
    room, whole = share and training.room(share), training.batch
    # The shapes cover the same range of sizes, however many there are.
    sizes = [len(whole[0]) - len(whole[0]) * index // (5 * shapes) for index in range(shapes)]

    def over_shapes(step: Callable[[], None]) -> Callable[[], None]:
        turns = itertools.cycle(sizes)

        def run() -> None:
            size = next(turns)
            training.batch = tuple(tensor[:size] for tensor in whole)
            step()

        return run

    guarded = training.timed(over_shapes(partial(training.guarded, exact=True)), room or None)
    plain = training.timed(over_shapes(training.plain))
    return paired(settled(plain, 100), settled(guarded, 100), rounds=100)[0]
