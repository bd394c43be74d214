"""Steps as users write them. Each maker returns a fresh `parts.Step`, small and in float64."""

from contextlib import nullcontext, suppress

from oomguard import OOMGuardError

from . import awkward, batches, published, steps
from sampling import has_its_turn, sample

ZOO = {
    name: maker
    for module in (steps, batches, awkward, published)
    for name, maker in vars(module).items()
    if getattr(maker, "__module__", None) == module.__name__ and name.islower() and name[0] != "_"
}

# Memory that no plan reaches may run out in these. They must be exact or raise OOMGuardError.
REFUSABLE = {"gradient_penalty", "torchscript"}


def some(count, seed):
    """Return the names for a sweep. A sample leaves out the detectors, which take the longest."""
    detectors = "torchvision_retinanet", "torchvision_faster_rcnn"
    slow = [name for name in detectors if not has_its_turn(f"{name} {seed}")]
    return sample((name for name in ZOO if name not in slow), count, seed)


def exact_or_refused(name):
    return suppress(OOMGuardError) if name in REFUSABLE else nullcontext()
