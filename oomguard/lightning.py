"""``Trainer(callbacks=[OOMGuard()])``"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from ._guard import stored
from ._guard.failure import adopt
from ._guard.scope import Scope
from ._options import NAMES, checked
from ._report.events import Event, totals

__all__ = ["OOMGuard"]


def _base() -> type:
    """Return a class that is the Callback of every Lightning installed. Each insists on its own."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    found = [name for package, name in packages.items() if importlib.util.find_spec(package)]
    if not found:
        raise ImportError(
            "oomguard.lightning needs Lightning. Install oomguard with its 'lightning' extra, "
            "or run: pip install lightning"
        )
    bases = dict.fromkeys(importlib.import_module(name).Callback for name in found)
    return type("Callback", tuple(bases), {})


class OOMGuard(_base()):  # type: ignore[misc]
    """Guard the whole of fit, validate, test and predict. The options are those of `oomguard`.

    The Trainer's loggers get ``oomguard/micro_batch`` and ``oomguard/recoveries``, and checkpoints
    get the plans that were learned. None stands for an option that is not given, because
    ``LightningCLI`` passes every default on, which would overrule the environment.
    """

    def __init__(
        self,
        *,
        exact: bool | None = None,
        micro_batch: int | None = None,
        min_micro_batch: int | None = None,
        batch_dim: int | None = None,
        wait: float | None = None,
        on_event: Callable[[Event], object] | None = None,
        host_memory: int | str | None = None,
    ) -> None:
        given = exact, micro_batch, min_micro_batch, batch_dim, wait, on_event, host_memory
        self._options = checked({k: v for k, v in zip(NAMES, given, strict=True) if v is not None})
        self._scope: Scope | None = None
        self._module: Any = None
        self._inherited: list[dict[str, Any]] = []  # from a checkpoint, until there is a module
        self._recoveries = 0
        self._recoveries_before = 0  # the process's count when this run began
        self._logged: dict[str, float] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning calls this before it moves the model."""
        self.teardown()
        self._module, self._recoveries_before = pl_module, totals.recoveries
        self._scope = Scope(self._options)

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.step.extra_state = []
            scope.close()
            self._recoveries += totals.recoveries - self._recoveries_before

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """No teardown follows."""
        try:
            if self._scope is not None:
                adopt(self._scope.step, exception)
        finally:
            self.teardown()

    def _begin(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._hand_over_plans()
        if self._scope is not None:
            self._scope.step.note_spills(self._scope.step.place)
            self._scope.step.begin()
            # What self.log() collects is state too, should a forward call it.
            self._scope.step.extra_state = [getattr(trainer, "_results", None)]

    on_train_batch_start = on_validation_batch_start = _begin
    on_test_batch_start = on_predict_batch_start = _begin

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model takes its trainer's callbacks along."""
        return vars(self) | {"_scope": None, "_recoveries": self._count()}

    def _count(self) -> int:
        return self._recoveries + (totals.recoveries - self._recoveries_before) * bool(self._scope)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        size = self._scope.step.reporter.summary.get("micro_batch") if self._scope else None
        values = {"oomguard/recoveries": float(self._count())}
        values |= {"oomguard/micro_batch": float(size)} if size else {}
        due = trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0
        if due or values != self._logged:
            self._logged = values
            for logger in trainer.loggers:
                logger.log_metrics(values, step=max(trainer.global_step - 1, 0))

    def state_dict(self) -> dict[str, Any]:
        self._hand_over_plans()
        plans = self._inherited if self._module is None else stored.export_plans(self._module)
        return {"version": stored.VERSION, "recoveries": self._count(), "plans": plans}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state := stored.migrated(state_dict):
            self._recoveries, self._inherited = state["recoveries"], state["plans"]
            self._recoveries_before = totals.recoveries

    def _hand_over_plans(self) -> None:
        if self._inherited and self._module is not None:
            stored.import_plans(self._module, self._inherited)
            self._inherited = []
