"""Steps as users write them. Each maker returns a fresh `harness.Step`, small and in float64."""

from . import batches, steps

ZOO = {
    name: maker
    for module in (steps, batches)
    for name, maker in vars(module).items()
    if getattr(maker, "__module__", None) == module.__name__ and name.islower() and name[0] != "_"
}
