"""Steps as users write them. Each maker returns a fresh `parts.Step`, small and in float64."""

from contextlib import nullcontext, suppress

from oomguard import OOMGuardError

from . import awkward, batches, published, steps

ZOO = {
    name: maker
    for module in (steps, batches, awkward, published)
    for name, maker in vars(module).items()
    if getattr(maker, "__module__", None) == module.__name__ and name.islower() and name[0] != "_"
}

# Memory that no plan reaches may run out in these. They must be exact or raise OOMGuardError.
REFUSABLE = {"gradient_penalty", "torchscript"}


def exact_or_refused(name):
    return suppress(OOMGuardError) if name in REFUSABLE else nullcontext()
