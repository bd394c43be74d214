"""Run a YOLO script offline on a small card, and write down what the card saw.

python yolo_driver.py CAPACITY plain|launcher|run SCRIPT [ARGUMENTS]

The card is the `smallcard`, unless the variable CARD is "soft" or "real".
"""

import atexit
import importlib.util
import json
import os
import runpy
import shutil
import sys
import types
from contextlib import ExitStack
from pathlib import Path

TESTS = Path(__file__).parents[1]


def stay_offline():
    config = Path("yolo-config").absolute()
    for folder in (config, config / "Ultralytics"):
        folder.mkdir(exist_ok=True)
        fonts = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf"
        shutil.copy(fonts / "DejaVuSans.ttf", folder / "Arial.ttf")
    os.environ.update(YOLO_CONFIG_DIR=str(config), YOLOV5_CONFIG_DIR=str(config))
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false")
    os.environ.update(GIT_PYTHON_REFRESH="quiet", WANDB_MODE="disabled")

    def refuse(event, arguments):
        if event == "socket.getaddrinfo" or (
            event == "socket.connect" and isinstance(arguments[1], tuple)
        ):
            raise OSError("this test has no network")

    sys.addaudithook(refuse)


def shim_old_releases():
    """Supply what YOLOv5 7.0 and earlier expect of libraries that have since moved on."""
    import numpy
    from packaging.requirements import Requirement
    from packaging.version import parse

    def module(name, **attributes):
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(attributes)

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    numpy.trapz = getattr(numpy, "trapezoid", None) or numpy.trapz
    module(
        "pkg_resources",
        parse_version=parse,
        parse_requirements=lambda lines: [],
        require=Requirement,
        VersionConflict=LookupError,
        DistributionNotFound=LookupError,
    )
    module("huggingface_hub.utils._errors", RepositoryNotFoundError=LookupError)
    # PyPI's yolov5 first takes every model's name for a repository on the hub.
    importlib.import_module("huggingface_hub").list_repo_files = lambda **_: {}[
        "no such repository"
    ]
    module("roboflow", Roboflow=None)
    for name in ("roboflow.core", "roboflow.core.version"):
        module(name, Version=None)


class CudaCard:
    """A CUDA card, with the fields of a `smallcard`."""

    def __init__(self, kind):
        self._softcard = importlib.import_module("softcard") if kind == "soft" else None
        self._cuda, self._limit = importlib.import_module("torch").cuda, ExitStack()

    def _set_capacity(self, size):
        self._limit.close()
        if size >= 0:
            limit = importlib.import_module("oomguard.testing").memory_limit
            self._limit.enter_context((self._softcard.capacity if self._softcard else limit)(size))

    capacity = property(fset=_set_capacity)
    peak = property(lambda self: self._cuda.max_memory_allocated())
    refusals = property(lambda self: self._cuda.memory_stats()["num_ooms"])


def report_at_exit(card):
    """Write the card's counts, and the weights in full: YOLO's own checkpoints are float16."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    first, pid = {}, os.getpid()

    def weights_of(optimizer):
        groups = (group["params"] for group in optimizer.param_groups)
        return [weight.detach().cpu() for group in groups for weight in group]

    def note(optimizer, *_):
        if optimizer not in first:  # as arrays, which take no room on the card
            first[optimizer] = [weight.numpy().copy() for weight in weights_of(optimizer)]

    register_optimizer_step_pre_hook(note)

    def report():
        if os.getpid() == pid:
            card.capacity = -1
            before = [torch.from_numpy(array) for arrays in first.values() for array in arrays]
            after = [weight for optimizer in first for weight in weights_of(optimizer)]
            torch.save({"first_weights": before, "weights": after}, "weights.pt")
            events = sys.modules["oomguard"].events() if "oomguard" in sys.modules else []
            counts = {"peak": card.peak, "refusals": card.refusals}
            Path("card.json").write_text(json.dumps(counts | {"events": [vars(e) for e in events]}))

    atexit.register(report)


def fail_once_in(places, card):
    """Refuse the first allocation in the second call of each function, given as file:name."""
    calls = dict.fromkeys(places, 0)

    def on_call(frame, event, _):
        place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}"
        if place in calls:
            calls[place] += 1
            if calls[place] == 2:
                card.fail_at = card.requests

    sys.settrace(on_call)


def main():
    capacity, way, *sys.argv = sys.argv[1:]
    stay_offline()
    sys.path.insert(1, str(TESTS))
    kind = os.environ.get("CARD")
    card = CudaCard(kind) if kind else importlib.import_module("smallcard").card
    shim_old_releases()
    report_at_exit(card)
    card.capacity = int(capacity)
    if "FAIL_ONCE_IN" in os.environ:
        fail_once_in(os.environ["FAIL_ONCE_IN"].split(), card)
    if way == "launcher":
        sys.argv.insert(0, str(TESTS.parent / "examples/yolov5_patch/launch.py"))
    elif way == "run":
        sys.argv[:0] = ["oomguard", "run"]
        runpy.run_module("oomguard", run_name="__main__")
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
